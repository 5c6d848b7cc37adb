"""Convolution in generated C reads the image where it lies. Small integers make the comparisons with NumPy exact."""

import numpy as np
import pytest

import symgraph
import symgraph.tensor as T
from symgraph.backends.c.runtime import load_runtime
from symgraph.backends.loops.ir import Product
from symgraph.tensor.signal.pool import pool_2d

pytestmark = pytest.mark.usefixtures("verified")

ON_NUMPY = symgraph.Mode(linker="py")

# The shapes of the images and the filters, and the options.
CASES = {
    "padded": ((9, 8, 7, 6), (19, 8, 3, 3), dict(border_mode=1, filter_flip=False)),
    "strided and dilated": ((2, 9, 12, 11), (8, 9, 3, 2), dict(subsample=(2, 3), filter_dilation=(2, 1))),
    "deep and wide": ((8, 70, 5, 5), (130, 70, 3, 3), dict(border_mode="full")),
    "one cell": ((1, 16, 20, 21), (40, 16, 1, 1), dict(subsample=(2, 2))),
    "one position": ((10, 8, 3, 3), (8, 8, 3, 3), {}),
    "grouped": ((8, 24, 6, 6), (27, 8, 3, 3), dict(num_groups=3, border_mode="half")),
    "depthwise": ((8, 83, 9, 8), (83, 1, 5, 3), dict(num_groups=83, border_mode=(2, 1), subsample=(1, 2))),
    "volumes": ((2, 8, 5, 6, 7), (9, 8, 2, 3, 2), dict(border_mode="half")),
}


def integers(shape, dtype="float32"):
    return np.random.default_rng(len(shape) + sum(shape)).integers(-3, 4, shape).astype(dtype)


def products(compiled):
    return [member for kernel in compiled.kernels for member in kernel.members if isinstance(member, Product)]


def assert_equal(functions, *values):
    for found, expected in zip(*(function(*values) for function in functions), strict=True):
        np.testing.assert_array_equal(found, expected)


def both(inputs, outputs):
    return [symgraph.function(inputs, outputs, mode=mode) for mode in (None, ON_NUMPY)]


def with_gradients(rank, dtype, options):
    images, filters = (T.TensorType(dtype, [False] * rank)(name) for name in ("images", "filters"))
    outputs = (T.nnet.conv2d if rank == 4 else T.nnet.conv3d)(images, filters, **options)
    gradients = symgraph.grad(None, [images, filters], known_grads={outputs: T.clip(outputs, -2, 2)})
    return both([images, filters], [outputs, *gradients])


@pytest.mark.parametrize("name", CASES)
def test_a_convolution_and_both_gradients_need_no_copy_of_the_windows(name, modules):
    image_shape, filter_shape, options = CASES[name]
    dtype = "float64" if list(CASES).index(name) % 3 == 1 else "float32"
    functions, runtime = with_gradients(len(image_shape), dtype, options), load_runtime()
    try:
        for variant in runtime.variants():
            runtime.use_variant(variant)
            assert_equal(functions, integers(image_shape, dtype), integers(filter_shape, dtype))
    finally:
        runtime.use_variant(runtime.variants()[0])
    assert sum(product.is_folded or product.adds for product in products(modules[0])) >= 2
    assert all(not product.batch or product.adds or "group" in name for product in products(modules[0]))


def test_batches_and_images_of_any_size(modules):
    functions = with_gradients(4, "float32", dict(border_mode=1, subsample=(2, 1)))
    for shape in [(9, 8, 6, 6), (20, 8, 6, 6), (3, 8, 7, 9), (1, 8, 1, 1), (0, 8, 4, 4), (12, 8, 2, 0), (33, 8, 15, 2)]:
        assert_equal(functions, integers(shape), integers((10, 8, 3, 3)))
    assert all(product.is_folded for product in products(modules[1]))


def test_what_lies_between_convolutions_keeps_their_layout(modules):
    images, first, second = (T.ftensor4(name) for name in ("images", "first", "second"))
    hidden = T.maximum(T.nnet.conv2d(images, first, border_mode=1), 0)
    pooled = [pool_2d(hidden, (2, 2), ignore_border=True), pool_2d(hidden, (4, 4), True, (2, 2), (1, 1), mode="sum")]
    joined = T.concatenate(pooled, axis=1)
    result = T.nnet.conv2d(T.cumsum(T.clip(joined - joined.max((0, 2, 3), keepdims=True) // 2, -2, 2), 2), second)
    cost = (result.flatten(2) * T.arange(result[0].size).astype("float32") % 3).sum()
    outputs = [result, joined[:, ::2].argmax(1), *symgraph.grad(cost, [first, second])]
    values = integers((8, 3, 8, 10)), integers((16, 3, 3, 3)), integers((8, 32, 2, 2))
    assert_equal(both([images, first, second], outputs), *values)
    assert sum(product.is_folded for product in products(modules[0])) == 5


def test_the_guard_names_the_element_of_the_output():
    images, filters = T.ftensor4("images"), T.ftensor4("filters")
    f = symgraph.function([images, filters], T.nnet.conv2d(images, filters, filter_flip=False), mode="nanguard")
    values = np.ones((8, 8, 6, 6), "float32"), np.ones((16, 8, 3, 3), "float32")
    values[0][5, 2, 0, 0] = values[1][11, 2, 0, 0] = 1e30
    with pytest.raises(symgraph.NanGuardError, match=r"T.nnet.conv2d\(images, filters") as caught:
        f(*values)
    assert "[5, 11, 0" in str(caught.value)
