"""Generated code agrees with the NumPy interpreter on random graphs."""

import contextlib

import numpy as np
import pytest
from backends.random_graphs import AROUND_VECTORS, SMALL, check, joined, random_case
from hypothesis import given, settings
from hypothesis import strategies as st

from symgraph.backends import make_executable
from symgraph.backends.interface import Options
from symgraph.backends.plan.segment import Segment

SEEDS = st.lists(st.integers(0, 2**32), min_size=6, max_size=6, unique=True)


@pytest.fixture(autouse=True)
def no_fallback(monkeypatch):
    """Falling back on the interpreter would agree with the interpreter."""
    monkeypatch.setattr(Segment, "_interpret", lambda *_: pytest.fail("the call ran on NumPy"))


@pytest.mark.parametrize("lengths", [SMALL, AROUND_VECTORS], ids=["small", "around vectors"])
@settings(max_examples=10)
@given(seeds=SEEDS)
def test_values(lengths, seeds):
    check(joined([random_case(seed, lengths=lengths, special=seed % 2) for seed in seeds]), "c")


@settings(max_examples=3)
@given(seeds=SEEDS)
def test_without_fusion(seeds):
    check(joined([random_case(seed) for seed in seeds]), "c", fuse=False)


@settings(max_examples=6)
@given(seeds=SEEDS)
def test_sizes_given_at_run_time(seeds):
    case = joined([random_case(seed, lengths=AROUND_VECTORS if seed % 2 else SMALL) for seed in seeds])
    segment = make_executable(case.graph, Options(updates=case.updates, poison=True), "c")
    # As if an earlier call had had other lengths.
    segment._history = [tuple(n + (n + seeds[0]) % 3 for argument in case.arguments for n in argument.shape)]
    check(case, "c", segment)


@pytest.mark.parametrize("watch", ["guard", "strict"])
@settings(max_examples=4)
@given(seeds=SEEDS)
def test_watching_sees_the_outputs_and_leaves_state_alone(watch, seeds):
    case = joined([random_case(seed, special=True) for seed in seeds])
    seen, expected = check(case, "c", watch=watch)
    whole = [k for k in range(len(case.graph.outputs)) if k not in case.updates]
    np.testing.assert_allclose(seen.magnitudes[whole], expected.magnitudes[whole], rtol=1e-3, atol=1e-3)


@settings(max_examples=4)
@given(seeds=SEEDS)
def test_bits_depend_on_neither_threads_nor_the_guard(seeds):
    from symgraph import config

    case = joined([random_case(seed, lengths=(130, 257, 500)) for seed in seeds[:3]])
    runs = []
    for config.threads, watch in [(1, "off"), (3, "off"), (2, "guard")]:  # noqa: B020
        executable = make_executable(case.graph, Options(updates=case.updates, watch=watch), "c")
        outputs, _ = executable.run([argument.copy() for argument in case.arguments])
        runs.append([output.tobytes() for output in outputs])
    assert runs[0] == runs[1] == runs[2]


@pytest.mark.parametrize("seed", range(3))
def test_general_sizes_that_may_be_zero(seed):
    cases = []
    for each in range(20 * seed, 20 * seed + 5):
        with contextlib.suppress(ValueError, IndexError, ZeroDivisionError):  # such as the maximum of nothing
            cases.append(random_case(each, lengths=(0, 0, 1, 2, 5, 17)))
    case = joined(cases)
    segment = make_executable(case.graph, Options(updates=case.updates, poison=True), "c")
    units = [unit for variable in case.graph.inputs for unit in variable.broadcastable]
    lengths = [length for argument in case.arguments for length in argument.shape]
    segment._history = [
        tuple(n + more * (not unit) for n, unit in zip(lengths, units, strict=True)) for more in (1, 2, 3)
    ]
    check(case, "c", segment)
    assert cases and segment._versions[0].program.sizes.general
