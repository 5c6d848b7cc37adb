"""The rules that spell ATen's elementwise, moving, indexing and reducing ops as variables.

A rule takes a `Call`, then the op's arguments in the order of its schema, with defaults filled in. Its results are
cast to the dtypes that PyTorch gave them. An op with no rule goes through its decomposition, which may use `prims`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import symgraph
import symgraph.tensor as T
from symgraph import Variable
from symgraph.gradient import grad_scale
from symgraph.torch.tensors import UnknownOp, computed_in, larger

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}  # by "add", "max.dim" or "prims.sum"; the name with an overload is tried first
WHOLE = slice(None)
# Until 2.14, a tie in `clamp`, `fmax` or `fmin` gave all the gradient to the first argument.
_HAS_EVEN_TIES = torch.__version__ >= "2.14"


@dataclass
class Call:
    """What a rule may ask about one call. A length is an int, or a variable if it varies."""

    shape: list[Any]  # of the first result
    dtype: str  # of the first result
    differentiable: bool  # whether symgraph will differentiate it, so that ties need PyTorch's gradients
    common: Callable[[], str]  # the dtype to which PyTorch promotes the first two arguments
    lengths: dict[Variable, list[Any]]  # of each argument
    raises: bool = False  # whether a factorisation that fails is an error, and not NaN
    costly: Variable | None = None  # set by a rule: what a backward pass would rather keep than compute again

    def number(self, x: Any) -> Variable:
        """A tensor or a number in the dtype that the op computes in."""
        return cast(x, computed_in(self.dtype))


def rule(names: str) -> Callable[[Rule], Rule]:
    def add(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return add


def cast(x: Any, dtype: str) -> Variable:
    if not isinstance(x, Variable):
        return T.constant(float(x) if "float" in dtype else x, dtype=dtype)
    return x if x.dtype == dtype else T.cast(x, dtype)


def reshape(x: Variable, shape: Sequence[Any]) -> Variable:
    with symgraph.assuming(symgraph.Assume.VALID):
        return T.reshape(x, shape)


def along(x: Variable, dim: int, index: Any) -> Variable:
    return x[(WHOLE,) * (dim % x.ndim) + (index,)]


def ranked(x: Variable) -> Variable:
    """PyTorch lets a scalar have an axis 0."""
    return x if x.ndim else x[None]


def axes(x: Variable, dims: Any) -> list[int]:
    """No axes at all means every axis."""
    dims = [dims] if isinstance(dims, int) else dims
    return [dim % x.ndim for dim in dims] if dims and x.ndim else list(range(x.ndim))


def flat_at_zero(c: Call, root: Variable) -> Variable:
    """PyTorch gives a norm a gradient of 0 at 0."""
    return T.switch(T.eq(root, 0), c.number(0), root) if c.differentiable else root


# Elementwise


def _elementwise(names: str, function: Rule) -> None:
    rule(names)(lambda c, *operands: function(*map(c.number, operands)))


def _comparison(name: str, function: Rule) -> None:
    def compare(c: Call, x: Any, y: Any) -> Variable:
        return function(*(cast(cast(operand, c.common()), computed_in(c.common())) for operand in (x, y)))

    rule(name)(compare)


for _name in """abs neg sqrt reciprocal exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh erf erfc
        erfinv digamma floor ceil trunc hypot logaddexp bitwise_and bitwise_or bitwise_xor bitwise_not i0 fmod
        asin acos atan atan2 asinh acosh atanh remainder floor_divide
        logical_and logical_or logical_xor logical_not""".split():
    _elementwise(_name, getattr(T, _name))
for _name in "erfcx i0e i1 i1e".split():
    _elementwise(f"special_{_name}", getattr(T, _name))
for _name in "lt le gt ge eq".split():
    _comparison(_name, getattr(T, _name))
_comparison("ne", T.neq)
_elementwise("lgamma", T.gammaln)
_elementwise("sigmoid", T.nnet.sigmoid)
_elementwise("rsqrt", lambda x: T.inv(T.sqrt(x)))
_elementwise("mul prims.mul", lambda x, y: x & y if x.dtype == "bool" else x * y)
_elementwise("sign sgn", lambda x: x if x.dtype == "bool" else T.switch(T.isnan(x), cast(0, x.dtype), T.sgn(x)))
_elementwise("relu", lambda x: T.maximum(cast(0, x.dtype), x))  # the tie at 0 passes no gradient, as in PyTorch
rule("isnan")(lambda c, x: T.isnan(x))
rule("isinf")(lambda c, x: T.isinf(x))
rule("round.default prims.round")(lambda c, x: T.round(c.number(x)))
rule("polygamma")(lambda c, n, x: (T.psi, T.tri_gamma)[n](c.number(x)) if n < 2 else T.polygamma(n, c.number(x)))
rule("where.self prims.where")(lambda c, test, x, y: T.switch(test, cast(x, c.dtype), cast(y, c.dtype)))
rule("masked_fill")(lambda c, x, mask, value: T.switch(mask, cast(value, c.dtype), x))


def scaled(c: Call, x: Any, factor: Any) -> Variable:
    return c.number(x) if not isinstance(factor, Variable) and factor == 1 else c.number(factor) * c.number(x)


@rule("add")
def _add(c: Call, x: Any, y: Any, alpha: Any = 1) -> Variable:
    return (T.or_ if c.dtype == "bool" else T.add)(c.number(x), scaled(c, y, alpha))


rule("sub")(lambda c, x, y, alpha=1: c.number(x) - scaled(c, y, alpha))
rule("rsub")(lambda c, x, y, alpha=1: c.number(y) - scaled(c, x, alpha))


@rule("div prims.div")
def _div(c: Call, x: Any, y: Any, rounding: str | None = None) -> Variable:
    x, y = c.number(x), c.number(y)
    if rounding == "floor":
        return x // y
    if "float" not in c.dtype:
        return x // y + cast(T.neq(x % y, 0) & ((x < 0) ^ (y < 0)), c.dtype)
    return T.trunc(x / y) if rounding else x / y


@rule("pow")
def _pow(c: Call, x: Any, y: Any) -> Variable:
    if not isinstance(y, Variable) and y in (1, 2, 0.5):
        return c.number(x) if y == 1 else (T.sqr if y == 2 else T.sqrt)(c.number(x))
    if "float" not in c.dtype and isinstance(y, Variable):
        raise UnknownOp("integer powers that may be negative")
    return c.number(x) ** c.number(y)


def _extreme(function: Rule) -> Rule:
    def choose(c: Call, x: Any, y: Any) -> Variable:
        x, y = c.number(x), c.number(y)
        return T.switch(T.eq(x, y), x / 2 + y / 2, function(x, y)) if c.differentiable else function(x, y)

    return choose


rule("maximum")(_extreme(T.maximum))
rule("minimum")(_extreme(T.minimum))


def _ignoring_nan(function: Rule) -> Rule:
    def choose(c: Call, x: Any, y: Any) -> Variable:
        x, y = c.number(x), c.number(y)
        chosen = _extreme(function)(c, x, y) if _HAS_EVEN_TIES else function(x, y)
        return T.switch(T.isnan(y), x, T.switch(T.isnan(x), y, chosen)) if "float" in c.dtype else chosen

    return choose


rule("fmax")(_ignoring_nan(T.maximum))
rule("fmin")(_ignoring_nan(T.minimum))


@rule("clamp")
def _clamp(c: Call, x: Variable, low: Any, high: Any) -> Variable:
    """A tie with a number passes no gradient, and one with a tensor shares it, unless the two bounds are equal."""
    plain = even = c.number(x)
    for function, bound in ((T.maximum, low), (T.minimum, high)):
        if bound is not None:
            plain = function(plain, c.number(bound))
            even = _extreme(function)(c, even, bound) if bound in c.lengths else function(c.number(bound), even)
    if not (_HAS_EVEN_TIES and c.differentiable):
        return plain
    return T.switch(T.eq(low, high), plain, even) if low in c.lengths and high in c.lengths else even


rule("hardtanh")(lambda c, x, low, high: T.minimum(c.number(high), T.maximum(c.number(low), c.number(x))))


@rule("softplus")
def _softplus(c: Call, x: Variable, beta: Any, threshold: Any) -> Variable:
    inner = scaled(c, x, beta)
    smooth = T.nnet.softplus(inner) if beta == 1 else T.nnet.softplus(inner) / c.number(beta)
    # Beyond the default threshold the two sides are equal in float32, and the plain form is the one that rules know.
    return smooth if threshold >= 20 and c.dtype != "float64" else T.switch(inner > threshold, c.number(x), smooth)


rule("log_sigmoid_forward")(lambda c, x: (-T.nnet.softplus(-c.number(x)), T.exp(-abs(c.number(x)))))


# Creating and moving

rule("alias detach clone lift_fresh _to_copy")(lambda c, x, *_: x)
rule("zeros zeros_like new_zeros zero empty empty_like new_empty")(lambda c, *_: T.alloc(cast(0, c.dtype), *c.shape))
rule("ones ones_like new_ones")(lambda c, *_: T.alloc(cast(1, c.dtype), *c.shape))
rule("full full_like fill copy")(lambda c, _, value, *rest: T.alloc(cast(value, c.dtype), *c.shape))
rule("new_full")(lambda c, x, size, value, *_: T.alloc(cast(value, c.dtype), *c.shape))
rule("scalar_tensor")(lambda c, value, *_: cast(value, c.dtype))
rule("arange.default")(lambda c, *_: T.arange(c.shape[0], dtype="int64"))
rule("arange.start")(lambda c, start, *_: _steps(c, start, 1))
rule("arange.start_step")(lambda c, start, end, step, *_: _steps(c, start, step))


def _steps(c: Call, start: Any, step: Any) -> Variable:
    wide = "float64" if "float" in c.dtype else "int64"
    return cast(start, wide) + cast(step, wide) * T.arange(c.shape[0], dtype="int64")


@rule("view.default _unsafe_view squeeze unsqueeze")
def _view(c: Call, x: Variable, *_: Any) -> Variable:
    """Where only axes of length 1 come and go, the other axes keep their identity, which the rewrites rely on."""
    old = [axis for axis in range(x.ndim) if not x.broadcastable[axis]]
    if [c.lengths[x][axis] for axis in old] != [length for length in c.shape if length != 1]:
        return reshape(x, c.shape)
    return x.dimshuffle(["x" if length == 1 else old.pop(0) for length in c.shape])


@rule("expand")
def _expand(c: Call, x: Variable, *_: Any) -> Variable:
    return x if c.lengths.get(x) == c.shape else T.alloc(x, *c.shape)


@rule("prims.broadcast_in_dim")
def _broadcast_in_dim(c: Call, x: Variable, shape: Any, kept: list[int]) -> Variable:
    spread = x.dimshuffle([kept.index(axis) if axis in kept else "x" for axis in range(len(shape))])
    return spread if spread.broadcastable == tuple(length == 1 for length in c.shape) else T.alloc(spread, *c.shape)


rule("permute")(lambda c, x, order: x.dimshuffle(list(order)))
rule("transpose")(lambda c, x, first, second: T.swapaxes(ranked(x), first, second))
rule("t")(lambda c, x: x.T)
rule("flip")(lambda c, x, dims: T.flip(ranked(x), dims) if dims else x)
rule("select")(lambda c, x, dim, index: along(x, dim, index))
rule("diagonal")(lambda c, x, offset, first, second: T.diagonal(x, offset, first, second))
rule("tril")(lambda c, x, k: T.tril(x, k))
rule("triu")(lambda c, x, k: T.triu(x, k))
rule("repeat")(lambda c, x, counts: T.tile(x, counts))
rule("select_scatter")(lambda c, x, y, dim, index: T.set_subtensor(along(x, dim, index), cast(y, c.dtype)))


def _span(start: Any, end: Any, step: Any) -> slice:
    is_open = isinstance(end, int) and end >= 2**62
    return slice(None if start == 0 else start, None if is_open else end, None if step == 1 else step)


@rule("slice")
def _slice(c: Call, x: Variable, dim: int, *span: Any) -> Variable:
    return x if c.lengths[x] == c.shape else along(x, dim, _span(*span))


rule("slice_scatter")(lambda c, x, y, dim, *span: T.set_subtensor(along(x, dim, _span(*span)), cast(y, c.dtype)))


@rule("split_with_sizes")
def _split(c: Call, x: Variable, sizes: list[Any], dim: int) -> list[Variable]:
    return [along(x, dim, slice(sum(sizes[:k]), sum(sizes[: k + 1]))) for k in range(len(sizes))]


@rule("cat")
def _cat(c: Call, parts: list[Variable], dim: int) -> Variable:
    # An empty vector may be joined to a tensor of any rank.
    parts = [cast(part, c.dtype) for part in parts if c.lengths[part] != [0]]
    return T.concatenate(parts, dim) if parts else T.zeros(c.shape, c.dtype)


@rule("unfold")
def _unfold(c: Call, x: Variable, dim: int, size: Any, step: Any) -> Variable:
    if not x.ndim:
        return T.alloc(x, size)
    cells = T.arange(c.shape[dim % x.ndim], dtype="int64")[:, None] * step + T.arange(size, dtype="int64")
    return T.moveaxis(along(x, dim, cells), dim % x.ndim + 1, -1)


def padded(x: Variable, lengths: Sequence[Any], margins: Sequence[tuple[Any, Any]], value: Any) -> Variable:
    """`x`, which has these lengths, with a margin before and after each of its last axes."""
    if all(margin == 0 for pair in margins for margin in pair):
        return x
    axes = list(zip(lengths, [(0, 0)] * (x.ndim - len(margins)) + list(margins), strict=True))
    frame = T.alloc(cast(value, x.dtype), *(length + sum(pair) for length, pair in axes))
    return T.set_subtensor(
        frame[tuple(WHOLE if pair == (0, 0) else slice(pair[0], pair[0] + n) for n, pair in axes)], x
    )


@rule("constant_pad_nd")
def _pad(c: Call, x: Variable, pads: list[Any], value: Any) -> Variable:
    pairs = list(zip(pads[::2], pads[1::2], strict=True))[::-1]
    widths = [tuple(larger(n, 0) for n in pair) for pair in pairs]
    result = padded(x, c.lengths[x], widths, value)  # type: ignore[arg-type]
    for axis, (pair, added) in enumerate(zip(pairs, widths, strict=True), x.ndim - len(pairs)):
        if pair != added:  # a negative margin crops
            result = along(result, axis, slice(added[0] - pair[0], added[0] - pair[0] + c.shape[axis]))
    return result


# Indexing


def _from_start(index: Variable) -> Variable:
    """Most of PyTorch's ops refuse a negative index. This puts it out of range, where it would count from the end."""
    return T.switch(index < 0, np.iinfo("int64").min, cast(index, "int64"))


