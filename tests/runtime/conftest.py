"""Binds the programs in programs.c, so that the runtime is tested without the code generator."""

from pathlib import Path

import pytest

from symgraph.backends.c import native
from symgraph.backends.c.runtime import load_runtime
from symgraph.backends.c.toolchain import ToolchainError, compile_library, find_compiler


@pytest.fixture(scope="session")
def compiler():
    try:
        return find_compiler()
    except ToolchainError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def runtime(compiler):
    return load_runtime()


@pytest.fixture(scope="session")
def bind(runtime):
    """`bind(name, ...)` gives an Entry for that program."""
    source = (native.FOLDER / "program.h").read_text() + Path(__file__).with_name("programs.c").read_text()
    library = compile_library([source])

    def bind(name, inputs=(), results=(), sizes=(), **options):
        defaults = {"arena_bytes": 0, "scratch_bytes": 0, "status_slots": 1, "threads": 1, "heavy": False}
        return runtime.Entry(library.address(name), library, inputs, results, sizes, **(defaults | options))

    return bind


def pytest_generate_tests(metafunc):
    if "variant" in metafunc.fixturenames:
        try:
            names = load_runtime().variants()
        except ToolchainError:
            names = ["generic"]  # the fixture `runtime` then skips or fails, with the reason
        metafunc.parametrize("variant", names, indirect=True)


@pytest.fixture
def variant(request, runtime):
    """Runs the test once for each instruction set that this CPU has."""
    runtime.use_variant(request.param)
    yield request.param
    runtime.use_variant(runtime.variants()[0])
