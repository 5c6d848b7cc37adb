"""What reports say in PyTorch's words, and the sentences that only PyTorch's own values can supply."""

from __future__ import annotations

import textwrap
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import symgraph
import symgraph.tensor as T
from symgraph.guard import Report, Vocabulary
from symgraph.torch.recording import INF, NAN, Step, Version

VOCABULARY = Vocabulary(
    "PyTorch",
    "torch",
    functions={
        "switch": "torch.where",
        "maximum": "torch.clamp(_0, min=_1)",
        "minimum": "torch.clamp(_0, max=_1)",
        "clip": "torch.clamp",
        "eq": "_0 == _1",
        "neq": "_0 != _1",
        "sqr": "torch.square",
        "inv": "torch.reciprocal",
        "gammaln": "torch.lgamma",
        "psi": "torch.digamma",
        "eye": "torch.eye(_0)",
        "logsumexp": "torch.logsumexp(_0, dim=None)",
        "nlinalg.slogdet": "torch.linalg.slogdet",
        "nlinalg.pinv": "torch.linalg.pinv",
        "inverse": "torch.linalg.inv",
        "cholesky": "torch.linalg.cholesky",
        "solve": "torch.linalg.solve",
        "nnet.softplus": "F.softplus",
        "softplus": "F.softplus",
        **dict.fromkeys(("softmax", "nnet.softmax"), "F.softmax(_0, dim=-1)"),
        **dict.fromkeys(("log_softmax", "nnet.logsoftmax"), "F.log_softmax(_0, dim=-1)"),
        "astype.float32": "_0.float()",
        "astype.float64": "_0.double()",
        "astype.int64": "_0.long()",
    },
    keywords={"axis": "dim", "keepdims": "keepdim"},
    advice={
        "bad state": "If training made {name} bad, the fault is in an earlier run of the step: start again, and run "
        "every step through `symgraph.torch.checked`, with the loss as the step's result. Otherwise check how it is "
        "initialised or loaded.",
        "loop": "Scale down the weights that every step multiplies by, or go back through fewer steps. Clipping the "
        "gradients afterwards comes too late, and a wider dtype would only postpone the overflow.",
        "underflow": "Work with logarithms (F.log_softmax, F.logsigmoid, torch.logsumexp) instead of taking them "
        "last, or add a floor to the value where it is made.",
        "host": "Check the inputs above against what that op accepts, and try it in a wider dtype.",
    },
    stabilize="Compile a function or module that holds this line with `torch.compile(..., backend='symgraph')`, which "
    "applies the stability rules",
    run_in_dtype="Run the model and its inputs in torch.{dtype}, with no autocast",
    keep_product_wide="run it under `torch.autocast(..., enabled=False)` with operands of {dtype}",
)
PINNED = "This hangs on PyTorch's own rounding, so the results of its larger ops were taken as it gave them."
NOT_REPRODUCED = (
    "symgraph's replay of this op is finite, so the op was found from PyTorch's own values. The fault lies in how its "
    "kernel orders or rounds the work."
)
BAD_BATCH = (
    "Both the argument '{argument}' and the parameters hold NaN. If the step has already run on this batch, that is "
    "how they got it."
)
ATTENTION = (
    "The masks leave this query no key, as an all-padding sequence does, or left padding with a causal mask. In "
    "training, `need_weights=False` makes nn.MultiheadAttention give zeros for such rows."
)
# By the op and the kind of bad value: the one way in which it can come from sound inputs.
_HAZARDS = {
    ("ctc_loss", INF): (
        "No alignment exists: that target, with a blank between each two equal labels, is longer than its input.",
        "Leave such examples out, downsample the input less, or pass `zero_infinity=True`.",
    ),
    ("nll_loss", NAN): (
        "The loss is a mean over the targets that count, and none does: all are `ignore_index`, or have a weight of 0.",
        "Skip such batches, or use `reduction='sum'` and divide by a count that is at least 1.",
    ),
}
_FEWEST_STEPS, _LEAST_GROWTH = 8, 1e3


def raised(error: Exception) -> str:
    text = textwrap.shorten(str(error).partition("\n")[0], 150, placeholder=" ...")
    return f"The step raised {type(error).__name__.lstrip('_')}: {text}".rstrip(": ").removesuffix(".") + "."


def _listing(items: Sequence[str], most: int) -> str:
    shown = [*items[:most], f"{len(items) - most} more"] if len(items) > most else list(items)
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def reaches(labels: Sequence[str]) -> str:
    return f"{_listing(labels, 3)}."


def examples(trail: Sequence[Version], batch: int | None, of_parameters: Collection[tuple[int, ...]]) -> list[str]:
    """Which examples are bad, going by the tensors on the bad value's way whose first axis is as long as the batch."""
    rows = [x.bad_rows for x in trail if x.shape[:1] == (batch,) and x.shape not in of_parameters]
    if not rows or not 0 < len(rows[-1]) < (batch or 0):  # nearest to the birth
        return []
    rows = [found for found in rows if len(found) != batch]
    if any(found != rows[0] for found in rows):  # some axis has that length by chance
        return []
    noun, verb = ("example", "is") if len(rows[0]) == 1 else ("examples", "are")
    return [
        f"Of the {batch} in the batch (axis 0), only {noun} {_listing(list(map(str, rows[0])), 6)} {verb} affected."
    ]