def _key(indices: Sequence[Variable | None]) -> tuple[Any, ...]:
    return tuple(WHOLE if i is None else cast(i, "bool") if i.dtype == "uint8" else i for i in indices)


def _lanes(c: Call, x: Variable, dim: int, index: Variable) -> Variable:
    """The elements that `gather` reads and `scatter` writes."""
    lengths, x = c.lengths[index] or [1], ranked(x)
    lines = [T.shape_padright(T.arange(n, dtype="int64"), x.ndim - 1 - axis) for axis, n in enumerate(lengths)]
    lines = [T.addbroadcast(line, 0) if n == 1 else line for line, n in zip(lines, lengths, strict=True)]
    if len(lines) != x.ndim:
        raise UnknownOp("an empty index of another rank")
    lines[dim] = _from_start(ranked(index))
    return x[tuple(lines)]


def _source(c: Call, source: Any, index: Variable) -> Variable:
    if isinstance(source, Variable) and c.lengths.get(source) != c.lengths[index] and source.ndim:
        return source[tuple(slice(n) for n in c.lengths[index] or [1])]
    return cast(source, c.dtype)


rule("index.Tensor _unsafe_index")(lambda c, x, indices: x[_key(indices)])
rule("index_select")(lambda c, x, dim, index: along(ranked(x), dim, _from_start(ranked(index))))
rule("gather")(lambda c, x, dim, index, _: _lanes(c, x, dim, index))
rule("scatter.src scatter.value")(lambda c, x, dim, i, y: T.set_subtensor(_lanes(c, x, dim, i), _source(c, y, i)))
rule("scatter_add")(lambda c, x, dim, i, y: T.inc_subtensor(_lanes(c, c.number(x), dim, i), c.number(_source(c, y, i))))


