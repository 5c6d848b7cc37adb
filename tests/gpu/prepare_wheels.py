"""usage: python tests/gpu/prepare_wheels.py FOLDER

Put PyCUDA and what it imports, as wheels for this Python, into FOLDER, for `make gpu-check` on an offline machine.
This needs nvcc, g++ and a package index, but no GPU.
"""

import shutil
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parent.parent)

from cudasim import build  # noqa: E402


def main(folder):
    # Optimised, unlike the simulator's, since the benchmark times launches through it.
    built = build.build_pycuda(build.cache_folder(), build.find_toolkit(), sys.executable, optimization="-O2")
    shutil.copytree(built / "wheels", folder, dirs_exist_ok=True)
    wheels = list(folder.glob("*.whl"))
    print(f"{folder} holds {len(wheels)} wheels, {sum(wheel.stat().st_size for wheel in wheels) / 1e6:.1f} MB in all.")


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    try:
        main(Path(sys.argv[1]))
    except build.SimulatorError as error:
        sys.exit(str(error))
