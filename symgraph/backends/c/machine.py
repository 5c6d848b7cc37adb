"""What this process may use of the machine's processors."""

from __future__ import annotations

import functools
import math
import os
import platform
from pathlib import Path

from symgraph.flags import config

_IDENTIFYING_FIELDS = {
    *("vendor_id", "cpu family", "model", "model name", "flags"),  # x86
    *("CPU implementer", "CPU architecture", "CPU part", "Features"),  # Arm
    *("cpu", "isa"),  # POWER, RISC-V
}


def thread_count() -> int:
    """How many threads a compiled function uses: the flag `threads`, or else one per available CPU."""
    return config.threads or available_cpus()


def available_cpus() -> int:
    """The CPUs that the affinity mask and the container's quota allow."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Rounded down: spinning threads would use up a fraction, and then all would be throttled.
    return max(1, int(min(allowed, cpu_quota())))


@functools.cache
def cpu_quota(root: Path = Path("/")) -> float:
    """The tightest limit, in CPUs, of this process's control groups (version 1 or 2) and their ancestors."""
    quota = math.inf
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        relative = Path(group.lstrip("/"))
        for ancestor in (relative, *relative.parents):
            folder = root / "sys/fs/cgroup" / controllers / ancestor
            words = " ".join(_read(folder / name) for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
            match words.split():
                case [allowance, period] if allowance.isdigit():
                    quota = min(quota, int(allowance) / int(period))
    return quota


@functools.cache
def cpu_identity() -> str:
    """Text that differs between machines that cannot run each other's `-march=native` code."""
    lines = []
    try:
        with open("/proc/cpuinfo", errors="replace") as listing:
            for line in listing:
                if not line.strip():  # the end of the first processor
                    break
                if line.partition(":")[0].strip() in _IDENTIFYING_FIELDS:
                    lines.append(line)
    except OSError:
        pass
    # Where features are not listed, each host keeps its own entries.
    return f"{platform.system()} {platform.machine()}\n{''.join(lines) or platform.node()}"


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
