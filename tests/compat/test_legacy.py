"""The parts of Theano that live in the bridge alone."""

import numpy as np
import pytest
from scipy.signal import convolve2d, correlate2d

import symgraph
import symgraph.tensor as T
from symgraph.compat.legacy import dnn, gof, gpu, scalar

pytestmark = pytest.mark.usefixtures("theano")
rng = np.random.default_rng(0)


def test_probes_say_no(theano):
    assert not theano.sandbox.cuda.dnn.dnn_available() and not theano.gpuarray.dnn.dnn_present()
    assert not theano.sandbox.cuda.cuda_enabled and not theano.gpuarray.pygpu_activated
    theano.sandbox.cuda.use("gpu1")
    assert symgraph.config.device == "cuda1"


@pytest.mark.parametrize(("conv_mode", "reference"), [("conv", convolve2d), ("cross", correlate2d)])
def test_dnn_conv(conv_mode, reference):
    image, kernel = rng.normal(size=(6, 7)), rng.normal(size=(3, 3))
    result = dnn.dnn_conv(
        gpu.gpu_contiguous(image[None, None]), kernel[None, None], (1, 1), (2, 2), conv_mode=conv_mode
    )
    np.testing.assert_allclose(result.eval()[0, 0], reference(image, kernel, "same")[::2, ::2])


def test_dnn_pool():
    image = np.arange(9.0).reshape(1, 1, 3, 3)
    assert dnn.dnn_pool(image, (2, 2)).eval().ravel().tolist() == [4, 5, 7, 8]
    assert dnn.dnn_pool(image, (2, 2), (2, 2), "average", (1, 1)).eval().ravel().tolist() == [0, 0.75, 2.25, 6]


def test_transposed_convolution_from_descriptors_is_the_gradient():
    images, kernels = symgraph.shared(rng.normal(size=(2, 3, 8, 8))), symgraph.shared(rng.normal(size=(4, 3, 5, 5)))
    top = T.constant(rng.normal(size=(2, 4, 4, 4)))
    expected = T.grad((dnn.dnn_conv(images, kernels, (2, 2), (2, 2)) * top).sum(), [images, kernels])
    desc = dnn.GpuDnnConvDesc(border_mode=(2, 2), subsample=(2, 2), conv_mode="conv")(images.shape, kernels.shape)
    to_images = dnn.GpuDnnConvGradI()(kernels, top, gpu.gpu_alloc_empty(*images.shape), desc)
    to_kernels = dnn.GpuDnnConvGradW()(images, top, gpu.gpu_alloc_empty(*kernels.shape), desc)
    np.testing.assert_allclose(to_images.eval(), expected[0].eval())
    np.testing.assert_allclose(to_kernels.eval(), expected[1].eval())


def test_walking_a_graph():
    x, y = T.vectors("x", "y")
    inner = T.exp(x)
    out = inner * y + x
    assert gof.inputs([out]) == [x, y] and gof.inputs([out], blockers=[inner]) == [y, x]
    assert [node.op for node in gof.io_toposort([inner, x, y], [out])] == [T.mul, T.add]
    assert inner.get_parents()[0].get_parents() == [x] and x.get_parents() == []
    assert gof.is_same_graph(x + 1, x + 1) and not gof.is_same_graph(x + 1, y + 1)
    assert gof.is_same_graph(x + 1, y + 1, givens={x: y})


def test_a_scalar_op_in_c_with_a_straight_through_gradient():
    class Round(scalar.UnaryScalarOp):
        def c_code(self, node, name, inputs, outputs, sub):
            return f"{outputs[0]} = (npy_{node.outputs[0].type.dtype}) round({inputs[0]});"

        def grad(self, inputs, gradients):
            return gradients

    symgraph.config.cc = "cc"
    x = T.fmatrix("x")
    rounded = scalar.Elemwise(Round(scalar.same_out_nocomplex, name="round3"))(x.T)
    f = symgraph.function([x], [rounded, T.grad((3 * rounded).sum(), x)], mode="fast_compile")
    value, gradient = f([[0.5, 2.5], [-1.5, 0.25]])
    assert value.dtype == "float32" and value.tolist() == [[1, -2], [3, 0]] and (gradient == 3).all()


def test_a_scalar_op_in_python_broadcasts():
    class Product(scalar.BinaryScalarOp):
        def impl(self, a, b):
            return a * b

        def grad(self, inputs, gradients):
            return gradients[0] * inputs[1], gradients[0] * inputs[0]

    x, s = T.vector("x"), T.scalar("s")
    y = scalar.Elemwise(Product(scalar.upgrade_to_float))(x, s)
    value, slope = symgraph.function([x, s], [y, T.grad(y.sum(), s)])([1, 2], 3)
    assert value.tolist() == [3, 6] and slope == 3
    assert isinstance(y.owner.op, scalar.Elemwise) and isinstance((x + x).owner.op, scalar.Elemwise)


def test_param_is_an_input_with_a_default(theano):
    x, y = T.scalars("x", "y")
    assert theano.function([x, theano.Param(y, default=2)], x * y, mode=theano.compile.FAST_COMPILE)(3) == 6


