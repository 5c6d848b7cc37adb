"""Random variables that draw anew at each call of a function."""

from __future__ import annotations

import hashlib
import operator
import os
import re
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from symgraph.graph import SharedVariable, Variable, absent, stored_as
from symgraph.tensor import raw_random

__all__ = ["MRG_RandomStreams", "RandomStateSharedVariable", "RandomStreams"]


def _key(*numbers: int) -> np.ndarray:
    """A state that is unrelated to the one for any other numbers."""
    digest = hashlib.blake2b(",".join(map(str, numbers)).encode(), digest_size=8).digest()
    return np.array(int.from_bytes(digest, "little"), "uint64")


@stored_as("RandomStateSharedVariable")
class RandomStateSharedVariable(SharedVariable):
    """The state of one random variable: a uint64 that its default update raises by one at each draw.

    Parameters
    ----------
    type
        The `TensorType`.
    value
        The first value.
    name
        The name that messages and pictures show.
    strict
        Whether new values must be arrays of exactly this dtype.
    allow_downcast
        Whether new values may be rounded to a narrower dtype.
    borrow
        Whether the variable may use the given array itself, and not a copy.
    """

    def branch(self, number: int) -> None:
        """Move to an unrelated stream, which `number` picks. Ranks that start alike call this with their rank."""
        self.set_value(_key(int(self.get_value()), operator.index(number)))


def _drawing(distribution: Callable[..., raw_random.Draw]) -> Callable[..., Variable]:
    # nstreams set the degree of parallelism in Theano. Here every element is independent of the others.
    def method(self: RandomStreams, *arguments: Any, nstreams: int | None = None, **options: Any) -> Variable:
        return self.gen(distribution, *arguments, **options)

    # The frame is renamed too, because that is where an Origin reads the public call.
    method.__code__ = method.__code__.replace(co_name=distribution.__name__)
    method.__name__, method.__doc__ = distribution.__name__, re.sub(r" +state\n.*\n", "", distribution.__doc__ or "")
    return method


@stored_as("RandomStreams")
class RandomStreams:
    """A source of random variables. Each has a state of its own, and one value per call of a function.

    The draws depend on the seed, on `substream` (an MPI rank, say), and on the order in which the variables were
    made. They do not depend on the back end or the number of threads.

    Parameters
    ----------
    seed
        An integer or a list of integers. None takes a seed from the operating system.
    substream
        A number that picks one of many unrelated streams for the seed.
    """

    def __init__(self, seed: Any = None, substream: int = 0) -> None:
        self.default_instance_seed = seed
        self.substream = operator.index(substream)
        self.state_updates: list[tuple[RandomStateSharedVariable, Variable]] = []
        self.seed()

    def seed(self, seed: Any = None) -> None:
        """Restart every variable, in compiled functions too: from `seed`, or else from the one given at first.

        Parameters
        ----------
        seed
            An integer or a list of integers.
        """
        seed = self.default_instance_seed if seed is None else seed
        if seed is None:
            seed = int.from_bytes(os.urandom(16), "little")
        try:
            self._seed = [operator.index(number) for number in (seed if np.iterable(seed) else [seed])]
        except TypeError:
            raise TypeError(f"A seed must be an integer or a list of integers, not {seed!r}.") from None
        for position, (state, _) in enumerate(self.state_updates):
            state.set_value(self._first_state(position))

    def _first_state(self, position: int) -> np.ndarray:
        return _key(*self._seed, self.substream, position)

    def updates(self) -> list[tuple[RandomStateSharedVariable, Variable]]:
        """The updates that functions apply by default."""
        return list(self.state_updates)

    def __getattr__(self, name: str) -> NoReturn:
        raise absent.no_attribute(f"{type(self).__name__!r} object", name, absent.DRAWS.get(name))

    def __getitem__(self, state: SharedVariable) -> np.ndarray:
        return state.get_value()

    def __setitem__(self, state: SharedVariable, value: Any) -> None:
        state.set_value(value)

    def gen(self, distribution: Callable[..., raw_random.Draw], *arguments: Any, **options: Any) -> Variable:
        """A random variable from a function of `raw_random`. Its attribute `rng` is its state.

        Parameters
        ----------
        distribution
            A function that takes a state first, and returns the next state and a draw.
        *arguments, **options
            Its other arguments.
        """
        state = RandomStateSharedVariable(raw_random.random_state_type, self._first_state(len(self.state_updates)))
        state.default_update, value = distribution(state, *arguments, **options)
        state.tag.is_rng = True
        self.state_updates.append((state, state.default_update))
        vars(value).update(rng=state, rstate=state, update=self.state_updates[-1])
        return value

    uniform = _drawing(raw_random.uniform)
    normal = _drawing(raw_random.normal)
    truncated_normal = _drawing(raw_random.truncated_normal)
    exponential = _drawing(raw_random.exponential)
    gamma = _drawing(raw_random.gamma)
    beta = _drawing(raw_random.beta)
    binomial = _drawing(raw_random.binomial)
    poisson = _drawing(raw_random.poisson)
    random_integers = _drawing(raw_random.random_integers)
    multinomial = _drawing(raw_random.multinomial)
    choice = _drawing(raw_random.choice)
    permutation = _drawing(raw_random.permutation)
    shuffle_row_elements = _drawing(raw_random.shuffle_row_elements)


@stored_as("MRG_RandomStreams")
class MRG_RandomStreams(RandomStreams):
    """The same generator under the name of Theano's other one, which has a fixed seed by default.

    Parameters
    ----------
    seed
        An integer or a list of integers. None takes a seed from the operating system.
    use_cuda
        Accepted for Theano's programs, and ignored.
    substream
        A number that picks one of many unrelated streams for the seed.
    """

    _shift = 0

    def __init__(self, seed: Any = 12345, use_cuda: bool | None = None, substream: int = 0) -> None:
        super().__init__(seed, substream)

    def seed(self, seed: Any = None) -> None:
        if not np.iterable(chosen := self.default_instance_seed if seed is None else seed) and chosen == 0:
            raise ValueError("The seed of MRG_RandomStreams cannot be 0.")
        self._shift = 0
        super().seed(seed)

    def _first_state(self, position: int) -> np.ndarray:
        return super()._first_state(position + self._shift)

    @property
    def rstate(self) -> np.ndarray:
        """What decides the draws of the variables that are made next. It can be saved, and assigned again."""
        return np.array([*self._seed, len(self.state_updates) + self._shift], object)

    @rstate.setter
    def rstate(self, state: Any) -> None:
        *self._seed, position = map(int, state)
        self._shift = position - len(self.state_updates)

    def multinomial_wo_replacement(
        self, size: Any = None, n: Any = 1, pvals: Any = None, ndim: Any = None, dtype: Any = "int64", **_: Any
    ) -> Variable:
        """For each row of `pvals`, `n` different classes.

        Parameters
        ----------
        size, ndim, **_
            Accepted for Theano's programs, and ignored.
        n
            How many classes to draw for each row.
        pvals
            A matrix with the probabilities of the classes in each row.
        dtype
            The dtype of the result.
        """
        return self.choice(size=n, replace=False, p=pvals, dtype=dtype)
