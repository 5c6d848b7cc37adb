"""Check the CUDA back end on a real GPU, offline, and leave all that was learnt in one archive. See docs/gpu.md."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit(f"{sys.executable} is older than Python 3.11. Choose another with PYTHON=.")
sys.path[0] = str(Path(__file__).resolve().parent.parent)

from gpu.hardware.archive import Archive  # noqa: E402
from gpu.hardware.runner import Runner  # noqa: E402
from gpu.hardware.stages import LIMITS, PARTS, ROOT, expand, plan, seconds_for  # noqa: E402


def main() -> int:
    choices = "; ".join(f"{part} ({', '.join(stages)})" for part, stages in PARTS.items())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheels", type=Path, help="the folder that `make gpu-wheels` filled")
    parser.add_argument("stages", nargs="*", help=f"parts or their stages, by default all: {choices}")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu-check", help="the folder for the archive")
    options = parser.parse_intermixed_args()
    names = expand(options.stages or PARTS)
    if unknown := [name for name in names if name not in LIMITS]:
        parser.error(f"there is no part or stage {', '.join(unknown)}. Choose from: {choices}")

    with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
        site, archive = Path(scratch, "site"), Archive(Path(scratch, "results"), options.out.resolve())
        site.mkdir()
        try:
            archive.restore()
            archive.write()
        except OSError as error:
            sys.exit(f"The archive cannot be written in {options.out}: {error}. Name another folder with OUT=.")
        results = archive.results / "gpu-check"
        this_run = results / "-".join([time.strftime("%Y%m%d-%H%M%S"), *options.stages])
        stages = plan(names, options.wheels.resolve(), site, this_run, results / "sources")
        return 0 if Runner(archive, this_run, ROOT).run(stages, seconds_for(names)) else 1


if __name__ == "__main__":
    sys.exit(main())
