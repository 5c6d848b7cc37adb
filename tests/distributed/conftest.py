import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).resolve().parents[2]
# The options are those of the mpiexec in the `mpich` wheel. With these variables, they keep a job on loopback.
ON_LOOPBACK = ["-launcher", "fork", "-localhost", "127.0.0.1", "-hosts", "127.0.0.1"]
ENVIRONMENT = {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo", "UCX_TLS": "self,sm", "UCX_NET_DEVICES": "lo"}
PATIENCE = 120


@pytest.fixture(scope="session")
def launch():
    """`launch(ranks, *arguments)` runs Python under mpiexec. A job that hangs fails the test."""
    mpiexec = shutil.which("mpiexec.hydra", path=os.path.dirname(sys.executable))
    if mpiexec is None or find_spec("mpi4py") is None:
        pytest.skip("needs the extra `mpich`")

    def run(ranks, *arguments, flags=""):
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment = os.environ | ENVIRONMENT | {"SYMGRAPH_FLAGS": flags, "PYTHONPATH": path}
        command = [mpiexec, *ON_LOOPBACK, "-n", str(ranks), sys.executable, *map(str, arguments)]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, env=environment, text=True, **pipes) as job:
            try:
                output, _ = job.communicate(timeout=PATIENCE)
            except subprocess.TimeoutExpired:
                job.terminate()  # mpiexec passes this on to the ranks
                pytest.fail(f"The job hung:\n{job.communicate()[0]}")
        return SimpleNamespace(status=job.returncode, output=output)

    return run


@pytest.fixture(scope="session")
def play(launch, tmp_path_factory):
    """Runs functions of scenarios.py in one job. `results[name][rank]` is what each returned."""

    def run(ranks, *names, flags="cc="):
        folder = tmp_path_factory.mktemp("job")
        job = launch(ranks, Path(__file__).with_name("scenarios.py"), folder, *names, flags=flags)
        files = {name: [folder / f"{name}.{rank}.json" for rank in range(ranks)] for name in names}
        job.results = {name: [json.loads(f.read_text()) for f in files[name] if f.exists()] for name in names}
        return job

    return run
