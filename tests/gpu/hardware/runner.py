"""Runs stages one after another, whatever becomes of each, and keeps the archive up to date meanwhile."""

import contextlib
import os
import re
import resource
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from gpu.hardware.archive import Archive

PASSED = "passed"
SECONDS_BETWEEN_SAVES = 3
_SECONDS_FOR_TRACEBACKS = 5


class Stage(NamedTuple):
    command: list[str]
    seconds: float
    environment: Mapping[str, str] = MappingProxyType({})
    proof: str = ""  # a pattern that the log must hold, where a status of 0 is not enough
    is_needed: bool = False  # later stages cannot run without it


class Runner:
    """Each stage's output goes to the terminal, and to a log in `folder`, which lies in the archive's results."""

    def __init__(self, archive: Archive, folder: Path, working_folder: Path) -> None:
        self._archive, self._folder, self._working_folder = archive, folder, working_folder
        self._outcomes: dict[str, tuple[str, float]] = {}
        self._interruption = ""

    def run(self, stages: Mapping[str, Stage], seconds: float) -> bool:
        """Whether all passed, within `seconds` in all. This takes over the process's signals."""
        deadline = time.monotonic() + seconds
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._interrupt)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # tracebacks are got with SIGABRT
        self._folder.mkdir(parents=True, exist_ok=True)
        self._outcomes = dict.fromkeys(stages, ("not run", 0.0))
        for name, stage in stages.items():
            start = time.monotonic()
            if start >= deadline:
                break
            stage = stage._replace(seconds=min(stage.seconds, deadline - start))
            _show(f"\n== {name}, for at most {stage.seconds:.0f} s\n".encode())
            outcome = self._run_stage(name, stage, start)
            self._save(name, outcome, start)
            if self._interruption or (stage.is_needed and outcome != PASSED):
                break
        _show(f"\n== summary\n{self._summary()}Logs, sources, versions and figures: {self._archive.path}\n".encode())
        return all(outcome == PASSED for outcome, _ in self._outcomes.values())

    def _interrupt(self, number: int, frame: object) -> None:
        self._interruption = f"stopped by {signal.Signals(number).name}"

    def _summary(self) -> str:
        return "".join(f"{name:10} {took:4.0f} s  {outcome}\n" for name, (outcome, took) in self._outcomes.items())

    def _save(self, name: str, outcome: str, start: float) -> None:
        self._outcomes[name] = (outcome, time.monotonic() - start)
        (self._folder / "summary.txt").write_text(self._summary())
        try:
            self._archive.write()
        except OSError as error:  # the terminal still gets the results
            _show(f"The archive cannot be written: {error}\n".encode())

    def _run_stage(self, name: str, stage: Stage, start: float) -> str:
        environment = {**os.environ, **stage.environment, "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
        if shutil.which(stage.command[0], path=environment.get("PATH")) is None:
            return f"not run: {stage.command[0]} is not on PATH"
        log = self._folder / f"{name}.log"
        log.write_text(f"$ {shlex.join(stage.command)}\n")
        outcome, next_save = "", start
        with log.open("ab") as output, log.open("rb") as reader, _process_group() as group:
            process = subprocess.Popen(
                stage.command,
                cwd=self._working_folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=group,
            )
            while not outcome:
                if time.monotonic() >= next_save:
                    self._save(name, "cut off while it ran", start)  # true if this is the last save
                    next_save = time.monotonic() + SECONDS_BETWEEN_SAVES
                with contextlib.suppress(subprocess.TimeoutExpired):
                    outcome = f"failed with status {process.returncode}" if process.wait(0.2) else PASSED
                if not outcome and (self._interruption or time.monotonic() > start + stage.seconds):
                    outcome = self._interruption or "stopped at its time limit"
                    self._save(name, outcome, start)  # a harder signal may follow soon
                    _abort_in_turn(group, log)
                _show(reader.read())
        process.poll()
        if outcome == PASSED and not re.search(stage.proof, log.read_text(errors="replace")):
            return f"failed: its log lacks {stage.proof!r}"
        return outcome


def _show(output: bytes) -> None:
    with contextlib.suppress(OSError):  # the check outlives its terminal
        sys.stdout.buffer.write(output)
        sys.stdout.flush()


@contextlib.contextmanager
def _process_group() -> Iterator[int]:
    """A new group, whose processes end with the block, or with this process even if it is killed outright.

    Otherwise they would keep the GPU. The group's leader waits for the end of a pipe that only this process holds.
    """
    command = ["/bin/sh", "-c", "trap '' HUP; read line; kill -s KILL 0"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0) as leader:
        yield leader.pid


def _abort_in_turn(group: int, log: Path) -> None:
    """Have each Python of the stage print where its threads are. One runs at a time, so that their lines do not mix."""
    members = _members(group)
    for pid in members:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGSTOP)
    deadline = time.monotonic() + _SECONDS_FOR_TRACEBACKS
    for pid in members:
        with contextlib.suppress(ProcessLookupError, FileNotFoundError):
            command = Path(f"/proc/{pid}/cmdline").read_text(errors="replace").replace("\0", " ")
            with log.open("a") as output:
                output.write(f"\n-- Stopping process {pid}: {command[:200]}\n")
            os.kill(pid, signal.SIGABRT)
            os.kill(pid, signal.SIGCONT)
            patience = min(deadline, time.monotonic() + 1)
            while _parent_and_group(pid) and time.monotonic() < patience:
                time.sleep(0.01)
            os.kill(pid, signal.SIGKILL)


def _members(group: int) -> list[int]:
    """The group's processes but its leader, and their descendants: a launcher may start a group of its own."""
    alive = {pid: ids for pid in map(int, filter(str.isdigit, os.listdir("/proc"))) if (ids := _parent_and_group(pid))}
    members = [pid for pid, (_, its_group) in alive.items() if its_group == group != pid]
    for member in members:  # it grows meanwhile
        members += [pid for pid, (parent, its_group) in alive.items() if parent == member and its_group != group]
    return members


def _parent_and_group(pid: int) -> tuple[int, int] | None:
    """None once the process has ended."""
    try:
        state, parent, group = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[:3]
    except (OSError, ValueError):
        return None
    return None if state == b"Z" else (int(parent), int(group))
