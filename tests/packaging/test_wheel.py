"""A wheel holds the whole package and nothing else, and runs the main job away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
BUILD_PRODUCTS = shutil.ignore_patterns(".*", "build", "dist", "__pycache__", "*.so", "*.egg-info")


def files_under(folder, base):
    return {path.relative_to(base).as_posix() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A copy of the sources, and the unpacked wheel. It is built by way of an sdist, and with no compiler."""
    folder = tmp_path_factory.mktemp("packaging")
    source = shutil.copytree(ROOT, folder / "source", ignore=BUILD_PRODUCTS)
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source]
    done = subprocess.run(command, env={**os.environ, "CC": "no-such-compiler"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "installed")
    return source, folder / "installed"


def test_the_wheel_holds_every_file_of_the_package_and_no_other(built):
    source, installed = built
    shipped = {name for name in files_under(installed, installed) if ".dist-info/" not in name}
    assert shipped == files_under(source / "symgraph", source)
    assert "symgraph/py.typed" in shipped
    assert "symgraph = symgraph.cli:main" in next(installed.glob("*.dist-info/entry_points.txt")).read_text()


def test_the_wheel_runs_the_main_job(built, tmp_path):
    _, installed = built
    environment = {**os.environ, "PYTHONPATH": str(installed), "SYMGRAPH_FLAGS": "cc="}
    script = f"import runpy; print(runpy.run_path({str(HERE / 'main_job.py')!r})['symgraph'].__file__)"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["NumPy", str(installed / "symgraph" / "__init__.py")], done.stderr
