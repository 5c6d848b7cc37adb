"""The disk cache: shared between processes, proof against damage, private and bounded."""

import errno
import os
import stat
import subprocess
import sys
import tempfile
import time
import warnings

import pytest

from symgraph.backends import cache
from symgraph.flags import config

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and signals")


@pytest.fixture
def folder(tmp_path):
    config.base_compiledir = tmp_path / "a cache é"
    return tmp_path / "a cache é"


class Builder:
    """Writes fixed content, and counts how often."""

    def __init__(self, content=b"content"):
        self.content = content
        self.builds = 0

    def __call__(self, path):
        self.builds += 1
        path.write_bytes(self.content)


def fetch(key, builder):
    path = cache.cached_file(key, ".bin", builder)
    assert path.read_bytes() == builder.content
    return path


def start_python(folder, script):
    preamble = "import os, sys\nfrom symgraph.backends import cache\ncache.config.base_compiledir = sys.argv[1]\n"
    return subprocess.Popen([sys.executable, "-W", "error", "-c", preamble + script, str(folder)])


def test_an_entry_is_built_once_for_each_key(folder):
    first, second = Builder(b"first"), Builder(b"second")
    for _ in range(2):
        assert fetch("key", first).parent == folder
        fetch("../other key \ud800", second)
    assert (first.builds, second.builds, cache.summary().entries) == (1, 1, 2)


def test_the_stored_format_is_read(folder):
    folder.mkdir(mode=0o700)
    (folder / "sg-658cd993f14a7a53b03fc2ae5d9e3ad8a4d52f70.bin").write_bytes(b"content")
    (folder / "sg-658cd993f14a7a53b03fc2ae5d9e3ad8a4d52f70.bin.sha256").write_text(
        "ed7002b439e9ac845f22357d822bac1444730fbdb6016d3ec9432297b9ec9f73"
    )
    builder = Builder()
    fetch("key", builder)
    assert builder.builds == 0


@pytest.mark.parametrize("part", ["", ".sha256"])
@pytest.mark.parametrize("damaged", [b"", b"cont", b"CONTENT", None])
def test_a_damaged_entry_is_rebuilt(folder, part, damaged):
    builder = Builder()
    victim = folder / (fetch("key", builder).name + part)
    victim.unlink()
    if damaged is not None:
        victim.write_bytes(damaged)
    fetch("key", builder)
    fetch("key", builder)
    assert builder.builds == 2


def test_a_failed_build_leaves_no_entry(folder):
    def fail(path):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.cached_file("key", ".bin", fail)
    assert cache.summary().entries == 0
    fetch("key", Builder())


@posix_only
def test_many_processes_share_a_cache_that_is_being_cleared(folder):
    script = """
for turn in range(300):
    content = bytes([turn % 5]) * 50_000
    path = cache.cached_file(str(turn % 5), ".bin", lambda path: path.write_bytes(content))
    try:
        assert path.read_bytes() == content
    except FileNotFoundError:
        pass
    if turn % 20 == 10:
        cache.clear()
"""
    processes = [start_python(folder, script) for _ in range(4)]
    assert [process.wait(120) for process in processes] == [0] * 4
    assert cache.summary().entries <= 5
    assert list((folder / "sg-incoming").iterdir()) == []


@posix_only
def test_a_process_killed_while_storing_blocks_nobody(folder):
    script = """
os.replace = lambda *paths: os.kill(os.getpid(), 9)
cache.cached_file("key", ".bin", lambda path: path.write_bytes(b"content"))
"""
    assert start_python(folder, script).wait(120) == -9
    (leftover,) = (folder / "sg-incoming").iterdir()
    fetch("key", Builder())
    os.utime(leftover, (0, time.time() - 86400))
    fetch("another key", Builder())
    assert not leftover.exists()


def check_one_warning_and_right_results(reason):
    first, second = Builder(b"first"), Builder(b"second")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            fetch("first", first)
            fetch("second", second)
    (warning,) = caught
    assert reason in str(warning.message) and "base_compiledir" in str(warning.message)
    assert (first.builds, second.builds) == (1, 1)


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk(folder, monkeypatch, number):
    kept = Builder()
    fetch("kept", kept)
    make_file = tempfile.mkstemp

    def refuse(dir):
        if folder in dir.parents:
            raise OSError(number, os.strerror(number))
        return make_file(dir=dir)

    monkeypatch.setattr(tempfile, "mkstemp", refuse)
    check_one_warning_and_right_results(os.strerror(number))
    fetch("kept", kept)
    assert kept.builds == 1


@posix_only
def test_a_folder_without_write_permission(folder):
    folder.mkdir(mode=0o500)
    if os.access(folder, os.W_OK):
        pytest.skip("this user may write anywhere")
    assert cache.summary().problem == "it is read-only"
    check_one_warning_and_right_results("Permission denied")


def test_a_file_in_the_place_of_the_folder(folder):
    folder.write_text("precious")
    assert cache.summary().problem == "it is not a folder"
    check_one_warning_and_right_results("it is not a folder")
    assert folder.read_text() == "precious"


@posix_only
def test_the_cache_is_private_whatever_the_umask(folder):
    usual = os.umask(0)
    try:
        fetch("key", Builder())
    finally:
        os.umask(usual)
    assert {stat.S_IMODE(path.stat().st_mode) for path in [folder, *folder.rglob("*")]} == {0o700, 0o600}


@posix_only
@pytest.mark.parametrize("reason", ["other users can write", "belongs to another user"])
def test_a_folder_that_others_control_is_not_trusted(folder, reason):
    fetch("first", Builder(b"planted"))
    if "write" in reason:
        folder.chmod(0o777)
    elif os.geteuid() == 0:
        os.chown(folder, 1, -1)
    else:
        pytest.skip("only root can give a folder away")
    assert reason in cache.summary().problem
    check_one_warning_and_right_results(reason)


def test_the_size_is_bounded_and_what_is_in_use_stays(folder):
    config.cache_limit_mb = 1
    favourite = Builder(bytes(100_000))
    for index in range(40):
        fetch("favourite", favourite)
        path = fetch(str(index), Builder(bytes(100_000)))
        for file in folder.glob(f"{path.name}*"):
            os.utime(file, (0, 1000 + index))
        assert cache.summary().size_bytes <= 2**20
    assert favourite.builds == 1 and cache.summary().entries == 10


def test_clearing_spares_the_users_files(folder):
    assert cache.clear() == 0 and cache.summary().problem is None and not folder.exists()
    builder = Builder()
    fetch("first", builder)
    fetch("second", builder)
    (folder / "sg-notes.txt").write_text("precious")
    assert cache.clear() == 2
    assert cache.summary().size_bytes == 0 and (folder / "sg-notes.txt").exists()
