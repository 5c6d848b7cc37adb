"""Builds the C runtime. If that fails the install goes on, and symgraph builds it on first use or runs on NumPy."""

import os
import runpy

from setuptools import Extension, setup


def extensions() -> list[Extension]:
    if os.name != "posix":
        return []
    import numpy

    native = runpy.run_path("symgraph/backends/c/native/__init__.py")
    runtime = Extension(
        "symgraph.backends.c._runtime",
        sources=[str(path) for path in native["sources"]()],
        depends=[str(path) for path in native["headers"]()],
        include_dirs=[numpy.get_include()],
        extra_compile_args=[*native["flags"](), "-g0"],
        extra_link_args=["-pthread"],
        optional=True,
    )
    return [runtime]


setup(ext_modules=extensions())