@rule("index_put _unsafe_index_put")
def _index_put(c: Call, x: Variable, indices: Any, values: Variable, accumulate: bool, *_: Any) -> Variable:
    if len(indices) == 1 and indices[0].dtype == "bool" and all(values.broadcastable) and not accumulate:
        mask = T.shape_padright(indices[0], x.ndim - indices[0].ndim)
        return T.switch(mask, cast(values.dimshuffle([]), c.dtype), x)
    place = (c.number(x) if accumulate else x)[_key(indices)]
    values = cast(values, place.dtype).dimshuffle(list(range(max(values.ndim - place.ndim, 0), values.ndim)))
    return (T.inc_subtensor if accumulate else T.set_subtensor)(place, values)


@rule("embedding")
def _embedding(c: Call, table: Variable, index: Variable, padding: int, by_frequency: bool, sparse: bool) -> Variable:
    if c.differentiable and (by_frequency or sparse):
        raise UnknownOp("an embedding with a sparse or rescaled gradient")
    rows = table[_from_start(index)]
    if padding < 0 or not c.differentiable:
        return rows
    return T.switch(T.shape_padright(T.eq(index, padding)), symgraph.gradient.disconnected_grad(rows), rows)


# Reducing


def _reduction(names: str, function: Rule) -> None:
    def reduce(c: Call, x: Variable, dims: Any = None, keep: Any = False, *_: Any) -> Variable:
        dims = dims if isinstance(dims, int | list | tuple) else None  # some overloads have a dtype in this place
        return function(c, x, axes(x, dims), keep is True)

    rule(names)(reduce)


