"""`make gpu-check` goes on after a failure, and leaves one archive however it ends."""

import os
import select
import signal
import subprocess
import sys
import tarfile
import textwrap
import time
from pathlib import Path

import pytest
from gpu import prepare_wheels
from gpu.hardware import archive, stages
from gpu.hardware.archive import Archive

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the check runs on Linux")

ROOT = Path(__file__).resolve().parents[2]
IMPORT_PATH = [str(ROOT), str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join(IMPORT_PATH)}
DRIVER = """
import sys
from pathlib import Path
from gpu.hardware import runner
from gpu.hardware.archive import Archive
from gpu.hardware.runner import Runner, Stage

def python(code, seconds=60, **options):
    return Stage([sys.executable, "-c", code], seconds, **options)

runner.SECONDS_BETWEEN_SAVES = 0
archive = Archive(Path("results").resolve(), Path("out"))
archive.restore()
sys.exit(not Runner(archive, archive.results, Path()).run({stages}, {seconds}))
"""
# A child hangs, as a worker of pytest-xdist would.
CHILD = "import time\ndef stuck():\n    print('begun', 'to wait')\n    time.sleep(600)\nstuck()"
HANGS = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {CHILD!r}], close_fds=False)"


def start(folder, table, seconds=600):
    command = [sys.executable, "-c", DRIVER.format(stages=table, seconds=seconds)]
    return subprocess.Popen(command, cwd=folder, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True)


def contents(folder):
    with tarfile.open(folder / archive.NAME) as tar:
        return {member.name: tar.extractfile(member).read().decode(errors="replace") for member in tar}


def outcomes(summary):
    return {line.split()[0]: line.split(" s  ")[1] for line in summary.splitlines()}


def test_every_stage_runs_whatever_became_of_the_last(tmp_path):
    table = """dict(
        fails=python("print('so far'); 1 / 0"),
        absent=Stage(["no-such-tool"], 60),
        hangs=python("import time; time.sleep(600)", 0.3),
        unproven=python("print('errors:', 2)", proof="errors: 0"),
        works=python("open('results/figures.json', 'w').write('[1]'); print('errors:', 0)", proof="errors: 0"),
    )"""
    with start(tmp_path, table) as check:
        shown = check.stdout.read()
    files = contents(tmp_path / "out")
    assert check.returncode == 1 and os.listdir(tmp_path / "out") == [archive.NAME]
    assert outcomes(files["summary.txt"]) == {
        "fails": "failed with status 1",
        "absent": "not run: no-such-tool is not on PATH",
        "hangs": "stopped at its time limit",
        "unproven": "failed: its log lacks 'errors: 0'",
        "works": "passed",
    }
    assert "so far\nTraceback" in files["fails.log"] and files["fails.log"] in shown and files["summary.txt"] in shown
    assert files["figures.json"] == "[1]"


def test_the_stages_share_one_limit_too(tmp_path):
    with start(tmp_path, "dict(slow=python('import time; time.sleep(30)'), last=python(''))", 0.5) as check:
        check.stdout.read()
    assert outcomes(contents(tmp_path / "out")["summary.txt"]) == {
        "slow": "stopped at its time limit",
        "last": "not run",
    }


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_a_check_that_is_cut_off_leaves_its_log_and_no_process(tmp_path, number):
    os.mkfifo(tmp_path / "alive")  # it reads as ended once no process of the stage holds it
    alive = os.open(tmp_path / "alive", os.O_RDONLY | os.O_NONBLOCK)
    code = f"import os; os.set_inheritable(os.open('alive', os.O_WRONLY), True); {HANGS}"
    if number == signal.SIGINT:
        code = code.replace("close_fds=False", "close_fds=False, start_new_session=True")  # as a launcher might
    with start(tmp_path, f"dict(first=python(''), hangs=python({code!r}), last=python(''))") as check:
        assert "begun to wait\n" in check.stdout
        while "begun to wait" not in contents(tmp_path / "out")["hangs.log"]:
            time.sleep(0.05)
        check.send_signal(number)
        check.stdout.read()
    assert select.select([alive], [], [], 60)[0] and os.read(alive, 1) == b""
    os.close(alive)
    files = contents(tmp_path / "out")
    ending = "cut off while it ran" if number == signal.SIGKILL else f"stopped by {number.name}"
    assert outcomes(files["summary.txt"]) == {"first": "passed", "hangs": ending, "last": "not run"}
    assert number == signal.SIGKILL or "line 4 in stuck" in files["hangs.log"]


