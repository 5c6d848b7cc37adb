"""The C sources of the runtime, and how to build them. setup.py runs this file alone: it imports no symgraph."""

import hashlib
from pathlib import Path

FOLDER = Path(__file__).parent


def sources() -> list[Path]:
    """The extension's translation units."""
    return sorted(FOLDER.glob("*.c"))


def headers() -> list[Path]:
    """The headers that those include. maths.h and kernel.h are for generated programs only."""
    return sorted(path for path in FOLDER.glob("*.h") if path.name not in ("maths.h", "kernel.h"))


def digest() -> str:
    """What an extension built from these sources has as its `sources_digest`."""
    return "sha256_" + hashlib.sha256(b"".join(path.read_bytes() for path in sources() + headers())).hexdigest()


def flags() -> list[str]:
    """Compiler flags for any CPU of this architecture: the variants choose their own instruction sets."""
    # -O3 only adds copies of the inner loops: what needs unrolling asks for it.
    optimisation = ["-O2", "-ftree-vectorize", "-ffp-contract=off"]
    return ["-std=gnu11", *optimisation, "-fvisibility=hidden", "-pthread", f"-DSG_SOURCES_DIGEST={digest()}"]