def _shared_by_ties(function: Rule) -> Rule:
    def reduce(c: Call, x: Variable, dims: list[int], keep: bool) -> Variable:
        x = c.number(x)
        if c.differentiable:
            x = grad_scale(x, 1 / T.sum(T.eq(x, function(x, dims, True)), dims, x.dtype, keepdims=True))
        return function(x, dims, keep)

    return reduce


_reduction("sum prims.sum", lambda c, x, dims, keep: T.sum(c.number(x), dims, keepdims=keep))
_reduction("prod", lambda c, x, dims, keep: T.prod(c.number(x), dims, keepdims=keep))
_reduction("mean", lambda c, x, dims, keep: T.mean(c.number(x), dims, keepdims=keep))
_reduction("logsumexp", lambda c, x, dims, keep: T.logsumexp(c.number(x), dims, keep))
_reduction("amax max.default", _shared_by_ties(T.max))
_reduction("amin min.default", _shared_by_ties(T.min))
_reduction("argmax", lambda c, x, dims, keep: T.argmax(x, dims, keep))
_reduction("argmin", lambda c, x, dims, keep: T.argmin(x, dims, keep))
rule("any")(lambda c, x, dims=None, keep=False: T.any(x, [] if dims == [] else axes(x, dims), keep))
rule("all")(lambda c, x, dims=None, keep=False: T.all(x, [] if dims == [] else axes(x, dims), keep))
rule("cumsum")(lambda c, x, dim, _: T.cumsum(ranked(c.number(x)), dim))
rule("cumprod")(lambda c, x, dim, _: T.cumprod(ranked(c.number(x)), dim))


