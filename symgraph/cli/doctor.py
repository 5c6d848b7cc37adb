"""`symgraph doctor`: what this machine offers, a self-check, and how to mend what is missing."""

from __future__ import annotations

import importlib.metadata
import platform
import shutil
import sys
from dataclasses import dataclass, field

import numpy as np

import symgraph
import symgraph.tensor as T
from symgraph.backends import cache
from symgraph.backends.c import toolchain
from symgraph.backends.c.runtime import load_runtime
from symgraph.backends.cuda import doctor as cuda_doctor
from symgraph.flags import FLAGS, config


@dataclass
class Section:
    """`problems` stop symgraph from working as the flags ask. `notes` are about things that it does without."""

    title: str
    facts: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        rows = [*self.facts.items(), *(("note", n) for n in self.notes), *(("PROBLEM", p) for p in self.problems)]
        lines = [f"  {name:<14} " + text.replace("\n", "\n" + " " * 17) for name, text in rows]
        return "\n".join([self.title, *lines])


def examine() -> int:
    """Print the findings. The exit status is 1 if there is a problem."""
    native, gpu = _native_section(), _gpu_section()
    targets = {"NumPy": {"device": "cpu", "cc": ""}}
    if config.cc and not native.problems:
        targets["C"] = {"device": "cpu"}
    if not gpu.problems and not gpu.notes:
        targets["CUDA"] = {"device": _gpu_target()}
    sections = [_software_section(), native, gpu, cache_section(), _flags_section(), _self_check_section(targets)]
    problems = sum(len(section.problems) for section in sections)
    print(*sections, sep="\n\n", end="\n\n")
    print(f"Found {problems} problem{'s' * (problems > 1)}." if problems else "No problems found.")
    return 1 if problems else 0


def _software_section() -> Section:
    section = Section("Software", {"symgraph": symgraph.__version__, "system": platform.platform()})
    section.facts["Python"] = f"{platform.python_version()} at {sys.executable}"
    for name in ("numpy", "scipy", "networkx", "sympy", "pycuda", "mpi4py"):
        try:
            section.facts[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            section.facts[name] = "not installed"
    blas = np.show_config("dicts").get("Build Dependencies", {}).get("blas", {})
    section.facts["NumPy's BLAS"] = f"{blas.get('name', 'unknown')} {blas.get('version', '')}".strip()
    section.facts["Graphviz"] = shutil.which("dot") or "not installed, so pictures are SVG only"
    return section


def _native_section() -> Section:
    section = Section("C back end")
    if not config.cc:
        section.notes.append("It is off, because the flag cc is empty. Functions run on NumPy.")
        return section
    try:
        found = toolchain.describe()
        section.facts = {
            "compiler": f"{found['compiler']} ({found['version']})",
            "options": str(found["flags"]),
            "vector width": f"{found['vector_bits']} bits",
            "threads": str(found["threads"]),
        }
        section.facts["BLAS"] = f"symgraph's own matrix products, for {load_runtime().variants()[0]}"
    except toolchain.ToolchainError as error:
        section.problems.append(f"Functions will run on NumPy, slowly: {error}")
    return section


def _gpu_target() -> str:
    return "cuda" if config.device == "cpu" else config.device


def _gpu_section() -> Section:
    facts, problems = cuda_doctor.describe(_gpu_target())
    if config.device == "cpu":
        return Section("GPU (not in use: device=cpu)", facts, notes=problems)
    return Section("GPU", facts, problems)


def cache_section() -> Section:
    found = cache.summary()
    size = f"{found.size_bytes / 2**20:.1f} MB of at most {found.limit_bytes / 2**20:.0f} MB"
    section = Section("Compile cache", {"folder": str(found.folder), "entries": str(found.entries), "size": size})
    if found.problem is not None:
        section.problems.append(
            f"The folder cannot be used: {found.problem}. Name another in the flag base_compiledir."
        )
    return section


def _flags_section() -> Section:
    shown = [name for name in FLAGS if config.is_set(name) or name in ("mode", "device", "floatX", "optimizer")]
    return Section("Flags", {name: f"{config.get(name)}  ({config.source(name) or 'default'})" for name in shown})


def _self_check_section(targets: dict[str, dict[str, str]]) -> Section:
    section = Section("Self-check")
    plain = {"optimizer": "fast_run", "optimizer_excluding": "", "epsilon": "off", "compute_test_value": "off"}
    for name, flags in targets.items():
        try:
            with config.change_flags(flags, **plain, profile=False, warn_float64="ignore", nanguard__dump=""):
                _self_check()
            section.facts[name] = "a training step is right, and the guard stops a NaN"
        except Exception as error:
            section.problems.append(f"{name}: {type(error).__name__}: {error}")
    return section


def _self_check() -> None:
    rng = np.random.default_rng(0)
    data, first = rng.normal(size=(37, 19)), rng.normal(size=(19, 5))
    x, w = T.dmatrix("x"), symgraph.shared(first, "w")
    cost = T.tanh(T.dot(x, w)).sum()
    guarded = symgraph.NanGuardMode(True, True, False, strict=False, action="raise")
    step = symgraph.function([x], cost, guarded, updates={w: w - 0.5 * symgraph.grad(cost, w)})

    hidden = np.tanh(data @ first)
    second = first - 0.5 * data.T @ (1 - hidden**2)
    if not (np.allclose(step(data), hidden.sum()) and np.allclose(w.get_value(), second)):
        raise ArithmeticError("a training step gave wrong numbers. mode=compare names the kernel.")
    data[3, 4] = np.nan
    try:
        step(data)
    except symgraph.NanGuardError:
        if np.allclose(w.get_value(), second):
            return
    raise ArithmeticError("the guard let a NaN through.")
