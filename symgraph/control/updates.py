"""What a loop's step can return besides its outputs."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NoReturn

from symgraph.graph import SharedVariable, Variable, absent, describe, stored_as
from symgraph.ops.constants import as_variable


class until:
    """A step of `scan` returns this last, to end the loop early.

    Parameters
    ----------
    condition
        A scalar. The loop ends after the step at which it is true.

    Examples
    --------
    >>> doubled, _ = symgraph.scan(lambda x: (2 * x, symgraph.until(2 * x > 5)), outputs_info=np.float64(1), n_steps=99)
    >>> doubled.eval()
    array([2., 4., 8.])
    """

    def __init__(self, condition: Any) -> None:
        self.condition = as_variable(condition)
        if self.condition.ndim != 0:
            raise TypeError(
                f"until needs a scalar, but {describe(self.condition)} is a {self.condition.type}. "
                "Reduce it with any() or all()."
            )


@stored_as("OrderedUpdates")
class OrderedUpdates(OrderedDict):
    """New values for shared variables. `a + b` joins two of them, and refuses two values for one variable."""

    def __setitem__(self, key: Any, value: Any) -> None:
        if not isinstance(key, SharedVariable):
            raise TypeError(f"Only a shared variable can be updated, not {key!r}.")
        super().__setitem__(key, value)

    def update(self, other: Any = None) -> None:  # type: ignore[override]
        for key, value in other.items() if isinstance(other, Mapping) else other or ():
            if key in self and self[key] is not value:
                raise KeyError(f"There are two different updates for {describe(key)}.")
            self[key] = value

    def __getattr__(self, name: str) -> NoReturn:
        # In `states = scan(...)`, `states[-1]` is the updates.
        advice = "`outputs, updates = scan(...)`, since scan returns a pair" if hasattr(Variable, name) else None
        raise absent.no_attribute("'OrderedUpdates' object", name, advice)

    def __add__(self, other: Any) -> OrderedUpdates:
        joined = OrderedUpdates(self)
        joined.update(other)
        return joined

    def __radd__(self, other: Any) -> OrderedUpdates:
        return OrderedUpdates(other) + self