@rule("var.correction prims.var")
def _var(c: Call, x: Variable, dims: Any, correction: Any, keep: bool = False) -> Variable:
    dims, correction = axes(x, dims), 1 if correction is None else correction
    count = larger(math.prod(c.lengths[x][axis] for axis in dims) - correction, 0)
    x = c.number(x)
    return T.sum(T.sqr(x - T.mean(x, dims, keepdims=True)), dims, keepdims=keep) / c.number(count)


rule("std.correction")(lambda c, *arguments: flat_at_zero(c, T.sqrt(_var(c, *arguments))))
rule("var_mean.correction")(
    lambda c, x, dims, correction, keep: (
        _var(c, x, dims, correction, keep),
        T.mean(c.number(x), axes(x, dims), keepdims=keep),
    )
)


@rule("linalg_vector_norm")
def _norm(c: Call, x: Variable, order: float, dims: Any, keep: bool, _: Any) -> Variable:
    if math.isinf(order):
        return _shared_by_ties(T.max if order > 0 else T.min)(c, abs(c.number(x)), axes(x, dims), keep)
    x = c.number(x) if order >= 1 else flat_at_zero(c, c.number(x))
    return flat_at_zero(c, T.norm(x, order, axes(x, dims), keep))


def _picked(x: Variable, positions: Variable, dim: int) -> tuple[Variable, Variable]:
    return T.take_along_axis(ranked(x), positions, dim), positions


def _order(x: Variable, dim: int, descending: bool) -> Variable:
    """Stable both ways, with NaN as the largest value."""
    x = ranked(x)
    return x.shape[dim] - 1 - T.flip(T.argsort(T.flip(x, dim), dim), dim) if descending else T.argsort(x, dim)


rule("max.dim")(lambda c, x, dim, keep: _picked(x, T.argmax(ranked(x), dim, True), dim))
rule("min.dim")(lambda c, x, dim, keep: _picked(x, T.argmin(ranked(x), dim, True), dim))
rule("sort.default")(lambda c, x, dim, descending: _picked(x, _order(x, dim, descending), dim))
rule("sort.stable")(lambda c, x, _, dim, descending: _picked(x, _order(x, dim, descending), dim))
rule("topk")(lambda c, x, k, dim, largest, _: _picked(x, along(_order(x, dim, largest), dim, slice(k)), dim))
