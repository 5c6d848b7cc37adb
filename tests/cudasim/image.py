"""usage: python image.py FOLDER   make FOLDER/module.image from module.ptx and report.txt, the output of `ptxas -v`

An image is what the simulated driver loads in the place of a cubin: a module's PTX, as a host library.
"""

import os
import re
import struct
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from cudasim import ptx
from cudasim.build import NATIVE, SimulatorError, run

# The PTX has already decided every rounding, so g++ must change none.
HOST_FLAGS = ["-std=c++17", "-O1", "-w", "-fno-strict-aliasing", "-fwrapv", "-ffp-contract=off", "-frounding-math"]
HOST_FLAGS += ["-pipe", "-fno-exceptions", "-fno-asynchronous-unwind-tables"]  # these only save time


def resources_by_kernel(report):
    """{name: (registers, static shared bytes)} from `ptxas -v`."""
    resources = {}
    for name, registers, rest in re.findall(r"entry function '([^']+)'.*?Used (\d+) registers([^\n]*)", report, re.S):
        shared = re.search(r"(\d+) bytes smem", rest)
        resources[name] = (int(registers), int(shared[1]) if shared else 0)
    return resources


def make_image(text, report, scratch):
    try:
        (scratch / "module.cpp").write_text(ptx.translate(text, resources_by_kernel(report)))
    except NotImplementedError as error:
        raise SimulatorError(
            f"cudasim does not simulate this PTX (see tests/cudasim/instructions.py): {error}"
        ) from None
    link = ["-shared", "-fPIC", "-nodefaultlibs", os.environ["SIM_LIBCUDA"], "-lm", "-lc", "-lgcc"]
    run("g++", *HOST_FLAGS, "-I", NATIVE, scratch / "module.cpp", *link, "-o", scratch / "module.so")
    library = (scratch / "module.so").read_bytes()
    return b"SIMCUBIN" + struct.pack("=Q", len(library)) + library


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    try:
        image = make_image((folder / "module.ptx").read_text(), (folder / "report.txt").read_text(), folder)
    except SimulatorError as error:
        sys.exit(str(error))
    (folder / "module.image").write_bytes(image)
