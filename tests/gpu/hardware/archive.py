"""The one file that a check leaves behind."""

import gzip
import io
import tarfile
import zlib
from pathlib import Path

NAME = "gpu-check.tar.gz"
MOST_BYTES = 15 * 10**6  # small enough to send from anywhere
MOST_BYTES_PER_FILE = 4 * 10**6


class Archive:
    """A copy of the folder `results` in the folder `destination`. At any moment it is a whole archive."""

    def __init__(self, results: Path, destination: Path) -> None:
        self.results = results
        self.path = destination / NAME

    def restore(self) -> None:
        """Start from what earlier commands left, so that parts run one by one end up together."""
        self.results.mkdir(parents=True, exist_ok=True)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if not self.path.exists():
            return
        try:
            with tarfile.open(self.path) as earlier:
                earlier.extraction_filter = getattr(tarfile, "data_filter", None)
                earlier.extractall(self.results)
        except (tarfile.TarError, EOFError, zlib.error) as error:
            print(f"{self.path} cannot be read ({error}), so it will be replaced.", flush=True)

    def write(self) -> None:
        # If there is too much, sources go before logs do, and older runs before newer ones.
        files = sorted((path for path in self.results.rglob("*") if path.is_file()), reverse=True)
        files.sort(key=lambda path: path.parent.name == "sources")
        packed, left_out = io.BytesIO(), []
        with gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=3) as zipped:
            with tarfile.open(fileobj=zipped, mode="w") as tar:
                for path in files:
                    name = str(path.relative_to(self.results))
                    try:
                        content, changed = _both_ends(path), path.stat().st_mtime
                    except FileNotFoundError:  # a stage's temporary file
                        continue
                    if packed.tell() + len(content) > MOST_BYTES:
                        left_out.append(name)
                    else:
                        _add(tar, name, content, changed)
                if left_out:
                    _add(tar, "left-out.txt", "".join(f"{name}\n" for name in left_out).encode(), changed)
        draft = self.path.with_name(f"{NAME}.part")
        draft.write_bytes(packed.getbuffer())
        draft.replace(self.path)


def _both_ends(path: Path) -> bytes:
    """The file, less its middle if it is huge: a log's first error and last words matter most."""
    excess = path.stat().st_size - MOST_BYTES_PER_FILE
    with path.open("rb") as file:
        if excess <= 0:
            return file.read()
        half = MOST_BYTES_PER_FILE // 2
        head = file.read(half)
        file.seek(half + excess)
        return head + f"\n[{excess} bytes left out]\n".encode() + file.read(half)


def _add(tar: tarfile.TarFile, name: str, content: bytes, changed: float) -> None:
    member = tarfile.TarInfo(name)
    member.size, member.mtime = len(content), int(changed)
    tar.addfile(member, io.BytesIO(content))
