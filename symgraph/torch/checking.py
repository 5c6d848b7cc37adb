"""`checked`: a cheap test of every training step, which is explained only if it fails."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves

from symgraph import NanGuardError
from symgraph.torch.explaining import explain_step
from symgraph.torch.recording import badness_of, numbers_of
from symgraph.torch.state import RandomState, SavedState

Returned = TypeVar("Returned")


class _BadUpdate(BaseException):
    """Stops the step at its optimizer. A step's own `except Exception` must not catch it."""


def checked(step: Callable[..., Returned], /, *args: Any, **kwargs: Any) -> Returned:
    """Run `step(*args, **kwargs)` and return its result, unless that or a gradient holds a NaN or an Inf.

    Gradients are tested before an optimizer uses them, and its first update is tested too. A bad step is run again
    under `explain`, with the buffers and the random state that it started from, and NanGuardError is raised. Gradients
    that were bad are then None.

    Parameters
    ----------
    step
        A function that runs the step.
    *args, **kwargs
        Its arguments.
    """
    start, watch = RandomState(), _Watch()
    returned: Any = None
    error: BaseException | None = None
    try:
        with (
            register_module_forward_pre_hook(watch.before_module),
            register_optimizer_step_pre_hook(watch.before_update),
            register_optimizer_step_post_hook(watch.after_update),
        ):
            returned = step(*args, **kwargs)
        if _all_finite([*tree_leaves(returned), *(p.grad for p in watch.parameters if p not in watch.tested)]):
            return returned
    except (Exception, _BadUpdate) as raised:
        error = raised
    end, may_be_scaled = RandomState(), error is None and watch.has_autocast
    shows_fault, again = not _all_finite(tree_leaves(returned)), list[Any]()
    buffers = [(buffer, buffer.clone()) for buffer in watch.buffers]
    gradients = [(p, p.grad) for p in watch.parameters if not _all_finite([p.grad])]
    _put_back(watch.buffers.items(), [(p, None) for p, _ in gradients], start)
    with _earlier_scales() if may_be_scaled and shows_fault else contextlib.nullcontext():
        report = explain_step(step, args, kwargs, again)
    if report is not None:
        raise NanGuardError(report) from None
    if isinstance(error, Exception):
        raise error
    # A scaler has skipped the update, as it should. The step may return the norm of the gradients that overflowed.
    if may_be_scaled and not (shows_fault and _all_finite(tree_leaves(again))):
        _put_back(buffers, gradients, end)
        return returned
    raise FloatingPointError(
        "The step gave a NaN or an Inf, and did not when it was run again. Pass it its batch as an argument, and let "
        "it draw random numbers only from the default generators."
    )


@contextlib.contextmanager
def _earlier_scales() -> Iterator[None]:
    """Scalers that have just backed off get the scale at which the step ran, so that its overflow recurs."""
    scalers: list[Any] = [x for x in SavedState().owners if isinstance(x, torch.amp.GradScaler) and x.is_enabled()]
    scales = {x: x._scale for x in scalers if x._scale is not None and not x._growth_tracker}
    for scaler, scale in scales.items():
        scaler._scale = scale / scaler.get_backoff_factor()
    try:
        yield
    finally:
        for scaler, scale in scales.items():
            scaler._scale = scale


class _Watch:
    def __init__(self) -> None:
        self.parameters: dict[torch.Tensor, None] = {}
        self.tested: set[torch.Tensor] = set()
        self.buffers: dict[torch.Tensor, torch.Tensor] = {}  # with their values before the step
        self.has_autocast = False
        self._starts: dict[torch.optim.Optimizer, dict[torch.Tensor, torch.Tensor]] = {}

    def before_module(self, module: torch.nn.Module, args: Any) -> None:
        self.parameters.update(dict.fromkeys(p for p in module._parameters.values() if p is not None))
        self.has_autocast = self.has_autocast or torch._C._is_any_autocast_enabled()
        for buffer in module._buffers.values() if module.training else ():
            if buffer is not None and buffer not in self.buffers and not torch.nn.parameter.is_lazy(buffer):
                self.buffers[buffer] = buffer.detach().clone()

    def before_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self.parameters.update(dict.fromkeys(parameters))
        self.tested.update(parameters)
        # A scaler gives a fused optimizer `found_inf`, and that skips the update itself.
        if not hasattr(optimizer, "found_inf") and not _all_finite([p.grad for p in parameters]):
            raise _BadUpdate
        # Settings that cannot work, such as an eps that float16 rounds to 0, show in the first update. Plain SGD never
        # has a state, and would be copied at every step.
        if not optimizer.state and not isinstance(optimizer, torch.optim.SGD):
            self._starts[optimizer] = {p: p.detach().to("cpu", copy=True) for p in parameters if p.grad is not None}

    def after_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not _all_finite(start := self._starts.pop(optimizer, {})):
            _put_back(start.items(), [(p, None) for p in start], RandomState())
            optimizer.state.clear()
            raise _BadUpdate


def _all_finite(values: Iterable[Any]) -> bool:
    """One sum for each tensor, and one wait for each device."""
    tensors: dict[torch.device, list[torch.Tensor]] = {}
    for value in values:
        if isinstance(value, float) and not math.isfinite(value):
            return False
        if isinstance(value, torch.Tensor) and (numbers := numbers_of(value)).is_floating_point():
            tensors.setdefault(numbers.device, []).append(numbers)
    sums = (torch.stack([x.sum().float() for x in group]).sum() for group in tensors.values())
    # A sum can overflow though its terms are finite.
    return all(map(math.isfinite, sums)) or not any(badness_of(x) for group in tensors.values() for x in group)


def _put_back(buffers: Iterable[Any], gradients: Iterable[Any], random: RandomState) -> None:
    with torch.no_grad():
        for buffer, value in buffers:
            buffer.copy_(value)
    for parameter, gradient in gradients:
        parameter.grad = gradient
    random.restore()