def supervised_pytest(folder, tests, *options):
    (folder / "test_some.py").write_text(textwrap.dedent(tests))
    command = [sys.executable, "-m", "pytest", "-p", "xdist.plugin", "-n1", "-p", "gpu.hardware.plugin", *options]
    environment = ENVIRONMENT | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_pytest_reports_a_failure_at_once_and_gets_past_a_hang(tmp_path):
    tests = """
        import time
        def test_fails(): assert 6 * 7 == 41
        def test_hangs(): time.sleep(600)
        def test_later(): pass
    """
    done = supervised_pytest(tmp_path, tests, "--seconds-per-test=3")
    assert done.stderr.index("assert (6 * 7) == 41") < done.stderr.index("line 4 in test_hangs")
    assert "2 failed, 1 passed" in done.stdout


@pytest.mark.cuda
def test_pytest_gets_a_new_process_once_the_context_is_ruined(tmp_path):
    tests = """
        from symgraph.backends.cuda.device import CudaError, Device, get_device
        def ruined(device): raise CudaError("an illegal memory access")
        def test_faults():
            Device.synchronize = ruined
            get_device().synchronize()
        def test_later(): get_device().synchronize()
    """
    done = supervised_pytest(tmp_path, tests)
    assert "test_faults left the GPU's context unusable" in done.stderr and "1 passed" in done.stdout


def test_make_records_why_nothing_could_run_and_keeps_earlier_runs(tmp_path):
    out = tmp_path / "a folder"
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "MFLAGS"))}
    environment |= {"OUT": str(out), "CUDA_VISIBLE_DEVICES": "", "SIM_DEVICES": "0"}
    for names in ("benchmark", "tests memcheck"):
        command = ["make", "gpu-check", f"PYTHON={sys.executable}", f"GPU_WHEELS={tmp_path}", f"STAGES={names}"]
        assert subprocess.run(command, cwd=ROOT, env=environment, capture_output=True).returncode
    files = contents(out)
    summaries = [outcomes(text) for name, text in sorted(files.items()) if name.endswith("summary.txt")]
    assert [list(summary) for summary in summaries] == [
        ["setup", "bandwidth", "models"],
        ["setup", "tests", "memcheck"],
    ]
    assert list(summaries[1].values()) == ["failed with status 1", "not run", "not run"]
    logs = [text for name, text in files.items() if name.endswith("setup.log")]
    assert [" numpy==" in log and ("make gpu-wheels" in log or "NVIDIA driver" in log) for log in logs] == [True] * 2


def test_each_part_fits_ten_minutes_and_names_files_that_exist(tmp_path):
    for part in stages.PARTS:
        table = stages.plan(stages.expand([part]), *[tmp_path] * 4)
        assert sum(stages.PARTS[part].values()) < stages.seconds_for(list(table)) < 590
        words = [word.removeprefix("--ignore=") for stage in table.values() for word in stage.command]
        assert {(ROOT / word).exists() for word in words if word.endswith(".py")} == {True}


def test_a_full_archive_drops_sources_and_the_middles_of_logs(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "MOST_BYTES", 400_000)
    monkeypatch.setattr(archive, "MOST_BYTES_PER_FILE", 100_000)
    saved = Archive(tmp_path / "results", tmp_path / "out")
    (tmp_path / "out").mkdir()
    saved.path.write_text("not an archive")
    saved.restore()
    (saved.results / "sources").mkdir()
    for number in range(10):
        (saved.results / "sources" / f"{number}.cu").write_bytes(os.urandom(80_000))
    (saved.results / "a.log").write_text("first" + "." * 10**6 + "last")
    saved.write()
    files = contents(tmp_path / "out")
    assert saved.path.stat().st_size < 450_000
    assert files["a.log"].startswith("first") and files["a.log"].endswith("last") and "left out" in files["a.log"]
    kept, dropped = {name for name in files if name.endswith(".cu")}, set(files["left-out.txt"].split())
    assert kept and len(kept | dropped) == len(kept) + len(dropped) == 10


def test_the_python_that_pyenv_hides_is_found(tmp_path, monkeypatch):
    for name, script in {"python3.99": "exit 127", "pyenv": f"test $3 = python3.99 && echo '{sys.executable}'"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin:/bin")
    assert prepare_wheels.find_python("python3.99") == sys.executable
    with pytest.raises(SystemExit, match="python3.98 does not run.*GPU_PYTHON="):
        prepare_wheels.find_python("python3.98")
