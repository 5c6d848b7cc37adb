"""What the tensor tests share: values against NumPy, and gradients against finite differences."""

import numpy as np

import symgraph
import symgraph.tensor as T


def normal(*shape, seed=0, dtype="float64"):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def inputs_for(*arrays):
    return [T.TensorType(np.asarray(array).dtype, [False] * np.ndim(array))() for array in arrays]


def run(build, *arrays, mode="fast_compile"):
    """`build` applied to variables, evaluated at `arrays`."""
    inputs = inputs_for(*arrays)
    outputs = build(*inputs)
    results = symgraph.function(inputs, outputs, mode=mode, on_unused_input="ignore")(*arrays)
    pairs = zip(outputs, results, strict=True) if isinstance(outputs, list | tuple) else [(outputs, results)]
    for variable, result in pairs:
        assert (result.dtype, result.ndim) == (variable.dtype, variable.ndim)
        assert all(length == 1 for length, unit in zip(result.shape, variable.broadcastable, strict=True) if unit)
    return results


def assert_same(result, expected, rtol=1e-10, atol=1e-12, name=""):
    if isinstance(result, list):
        assert len(result) == len(expected)
        for position, pair in enumerate(zip(result, expected, strict=True)):
            assert_same(*pair, rtol, atol, f"output {position}")
        return
    assert result.shape == np.shape(expected), name
    np.testing.assert_allclose(result, expected, rtol=rtol, atol=atol, err_msg=name)


def check_gradient(build, *arrays, tolerance=1e-6):
    """Compares the gradient of a random weighting of the outputs with central differences in random directions."""
    inputs = inputs_for(*arrays)
    outputs = build(*inputs)
    outputs = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
    forward = symgraph.function(inputs, outputs, mode="fast_compile", on_unused_input="ignore")
    weights = [normal(*value.shape, seed=position + 50) for position, value in enumerate(forward(*arrays))]
    cost = sum((output * T.unbroadcast(w, *range(w.ndim))).sum() for output, w in zip(outputs, weights, strict=True))
    gradients = symgraph.function(inputs, T.grad(cost, inputs), mode="fast_compile", on_unused_input="ignore")(*arrays)

    def cost_at(position, step):
        moved = [array + step if i == position else array for i, array in enumerate(arrays)]
        return sum((value * w).sum() for value, w in zip(forward(*moved), weights, strict=True))

    for position, gradient in enumerate(gradients):
        assert gradient.shape == np.shape(arrays[position])
        for seed in (1, 2):
            direction = normal(*gradient.shape, seed=seed + 90)
            slope = (cost_at(position, 1e-6 * direction) - cost_at(position, -1e-6 * direction)) / 2e-6
            np.testing.assert_allclose((gradient * direction).sum(), slope, rtol=tolerance, atol=tolerance)
