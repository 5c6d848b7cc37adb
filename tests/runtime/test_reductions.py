"""Sums, maxima and minima of adjacent values."""

import math

import numpy as np
import pytest

pytestmark = pytest.mark.parametrize("dtype", ["float32", "float64"])

LENGTHS = [*range(1, 70), 127, 128, 129, 1000, 4099]


@pytest.fixture
def reduce(bind, dtype):
    """Gives the sum, the maximum and the minimum. NaN follows the values in memory."""

    def reduce(values):
        padded = np.concatenate([values, np.full(32, np.nan)]).astype(dtype)
        name = f"reductions_f{8 * padded.itemsize}"
        return bind(name, [(dtype, padded.shape, False)], [("float64", (3,))], [len(values)])(padded)[0]

    return reduce


def test_every_length(reduce, dtype, variant):
    rng = np.random.default_rng(0)
    for length in LENGTHS:
        values = rng.standard_normal(length).astype(dtype)
        total, largest, smallest = reduce(values)
        assert abs(total - math.fsum(values)) <= length * 2.0**-52
        assert (largest, smallest) == (values.max(), values.min())


def test_sums_accumulate_in_float64(reduce, dtype, variant):
    for spacing in (1, 2, 4, 8, 16, 32):
        values = np.zeros(3 * spacing)
        values[::spacing] = 1e8, 1, -1e8
        assert reduce(values)[0] == 1


def test_no_values(reduce, dtype, variant):
    assert reduce([]).tolist() == [0, -np.inf, np.inf]


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf, 9.0])
def test_one_value_counts_wherever_it_is(reduce, dtype, variant, special):
    for length in (1, 3, 8, 17, 67, 150):
        for position in range(length):
            values = np.ones(length)
            values[position] = special
            assert np.array_equal(reduce(values), [values.sum(), values.max(), values.min()], equal_nan=True)


def test_opposite_infinities_are_not_taken_for_nan(reduce, dtype, variant):
    assert reduce([np.inf, -np.inf] * 40)[1:].tolist() == [np.inf, -np.inf]
    huge = float(np.finfo(dtype).max)
    assert reduce([huge, -huge] * 40)[1:].tolist() == [huge, -huge]


def test_negative_zero_is_less_than_zero(reduce, dtype, variant):
    for length in (2, 9, 70):
        for position in range(length):
            for usual in (0.0, -0.0):
                values = np.full(length, usual)
                assert np.signbit(reduce(values)[1:]).tolist() == [np.signbit(usual)] * 2
                values[position] = -usual
                assert np.signbit(reduce(values)[1:]).tolist() == [False, True]


def test_instruction_sets_agree_to_the_bit(reduce, dtype, variant, runtime):
    rng = np.random.default_rng(1)
    samples = [rng.standard_normal(length) * 10.0 ** rng.integers(-20, 20, length) for length in LENGTHS]
    found = [reduce(values).tolist() for values in samples]
    runtime.use_variant(runtime.variants()[-1])
    assert found == [reduce(values).tolist() for values in samples]