def about_kernel(step: Step, is_opaque: bool) -> tuple[str, str] | None:
    """Why an op gave a bad value for sound inputs, and what to do, where the guard cannot see that for itself."""
    if any(x.badness for x in step.inputs):
        return None
    hazard = _HAZARDS.get((step.name.removesuffix("_forward").removesuffix("2d"), max(x.badness for x in step.outputs)))
    return hazard or (_in_float64(step) if is_opaque else None)


def _in_float64(step: Step) -> tuple[str, str] | None:
    """What PyTorch's own kernel gives for the same inputs in float64, if that is finite."""
    wide = {x: x.value.double() if x.value.is_floating_point() else x.value for x in step.inputs if x.value is not None}
    wide = {x: value.clone() for x, value in wide.items() if x.is_plain}
    try:
        args, kwargs = tree_map_only(Version, wide.__getitem__, (step.args, step.kwargs))
        made = zip(tree_leaves(step.results), tree_leaves(step.op(*args, **kwargs)), strict=False)
        pairs: list[tuple[Any, Any]] = [*made, *((new, wide[old]) for old, new in step.written)]
        narrow, true = next((x.value, y) for x, y in pairs if x is not None and x.badness and x.value is not None)
        values = true[~narrow.isfinite()]
    except Exception:  # an input was not kept, or the CPU has no such kernel
        return None
    if narrow.dtype == torch.float64 or not values.isfinite().all():
        return None
    size, limit, dtype = values.abs().max().item(), torch.finfo(narrow.dtype).max, str(narrow.dtype)
    reason = f"which is beyond {dtype} (limit {limit:.6g})" if size > limit else f"so {dtype} fails on the way there"
    return f"Run in float64, the op gives up to {size:.4g} there, {reason}.", "Give that op tensors of a wider dtype."


def growth(steps: Sequence[Step], birth: Step) -> str:
    """A sentence, if values grew steadily until they overflowed: over the passes of a loop, or in a fused one."""
    peers = [x for x in steps if (*x.place[:2], x.place.gradient) == (*birth.place[:2], birth.place.gradient)]
    first = next((x for x in peers if any(y.badness for y in x.outputs)), birth)
    if any(x.badness for x in first.inputs):
        return ""
    alike = [x.outputs[0] for x in peers if x.op is first.op and x.number < first.number and x.outputs]
    values = [x.value for x in alike if x.shape == first.outputs[0].shape and x.value is not None and x.value.numel()]
    series = [np.array([value.double().abs().max().item() for value in values])]
    for value in (x.value for x in first.outputs if x.badness and x.value is not None and "rnn" in first.name):
        lines = (value.double().abs().movedim(axis, 0).reshape(length, -1) for axis, length in enumerate(value.shape))
        series += [line.amax(1).numpy() for line in lines]  # one of the axes is time
    return next(filter(None, (_steady_growth(sizes, first) for sizes in series)), "")


def _steady_growth(sizes: np.ndarray, step: Step) -> str:
    (sound,) = np.nonzero(np.isfinite(sizes) & (sizes > 0))
    if len(sound) < _FEWEST_STEPS or np.ptp(sound) >= len(sound):
        return ""
    start, end = sizes[sound[[0, -1]] if np.isfinite(sizes[0]) else sound[[-1, 0]]]
    if end < _LEAST_GROWTH * start or abs(np.corrcoef(sound, np.log(sizes[sound]))[0, 1]) < 0.9:
        return ""
    subject = "The gradient grows at each step back" if step.place.gradient else "The result grows at each step"
    rate = (end / start) ** (1 / (len(sound) - 1))
    span = f"from {start:.2g} to {end:.2g} in {len(sound)} steps"
    return f"{subject} through the loop, by a factor of about {rate:.3g}: {span}. Then it overflows."


def bare_report(birth: Version, title: str, notes: Sequence[str]) -> Report:
    """For a step of which not even the op at fault can be imported."""
    kind, headline = ("nan", "NaN") if birth.badness == NAN else ("inf", "Inf")
    why = "symgraph could not replay this step. By PyTorch's own values, the bad value"
    report = Report(kind, "input", title, 0, headline, causes=("unreproduced",), outcome="")
    if (step := birth.step) is None:
        return replace(report, why=[f"{why} came in with a tensor of shape {birth.shape}.", *notes])
    (first, *callers), phase = step.place.frames, "gradient" if step.place.gradient else "forward"
    with symgraph.source_location(*first, callers=callers):
        stack = T.scalar().origin.stack
    told = [f"{why} was born in {step.op}.", *notes]
    return replace(report, phase=phase, stack=stack, scope=step.place.scope, op=str(step.op), why=told)