@pytest.mark.parametrize("mode", ["fast_run", "nanguard"])
def test_float16(mode):
    symgraph.config.cc = "cc"
    w = symgraph.shared(np.float16([0.5, 3]))
    outputs = [T.sqr(w).sum(), T.cast(w, "int32"), T.cast(T.constant(0.1), "float16")]
    f = symgraph.function([], outputs, updates={w: w - T.grad(outputs[0], w).astype("float16")}, mode=mode)
    total, whole, tenth = f()
    assert f.target == "c" and total.dtype == "float16"
    assert (total, whole.tolist(), tenth, w.get_value().tolist()) == (9.25, [0, 3], np.float16(0.1), [-0.5, -3])


@pytest.mark.parametrize("mode", ["fast_run", "nanguard"])
def test_a_view_op_with_a_gradient_of_its_own(theano, mode):
    class Reverse(theano.compile.ViewOp):
        def __init__(self, scale):
            self.scale = scale

        def grad(self, inputs, gradients):
            return [-self.scale * gradients[0]]

    twice = Reverse(2)
    theano.tensor.opt.register_canonicalize(theano.gof.OpRemove(twice), name="reverse")
    x = T.vector("x")
    y = twice(x) + Reverse(3)(x)
    f = theano.function([x], [y, T.grad(y.sum(), x)], mode=mode)
    assert np.array(f([1])).tolist() == [[2], [-5]]
    assert not any(isinstance(node.op, Reverse) for node in f.maker.fgraph.toposort())


def test_clone_keeps_tags(theano):
    x = T.vector("x")
    y = x + 1
    y.tag.roles = ["output"]
    twin = theano.clone(y, {x: 2 * x})
    assert twin.tag.roles == ["output"] and twin.tag is not y.tag


def test_older_spellings(theano):
    image = np.arange(16.0).reshape(1, 1, 4, 4)
    pooling = theano.tensor.signal.downsample.DownsampleFactorMax((2, 2), ignore_border=True)
    assert pooling(image).eval().ravel().tolist() == [5, 7, 13, 15]
    correlated = theano.sandbox.cuda.blas.GpuCorrMM(pad=(1, 1))(gpu.GpuFromHost()(image), image[..., :3, :3])
    np.testing.assert_allclose(correlated.eval()[0, 0], correlate2d(image[0, 0], image[0, 0, :3, :3], "same"))
    log_gamma = theano.tensor.Elemwise(theano.scalar.basic_scipy.GammaLn(scalar.upgrade_to_float, name="g"))
    assert log_gamma(3.0).eval() == pytest.approx(np.log(2)) and T.constant(7).__div__(2).eval() == 3
    assert theano.Mode(linker=theano.gof.vm.VM_Linker(allow_gc=False)).linker == "cvm"
    with pytest.raises(NotImplementedError, match="GpuDnnPool needs"):
        theano.sandbox.cuda.dnn.GpuDnnPool()


def test_a_library_can_tell_which_activation_made_a_variable(theano):
    nnet, x = theano.tensor.nnet, T.matrix()
    ops = [activation(x).owner.op for activation in (nnet.softmax, nnet.logsoftmax, nnet.sigmoid, T.tanh)]
    kinds = nnet.Softmax, nnet.LogSoftmax, nnet.sigm.ScalarSigmoid
    assert [[isinstance(op, kind) for op in ops] for kind in kinds] == np.eye(3, 4).tolist()


@pytest.mark.parametrize("pad", [0, [0, 0], (0, 0)])
def test_a_pad_of_zero_leaves_the_border_mode(pad):
    symgraph.config.cc, image = "", np.ones((1, 1, 3, 3))
    assert dnn.GpuCorrMM("full", pad=pad)(image, image).eval().shape == (1, 1, 5, 5)
    with pytest.raises(ValueError, match="both pad"):
        dnn.GpuCorrMM("full", pad=(1, 1))


def test_an_op_that_is_not_removed_warns(theano):
    with pytest.warns(UserWarning, match="does not run OpRemove"):
        theano.gof.OpRemove(T.exp)


@pytest.mark.parametrize("offset", [-1, 0, 2])
def test_alloc_diag_puts_each_row_on_a_diagonal(theano, offset):
    symgraph.config.cc, rows = "", rng.normal(size=(2, 3))
    wanted = np.stack([np.diag(row, offset) for row in rows], -1)
    np.testing.assert_array_equal(theano.tensor.AllocDiag(offset)(rows).eval(), wanted)


def test_a_saved_rstate_repeats_the_variables_that_follow(theano):
    from theano.sandbox.rng_mrg import MRG_RandomStreams

    streams = MRG_RandomStreams(7)
    before, saved, after = streams.uniform((4,)), streams.rstate.copy(), streams.uniform((4,))
    other = MRG_RandomStreams(8)
    streams.rstate = other.rstate = saved
    before, after, again, elsewhere = (
        x.eval().tolist() for x in (before, after, streams.uniform((4,)), other.uniform((4,)))
    )
    assert before != after == again == elsewhere
