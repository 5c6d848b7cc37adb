"""The disk cache of compiled files, shared by all of a user's processes.

An entry is a file named by the hash of its key, beside a checksum. Both arrive by atomic renames, so there are no
locks: at worst two processes build the same entry, or a reader sees a mismatch and builds it again.
"""

from __future__ import annotations

import atexit
import contextlib
import hashlib
import os
import re
import shutil
import stat
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from symgraph.flags import config
from symgraph.graph.origin import user_stacklevel

_FORMAT = "symgraph cache 1"
# The folder is the user's choice and may hold other things. Only files with such names are ever deleted.
_ENTRY_NAME = re.compile(r"sg-[0-9a-f]{40}")
_CHECKSUM_SUFFIX = ".sha256"
_INCOMING = "sg-incoming"
_STALE_SECONDS = 3600
_TRIMS_PER_LIMIT = 64

_stand_ins: dict[Path, Path] = {}  # this process's temporary folder for each cache folder that failed


@dataclass(frozen=True)
class CacheSummary:
    """What `symgraph cache` and `symgraph doctor` show. `problem` says why the folder cannot be used, if so."""

    folder: Path
    entries: int
    size_bytes: int
    limit_bytes: int
    problem: str | None


def cached_file(key_text: str, suffix: str, build: Callable[[Path], None]) -> Path:
    """Return an intact file for `key_text`. If there is none, `build(path)` writes it, in a temporary folder."""
    key = hashlib.sha256(f"{_FORMAT}\0{suffix}\0{key_text}".encode(errors="surrogatepass")).hexdigest()
    name = f"sg-{key[:40]}{suffix}"
    folder = _folder()
    for candidate in (folder, _stand_ins.get(folder)):
        if candidate is not None and _is_intact(candidate / name):
            with contextlib.suppress(OSError):
                os.utime(candidate / name)
            return candidate / name

    # Built elsewhere, so that a full cache is not taken for a failing compiler.
    # Not a TemporaryDirectory, which a forked child would delete as it exits.
    temporary = tempfile.mkdtemp(prefix="symgraph-build-")
    try:
        built = Path(temporary, "built" + suffix)
        build(built)
        content = built.read_bytes()
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
    try:
        return _store(folder / name, content)
    except OSError as error:
        return _store(_stand_in(folder, error) / name, content)


def summary() -> CacheSummary:
    """Describe the cache, changing nothing."""
    folder = _folder()
    problem = None
    try:
        _require_private(folder)
        if not os.access(folder, os.W_OK):
            problem = "it is read-only"
    except FileNotFoundError:
        pass
    except OSError as error:
        problem = error.strerror or str(error)
    entries = _entries(folder)
    return CacheSummary(folder, len(entries), sum(entry.size for entry in entries), _limit_bytes(), problem)


def clear() -> int:
    """Delete every entry, and return how many went. Running programs are not disturbed."""
    folder = _folder()
    _remove_stale_temporaries(folder)
    return sum(entry.remove() for entry in _entries(folder))


def _folder() -> Path:
    return Path(os.path.abspath(os.path.expanduser(config.base_compiledir)))


def _limit_bytes() -> int:
    return int(config.cache_limit_mb * 2**20)


def _require_private(folder: Path) -> None:
    """Whoever can write to the cache can run code as its user."""
    status = folder.stat()
    if not stat.S_ISDIR(status.st_mode):
        raise NotADirectoryError("it is not a folder")
    if os.name != "posix":
        return
    if status.st_uid != os.geteuid():
        raise PermissionError("it belongs to another user")
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError("other users can write to it; `chmod 700` fixes that")


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def _checksum_path(path: Path) -> Path:
    return path.with_name(path.name + _CHECKSUM_SUFFIX)


def _is_intact(path: Path) -> bool:
    try:
        _require_private(path.parent)
        return _checksum(path.read_bytes()) == _checksum_path(path).read_bytes()
    except OSError:
        return False


def _store(path: Path, content: bytes) -> Path:
    folder = path.parent
    with contextlib.suppress(FileExistsError):
        folder.mkdir(mode=0o700, parents=True)
    _require_private(folder)
    (folder / _INCOMING).mkdir(mode=0o700, exist_ok=True)
    _remove_stale_temporaries(folder)
    # Listing a big cache costs more than a compile, so it is done about once per 64th of the limit written.
    # The entry's hash stands in for a random number, so processes need no shared counter.
    if int(path.name[3:11], 16) / 16**8 * _limit_bytes() <= len(content) * _TRIMS_PER_LIMIT:
        _trim(folder, _limit_bytes() - len(content))
    _write_atomically(_checksum_path(path), _checksum(content))
    _write_atomically(path, content)
    return path


def _write_atomically(path: Path, content: bytes) -> None:
    descriptor, temporary = tempfile.mkstemp(dir=path.parent / _INCOMING)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise


def _stand_in(folder: Path, error: OSError) -> Path:
    if folder not in _stand_ins:
        _stand_ins[folder] = Path(tempfile.mkdtemp(prefix="symgraph-cache-"))
        atexit.register(_remove_stand_in, _stand_ins[folder], os.getpid())
        warnings.warn(
            f"symgraph cannot use the cache folder {str(folder)!r} ({error.strerror or error}), so compiled code "
            "is kept only until this process ends. Fix the folder, or set the flag base_compiledir to another.",
            RuntimeWarning,
            stacklevel=user_stacklevel(),
        )
    return _stand_ins[folder]


def _remove_stand_in(folder: Path, creator: int) -> None:
    if os.getpid() == creator:  # a forked child shares it
        shutil.rmtree(folder, ignore_errors=True)


@dataclass
class _Entry:
    paths: list[str]
    size: int = 0
    last_used: float = 0

    def remove(self) -> bool:
        removed = False
        for path in self.paths:
            with contextlib.suppress(OSError):
                os.unlink(path)
                removed = True
        return removed


def _files(folder: Path) -> list[tuple[os.DirEntry[str], os.stat_result]]:
    found = []
    with contextlib.suppress(OSError), os.scandir(folder) as listing:
        for file in listing:
            with contextlib.suppress(OSError):  # another process may have just deleted it
                found.append((file, file.stat(follow_symlinks=False)))
    return found


def _entries(folder: Path) -> list[_Entry]:
    entries: dict[str, _Entry] = {}
    for file, status in _files(folder):
        if match := _ENTRY_NAME.match(file.name):
            entry = entries.setdefault(match.group(), _Entry([]))
            entry.paths.append(file.path)
            entry.size += status.st_size
            entry.last_used = max(entry.last_used, status.st_mtime)
    return list(entries.values())


def _trim(folder: Path, room: int) -> None:
    entries = sorted(_entries(folder), key=lambda entry: entry.last_used)
    excess = sum(entry.size for entry in entries) - room
    for entry in entries:
        if excess <= 0:
            break
        entry.remove()
        excess -= entry.size


def _remove_stale_temporaries(folder: Path) -> None:
    for file, status in _files(folder / _INCOMING):
        if status.st_mtime < time.time() - _STALE_SECONDS:
            with contextlib.suppress(OSError):
                os.unlink(file.path)
