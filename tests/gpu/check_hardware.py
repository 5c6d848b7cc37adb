"""usage: python tests/gpu/check_hardware.py WHEELS [STAGE...]

Check the CUDA back end on a real GPU, offline. If PyCUDA is not installed, it comes from the folder WHEELS, which
`make gpu-wheels` fills. The stages are tests, memcheck, racecheck and benchmark; by default all run.
"""

import importlib.util
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
OUTPUT = ROOT / "build" / "gpu-check"
NEEDED = ["numpy", "scipy", "networkx", "sympy", "pytest", "hypothesis", "mpmath"]
PROBE = """
from symgraph.backends.cuda.doctor import describe
facts, problems = describe()
print("\\n".join(f"{name}: {value}" for name, value in facts.items()))
raise SystemExit("\\n".join(problems) or 0)
"""


class Stage(NamedTuple):
    command: list[str]
    seconds: int  # the limits add up to less than 10 minutes
    flags: str = ""


def is_installed(package):
    return importlib.util.find_spec(package) is not None


def stages():
    workers = ["-n", str(min(os.cpu_count() or 1, 8))] if is_installed("xdist") else []
    pytest = [sys.executable, "-m", "pytest", "-q", "-m", "cuda and not simulator", *workers]
    pytest += shlex.split(os.environ.get("PYTEST_ARGS", ""))
    # Some tests make driver calls fail on purpose.
    sanitizer = ["compute-sanitizer", "--target-processes=all", "--report-api-errors=no", "--error-exitcode=1"]
    # The sanitizer is slow, and these reach every kind of kernel.
    kernel_tests = [*pytest, "tests/gpu/test_kernels.py", "tests/gpu/test_calls.py"]
    return {
        "tests": Stage(pytest, 200),
        "memcheck": Stage(
            [*sanitizer, "--tool=memcheck", *kernel_tests], 100, "cuda.pool=False"
        ),  # a pool hides overruns
        "racecheck": Stage([*sanitizer, "--tool=racecheck", *kernel_tests], 100),
        "benchmark": Stage([sys.executable, "benchmarks/gpu.py"], 170),
    }


def install_wheels(folder):
    wheels = sorted(folder.glob("*.whl"))
    if not wheels:
        sys.exit(
            f"PyCUDA is not installed, and {folder} holds no wheels. Run `make gpu-wheels` online, and copy it here."
        )
    site = OUTPUT / "site"
    shutil.rmtree(site, ignore_errors=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-index", "--no-deps"]
    if subprocess.run([*pip, "--target", site, *wheels]).returncode:
        version = "{}.{}".format(*sys.version_info)
        sys.exit(f"The wheels cannot be installed. Prepare them with `make gpu-wheels GPU_PYTHON=python{version}`.")
    return site


def run_stage(stage, environment):
    """How the stage ended: "passed", or why not."""
    if shutil.which(stage.command[0]) is None:
        return f"not run: {stage.command[0]} is not on PATH"
    flags = ",".join(filter(None, [environment.get("SYMGRAPH_FLAGS"), stage.flags]))
    environment = environment | {"SYMGRAPH_FLAGS": flags}
    with subprocess.Popen(stage.command, cwd=ROOT, env=environment, start_new_session=True) as process:
        try:
            status = process.wait(stage.seconds)
        except subprocess.TimeoutExpired:
            return "stopped at its time limit"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    return "passed" if status == 0 else f"failed with status {status}"


def main(arguments):
    table = stages()
    if not arguments or arguments[0].startswith("-") or not table.keys() >= set(arguments[1:]):
        sys.exit(__doc__)
    if missing := [package for package in NEEDED if not is_installed(package)]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Install them, or choose a Python with PYTHON=.")
    has_pycuda = is_installed("pycuda") and is_installed("pycuda._driver")  # built for this Python
    path = [ROOT] if has_pycuda else [ROOT, install_wheels(Path(arguments[0]))]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [*map(str, path), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "SYMGRAPH_REQUIRE_GPU": "1",
    }
    if subprocess.run([sys.executable, "-c", PROBE], env=environment).returncode:
        return 1

    outcomes = []
    for name in arguments[1:] or table:
        print(f"\n== {name}", flush=True)
        start = time.monotonic()
        outcomes.append((name, run_stage(table[name], environment), time.monotonic() - start))
    print("\n== summary")
    for name, outcome, seconds in outcomes:
        print(f"{name:10} {seconds:4.0f} s  {outcome}")
    return int(any(outcome != "passed" for _, outcome, _ in outcomes))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
