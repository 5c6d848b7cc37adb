"""Expressions that between them hold every op, each with its value from NumPy."""

import numpy as np
import scipy.linalg
import scipy.signal
import scipy.special
from stored import user_ops

import symgraph
import symgraph.tensor as T
from symgraph import gradient
from symgraph.tensor import nlinalg, slinalg

A = np.array([[4.0, 1, 0.5], [1, 3, -1], [0.5, -1, 2]])
V = np.array([0.5, -2, 1.5])
ONES = np.ones(3)


def slope(expression, x):
    return T.grad(expression.sum(), x)


def convolved(a):
    return T.nnet.conv2d(a[None, None], np.ones((1, 1, 2, 2)))[0, 0]


def recurrence(v, fn=lambda item, state: state * 0.5 + item):
    return symgraph.scan(fn, v, np.float64(0))[0]


def composite(v, **options):
    inner = T.dvector()
    return symgraph.OpFromGraph([inner], [inner**2], **options)(v)


def nested_loops(a):
    return symgraph.map(lambda row: recurrence(row)[-1], a)[0]


def product_of(factors):
    return factors[0].dot(factors[1])


def own(a, v):
    """Name: (expression, value)."""
    return {
        "arange": (T.arange(v.shape[0]), [0, 1, 2]),
        "shape": (a.shape, [3, 3]),
        "half": (v.astype("float16"), V),
        "reduce": (a.sum(0) + a.max(1) + a.argmin(0), A.sum(0) + A.max(1) + A.argmin(0)),
        "cumulative": (v.cumsum(), V.cumsum()),
        "cumprod slope": (slope(v.cumprod(), v), [-4, 1.25, -1]),
        "join": (T.concatenate([v, T.ones_like(v)]).reshape((2, 3)).T, np.stack([V, ONES], 1)),
        "rebroadcast": (T.addbroadcast(a[:1], 0) + a, A[:1] + A),
        "slices": (T.inc_subtensor(a[::2, 1:][0], 1), A[::2, 1:] + [[1], [0]]),
        "take": (a[[2, 0], [1, 1]], [-1, 1]),
        "put": (T.inc_subtensor(v[[0, 0, 2]], 1), V + [2, 0, 1]),
        "product": (a.dot(v), A @ V),
        "softmax": (T.nnet.softmax(a), scipy.special.softmax(A, 1)),
        "log softmax": (T.nnet.logsoftmax(a), scipy.special.log_softmax(A, 1)),
        "logsumexp": (T.logsumexp(a, 1), scipy.special.logsumexp(A, 1)),
        "unstable": (T.log(T.exp(1000 * v).sum()), 1500),
        "weighted": (T.log((ONES[:, None] * 2 * T.exp(1000 * a)).sum(0)), 1000 * A.max(0) + np.log(2)),
        "windows": (convolved(a), scipy.signal.convolve2d(A, np.ones((2, 2)), "valid")),
        "windows slope": (slope(convolved(a), a), np.outer([1, 2, 1], [1, 2, 1])),
        "print": (symgraph.printing.Print("v")(v), V),
        "assert": (T.opt.Assert("too long")(v, v.shape[0] < 4), V),
        "nonzero": ((v > 0).nonzero()[0], [0, 2]),
        "sort": (v.sort().searchsorted(v), [1, 0, 2]),
        "unique": (T.unique(a.flatten()), np.unique(A)),
        "repeat": (v.repeat([1, 0, 2]), V.repeat([1, 0, 2])),
        "fourier": (T.fft.rfft(a)[..., 0], np.fft.rfft(A).real),
        "ifelse": (symgraph.ifelse(v[0] > 0, v * 2, T.log(v)), 2 * V),
        "scan": (recurrence(v), [0.5, -1.75, 0.625]),
        "scan slope": (slope(recurrence(v)[-1], v), [0.25, 0.5, 1]),
        "until": (recurrence(v, lambda item, state: (state + item, symgraph.until(item < 0))), [0.5, -1.5]),
        "nested loops": (nested_loops(a), A @ [0.25, 0.5, 1]),
        "slope in a loop": (symgraph.map(lambda i: T.grad((v**2)[i], v)[i], T.arange(3))[0], 2 * V),
        "composite": (composite(v), V**2),
        "overridden": (composite(v, grad_overrides=lambda inputs, grads: [7 * grads[0]]), V**2),
        "overridden slope": (slope(composite(v, grad_overrides=lambda inputs, grads: [7 * grads[0]]), v), 7 * ONES),
        "zero_grad": (slope(gradient.zero_grad(v) * v, v), V),
        "disconnected_grad": (slope(gradient.disconnected_grad(v) * v, v), V),
        "undefined_grad": (gradient.undefined_grad(v), V),
        "grad_clip": (slope(gradient.grad_clip(v, -1, 1) * V, v), V.clip(-1, 1)),
        "grad_scale": (slope(gradient.grad_scale(v, 3), v), 3 * ONES),
        "known_grads": (T.grad(None, v, known_grads={v * 2: T.ones_like(v)}), 2 * ONES),
        "Rop": (T.Rop(v**2, v, T.ones_like(v)), 2 * V),
        "inverse": (nlinalg.matrix_inverse(a) + nlinalg.pinv(a), 2 * np.linalg.inv(A)),
        "det": (nlinalg.det(a) + nlinalg.slogdet(a)[1], np.linalg.det(A) + np.linalg.slogdet(A)[1]),
        "det slope": (slope(nlinalg.det(a), a), np.linalg.det(A) * np.linalg.inv(A)),
        "cholesky": (slinalg.cholesky(a), np.linalg.cholesky(A)),
        "solve": (slinalg.solve(a, v), np.linalg.solve(A, V)),
        "eigh": (nlinalg.eigh(a)[0] + nlinalg.eig(a)[0].sort(), 2 * np.linalg.eigvalsh(A)),
        "svd": (nlinalg.svd(a)[1], np.linalg.svd(A)[1]),
        "qr": (product_of(nlinalg.qr(a)), A),
        "expm": (slinalg.expm(a), scipy.linalg.expm(A)),
    }


def foreign(v):
    """Those that only a pickle can hold."""
    from symgraph.distributed import all_reduce

    return {
        "user's op": (user_ops.Double()(v), 2 * V),
        "as_op": (user_ops.triple(v) + user_ops.flip(v), 3 * V + V[::-1]),
        "all_reduce": (all_reduce(v), V),
    }
