"""Finds PyCUDA, the driver and nvcc, and turns CUDA source into images through the disk cache."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from symgraph.backends.cache import cached_file
from symgraph.flags import config

# IEEE arithmetic, as on the CPU. `--fmad=false` also stops ptxas, which would fuse more after the PTX.
NVCC_FLAGS = ("--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true", "--disable-warnings")
_USUAL_NVCC = "/usr/local/cuda/bin/nvcc"
_MESSAGE_LINES = 20


class CudaError(RuntimeError):
    """The CUDA compiler, the driver or cuBLAS reported a failure."""


class CudaUnavailableError(CudaError):
    """PyCUDA, the driver, nvcc or the GPU is missing. The message says which, and how to get it."""


def load_driver() -> Any:
    """The module `pycuda.driver`, initialised."""
    try:
        import pycuda
    except ImportError:
        raise CudaUnavailableError(
            "PyCUDA is not installed. Run `pip install pycuda`, which needs the CUDA toolkit and a C++ compiler."
        ) from None
    try:
        import pycuda.driver as driver
    except ImportError as error:
        if "libcuda.so" in str(error) or "DLL load failed" in str(error):
            raise CudaUnavailableError(
                f"The NVIDIA driver was not found ({error}). Install it from nvidia.com/drivers, and check it with "
                "`nvidia-smi`. In a container, pass the GPU in: `docker run --gpus all`."
            ) from None
        raise CudaUnavailableError(
            f"PyCUDA {pycuda.VERSION_TEXT} is installed, but cannot be loaded ({error}). Build it again for this "
            "machine: `pip install --force-reinstall --no-cache-dir pycuda`."
        ) from None
    try:
        driver.init()
    except driver.Error as error:
        if "no CUDA-capable device" in str(error):
            raise CudaUnavailableError(f"The NVIDIA driver sees no GPU. {device_hint()}") from None
        raise CudaUnavailableError(
            f"The NVIDIA driver cannot start ({error}). Check it with `nvidia-smi`. If this process was forked "
            "from one that had used CUDA, start it with multiprocessing's 'spawn' method instead."
        ) from None
    return driver


def device_hint() -> str:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    limit = "" if visible is None else f", and CUDA_VISIBLE_DEVICES={visible!r} limits those that this process sees"
    return f"`nvidia-smi` lists the devices{limit}."


@functools.cache
def prelude() -> str:
    """The text that goes before every module: type names, and the scalar table's maths."""
    return Path(__file__).with_name("prelude.cuh").read_text(encoding="utf-8")


@dataclass(frozen=True)
class Nvcc:
    """A working nvcc. `identity` is all that it prints for `--version`."""

    path: str
    identity: str

    @property
    def version(self) -> str:
        match = re.search(r"\bV(\d[\d.]*)", self.identity)
        return match[1] if match else "unknown"

    def compile(self, source: str, architecture: str, target: Literal["cubin", "ptx"] = "cubin") -> bytes:
        """The prelude and `source`, compiled for an architecture such as "sm_90". This needs no GPU."""
        parts, flags = [prelude(), source], list(NVCC_FLAGS)
        if config.cuda.keep_sources:
            parts = [f'#line 1 "{_keep(part, Path(config.cuda.keep_sources))}"\n{part}' for part in parts]
            flags.append("-lineinfo")
        text = "\n".join(parts)

        def build(output: Path) -> None:
            output.write_bytes(self._run(text, flags, architecture, target))

        # nvcc takes further flags from these two variables.
        extra_flags = [os.environ.get(name, "") for name in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")]
        key = json.dumps([self.identity, flags, extra_flags, architecture, text])
        try:
            try:
                return cached_file(key, f".{target}", build).read_bytes()
            except FileNotFoundError:  # another process cleared the cache just now
                return self._run(text, flags, architecture, target)
        except OSError as error:
            raise CudaError(f"Compiled code cannot be written: {error}. Check the folder in TMPDIR.") from error

    def _run(self, text: str, flags: list[str], architecture: str, target: str) -> bytes:
        # The first half of SourceModule, without its cache, whose writes are not atomic.
        from pycuda import compiler, driver

        ascii_text = text.encode("ascii", "replace").decode()  # PyCUDA writes it in the locale's encoding
        try:
            return compiler.compile(
                ascii_text,
                nvcc=self.path,
                options=list(flags),
                no_extern_c=True,
                arch=architecture,
                cache_dir=False,
                target=target,
            )
        except driver.CompileError as error:
            said = f"{error.stdout or ''}{error.stderr or ''}".strip() or error.msg
            if "Unsupported gpu architecture" in said:
                raise CudaUnavailableError(
                    f"nvcc {self.version} cannot compile for this GPU ({architecture}). "
                    "Put the nvcc of a CUDA toolkit that supports it first on PATH."
                ) from None
            raise CudaError("\n".join([f"{self.path} failed:", *said.splitlines()[:_MESSAGE_LINES]])) from None


def _keep(text: str, folder: Path) -> str:
    """Save `text` in `folder`, under a name that depends only on the text, and return that name."""
    content = text.encode("ascii", "replace")
    path = folder / f"{hashlib.sha256(content).hexdigest()[:16]}.cu"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not path.exists() or path.stat().st_size != len(content):
            path.write_bytes(content)
    except OSError as error:
        raise CudaError(
            f"The source cannot be saved in {folder} ({error.strerror}). Set the flag cuda.keep_sources to another "
            "folder, or leave it empty."
        ) from error
    return path.name


def find_nvcc() -> Nvcc:
    """The nvcc on PATH."""
    path = shutil.which("nvcc")
    if path is None:
        if os.path.exists(_USUAL_NVCC):
            remedy = f"There is one in {os.path.dirname(_USUAL_NVCC)}: add that folder to PATH."
        else:
            remedy = "Install the CUDA toolkit from developer.nvidia.com/cuda-downloads, and add its `bin` to PATH."
        raise CudaUnavailableError(f"The CUDA compiler nvcc is not on PATH. {remedy}")
    return _examine(os.path.abspath(path))


@functools.cache
def _examine(path: str) -> Nvcc:
    import subprocess

    try:
        finished = subprocess.run(
            [path, "--version"], stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", check=True
        )
    except (OSError, subprocess.CalledProcessError) as error:
        raise CudaUnavailableError(f"The nvcc at {path} does not run ({error}). Reinstall the CUDA toolkit.") from None
    return Nvcc(path, finished.stdout)
