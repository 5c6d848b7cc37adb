"""Which rules run: optimizer levels, and including and excluding by tag or name."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from symgraph.flags import config
from symgraph.rewrites.engine import Rule

# The phases that each level runs. Every level but "none" stabilises.
_BASIC = ("stabilize", "canonicalize")
_ALL = (*_BASIC, "specialize", "scan")
LEVELS: dict[str, tuple[str, ...]] = {
    "none": (),
    "merge": ("stabilize",),
    **dict.fromkeys(("fast_compile", "stabilize", "o1", "o2"), _BASIC),
    **dict.fromkeys(("fast_run", "o3", "o4"), _ALL),
}

# Theano's names for work that is not done by a rule here, or is not done at all. They are accepted and do nothing.
_THEANO_TAGS = frozenset(
    """
    add_mul_fusion blas blas_opt BlasOpt c_blas conv_dnn conv_gemm conv_meta cudnn cxx_only elemwise_fusion
    fast_compile_gpu fusion gpu gpuarray inplace inplace_elemwise_optimizer local_elemwise_fusion merge merge1 merge2
    merge3 more_mem ShapeOpt shape_unsafe specialize_device uncanonicalize unsafe useless
    """.split()
)
_THEANO_PREFIXES = ("local_", "scanOp_", "scan_", "gpua_")


def split_names(names: str | Iterable[str]) -> tuple[str, ...]:
    """Tags and rule names, from a list or from text such as "a:b"."""
    texts = [names] if isinstance(names, str) else names
    return tuple(name.strip() for text in texts for name in text.split(":") if name.strip())


class CallSizes(NamedTuple):
    """The shape of each input in one call, and by position the values of the scalars that decide other shapes."""

    shapes: tuple[tuple[int, ...], ...]
    scalars: tuple[tuple[int, Any], ...]


@dataclass(frozen=True)
class Settings:
    """What decides the rewrites of one function. `excluding` wins over `including`."""

    optimizer: str = "fast_run"
    including: tuple[str, ...] = ()
    excluding: tuple[str, ...] = ()
    epsilon: str | float = "off"
    # For the rewrites that depend on sizes. They are left out until a call is known.
    sizes: CallSizes | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "optimizer", str(self.optimizer).lower())
        object.__setattr__(self, "including", split_names(self.including))
        object.__setattr__(self, "excluding", split_names(self.excluding))
        if self.optimizer not in LEVELS:
            raise ValueError(f"Unknown optimizer {self.optimizer!r}. Use one of: {', '.join(LEVELS)}.")

    @classmethod
    def from_config(cls) -> Settings:
        including, excluding = split_names(config.optimizer_including), split_names(config.optimizer_excluding)
        return cls(config.optimizer, including, excluding, config.epsilon)

    @property
    def epsilon_size(self) -> str | float:
        """ "off", "auto" or a number, once the tag "epsilon" is taken into account."""
        if "epsilon" in self.excluding:
            return "off"
        return "auto" if self.epsilon == "off" and "epsilon" in self.including else self.epsilon

    def select(self, rules: Iterable[Rule], phase: str) -> list[Rule]:
        """Those of `rules` that run. `phase` is a tag that they all have."""
        including = {*LEVELS[self.optimizer], *self.including}
        for name in self.including:
            including.update(LEVELS[name] if name in ("fast_run", "fast_compile") else ())
        excluding = {*self.excluding, *(_ALL if "fast_run" in self.excluding else ())}
        labelled = [(rule, {phase, rule.name, *rule.tags}) for rule in rules]
        return [rule for rule, labels in labelled if labels & including and not labels & excluding]

    def check_names(self, rules: Sequence[Rule]) -> None:
        """Raise ValueError for a name that is no tag or rule, since a typing mistake would silently do nothing."""
        ours = {"epsilon", *LEVELS, *_ALL, *(label for rule in rules for label in (rule.name, *rule.tags))}
        for name in (*self.including, *self.excluding):
            if name not in ours and name not in _THEANO_TAGS and not name.startswith(_THEANO_PREFIXES):
                raise ValueError(f"There is no rewrite or tag called {name!r}. {_hint(name, ours | _THEANO_TAGS)}")


def _hint(name: str, known: Collection[str]) -> str:
    matches = difflib.get_close_matches(name, sorted(known), n=1)
    return f"Did you mean {matches[0]!r}?" if matches else f"The main tags are {', '.join(_ALL)} and epsilon."
