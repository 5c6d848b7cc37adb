"""Compiled functions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from symgraph.backends import make_executable, usable_target
from symgraph.backends.interface import Array, KernelInfo, Options
from symgraph.backends.notices import Notices
from symgraph.compile.arguments import Binder, Shortcut
from symgraph.compile.cost_shapes import CostShapes
from symgraph.compile.definition import Definition, define
from symgraph.compile.io import In, Out
from symgraph.compile.mode import CompareMode, Mode, NanGuardMode, get_mode
from symgraph.compile.profiling import Profile
from symgraph.compile.running import ComparingRunner, GuardedRunner, Runner
from symgraph.compile.theano_view import FunctionGraph, Maker
from symgraph.compile.variants import Variants
from symgraph.flags import config
from symgraph.graph import Graph, SharedVariable, Variable, current_origin, describe, stored, stored_as
from symgraph.graph.compound import parts_of, regrouped
from symgraph.graph.forking import cached_property
from symgraph.graph.traversal import collector_paused
from symgraph.guard import Guard, GuardedFunction, NanGuardError
from symgraph.rewrites.engine import Firing
from symgraph.rewrites.pipeline import Prepared, Settings, prepare
from symgraph.rewrites.stability import STABILITY_RULES


def function(
    inputs: Any,
    outputs: Any = None,
    mode: Mode | str | None = None,
    updates: Any = None,
    givens: Any = None,
    no_default_updates: bool | Sequence[SharedVariable] = False,
    accept_inplace: bool = False,
    name: str | None = None,
    rebuild_strict: bool = True,
    allow_input_downcast: bool | None = None,
    profile: Any = None,
    on_unused_input: str | None = None,
) -> Function:
    """Compile a graph into a function of arrays.

    Parameters
    ----------
    inputs
        A list of the variables that become the arguments. An `In` gives an argument a keyword or a default value.
    outputs
        A variable, a list or a dict of them, or None. A call returns arrays in the same form.
    mode
        A `Mode`, or the name of one, such as "nanguard". The default is the flag `mode`.
    updates
        A dict, or a list of pairs, from shared variables to their next values. All are read before any is written, and
        a call that fails writes none.
    givens
        A dict, or a list of pairs, from variables to the expressions that stand in for them.
    no_default_updates
        True, or a list of the shared variables whose `default_update` is not to be applied.
    accept_inplace
        This is accepted for Theano's programs and has no effect.
    name
        The name that errors, reports and profiles use.
    rebuild_strict
        Whether each expression in `givens` must have the type of the variable that it replaces.
    allow_input_downcast
        Whether an argument may be rounded to fit its input's dtype. With None, only a Python float for a `floatX`
        scalar is.
    profile
        Whether to time each kernel, for `Function.profile`. The default is the flag `profile`.
    on_unused_input
        Whether to "raise", "warn" or "ignore" if an input affects no output and no update.

    Returns
    -------
    Function
        The function. Its first call compiles code for that call's shapes.

    Examples
    --------
    >>> x = T.dvector("x")
    >>> total = symgraph.shared(0.0, name="total")
    >>> step = symgraph.function([x], 2 * x, updates={total: total + x.sum()})
    >>> step([1, 2])
    array([2., 4.])
    >>> float(total.get_value())
    3.0
    """
    mode = get_mode(mode)
    definition = define(
        inputs, outputs, updates, givens, no_default_updates, rebuild_strict, allow_input_downcast, on_unused_input
    )
    return Function(definition, mode, mode.settings(), name, profile)


def _no_shortcut(*arguments: Any) -> None:
    return None


@stored_as("Function")
class Function:
    """A compiled function, as `function` returns it. Several threads may call it at once.

    Attributes
    ----------
    name
        The name that messages use, or None.
    mode
        The `Mode` that it was compiled in.
    trust_input
        Setting it to True allows every downcast of the arguments.
    """

    # As in Theano, the caller vouches for the arguments. They are then converted without complaint, if at all.
    trust_input = False

    def __init__(
        self,
        definition: Definition,
        mode: Mode,
        settings: Settings,
        name: str | None,
        profile: Any = None,
        float_x: str | None = None,
    ) -> None:
        self.name = name
        self.mode = mode
        stored.check_size(len(definition.graph.nodes))
        self._notices = Notices(_title(name))
        self._target = usable_target(mode.target())
        self.guard: Guard | None = None
        self._definition = definition
        self._settings = settings
        self._graph = definition.graph
        self._binder = Binder(
            definition.arguments, self._notices.title, self._target.startswith("cuda"), float_x or config.floatX
        )
        is_plain = not (self._binder.on_device or definition.compound_outputs)
        self._gives_one_array = definition.packing == "one" and is_plain
        profiled = config.profile if profile is None else bool(profile)
        with self._notices.progress.showing(f"rewriting {len(self._graph.nodes):,} nodes"), collector_paused():
            self._variants = Variants(prepare(self._graph, settings), partial(self._make_runner, profiled=profiled))
            self._cost_shapes = CostShapes(self._graph)
        self.profile = Profile(self._binder.title, self.kernels) if profiled else None
        self._native_shortcut: Shortcut | None = None
        self._shortcut: Shortcut = _no_shortcut

    @property
    def _prepared(self) -> Prepared:
        return self._variants.latest.prepared

    @property
    def _runner(self) -> Runner:
        return self._variants.latest.runner

    def _make_runner(self, prepared: Prepared, profiled: bool) -> Runner:
        with self._notices.progress.showing("rewriting for these sizes"):
            definition, mode, final = self._definition, self.mode, prepared.final
        positions = {variable: position for position, variable in enumerate(self._graph.inputs)}
        updates = {output: positions[v] for output, v in enumerate(definition.updates, len(definition.outputs))}
        fuse = "fusion" not in self._settings.excluding
        downloads = frozenset(k for k, output in enumerate(definition.outputs) if not output.on_device)
        options = Options(updates, fuse=fuse, profile=profiled, downloads=downloads, notices=self._notices)
        if isinstance(mode, CompareMode):
            # The watch is only there to record host steps, which must not run twice.
            executable = make_executable(final, replace(options, updates={}, watch="guard", poison=True), self._target)
            from symgraph.guard import Comparer

            return ComparingRunner(final, executable, updates, Comparer(self._subject(prepared, updates)))
        if isinstance(mode, NanGuardMode):
            subject = self._subject(prepared, updates)
            self.guard = self.guard or Guard(subject, mode.options())
            executable = make_executable(
                final, replace(options, watch=self.guard.options.watch, may_defer=True), self._target
            )
            return GuardedRunner(final, executable, updates, self.guard, subject)
        return Runner(final, make_executable(final, options, self._target), updates)

    def _subject(self, prepared: Prepared, updates: Mapping[int, int]) -> GuardedFunction:
        definition = self._definition
        labels = self.output_labels
        variables = list(self._graph.inputs)
        for position, entry in enumerate(definition.inputs):
            if entry.name not in (None, entry.variable.name):
                variables[position] = entry.variable.clone()
                variables[position].name = entry.name
        return GuardedFunction(
            self.name, self._graph, prepared, prepared.settings, self._target, variables, labels, updates
        )

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        # Small functions spend their time here, so the usual case takes as few steps as it can.
        try:
            if keywords:
                return self._call_with_keywords(arguments, keywords)
            results = self._shortcut(*arguments)
            if results is None:
                results = self._bind_and_run(arguments, keywords)
        except NanGuardError as error:
            error.__traceback__ = None  # our frames would only push the report off the screen
            raise
        return results[0] if self._gives_one_array else self._pack(results)

    def _call_with_keywords(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        subset = keywords.pop("output_subset", None)
        results = self._pack(self._bind_and_run(arguments, keywords))
        if subset is None or self._definition.packing == "one":
            return results
        return {key: results[key] for key in subset} if isinstance(results, dict) else [results[i] for i in subset]

    def _bind_and_run(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> list[Array]:
        try:
            arrays = self._binder.bind(arguments, keywords, self.trust_input)
            self._cost_shapes.check(arrays)
        except BaseException as error:  # converting an argument may run the user's code
            self._runner.failed(error)
            raise
        if self._runner.participant is not None:
            self._runner.participant.call_begins(self._graph)
        if self.profile is not None:
            with self.profile.timing_call():
                return self._variants.choose(arrays).runner(arrays)
        results = self._shortcut(*arrays)
        if results is None:
            runner = self._variants.choose(arrays).runner
            results = runner(arrays)
            self._renew_shortcut(runner)
        return results

    def _renew_shortcut(self, runner: Runner) -> None:
        native = runner.executable.shortcut() if runner.repeatable else None
        if native is not None and native is not self._native_shortcut:
            self._native_shortcut = native
            self._shortcut = self._binder.accepting_numbers(runner.shortcut(native))

    def _pack(self, results: list[Array]) -> Any:
        definition = self._definition
        if self._binder.on_device:
            pairs = zip(definition.outputs, results, strict=True)
            results = [result if output.on_device else np.asarray(result) for output, result in pairs]
        if definition.compound_outputs:
            results = regrouped(results, definition.compound_outputs, lambda v, arrays: v.join(arrays))
        if definition.packing == "list":
            return results
        return results[0] if definition.packing == "one" else dict(zip(definition.packing, results, strict=True))

    # What was compiled.

    @property
    def target(self) -> str:
        """The back end: "numpy", "c", or the GPU's name. It becomes "numpy" if compiling fails."""
        return "numpy" if self._runner.executable.is_interpreted else self._target

    def rewrites(self, only_stabilizing: bool = False) -> list[Firing]:
        """Return the rewrite rules that fired, each with the origin of the expression that it rewrote.

        Parameters
        ----------
        only_stabilizing
            Whether to list only the stability rules, and not those for speed.
        """
        stabilizing = {rule.name for rule in STABILITY_RULES}
        return [firing for firing in self._prepared.firings if firing.rule in stabilizing or not only_stabilizing]

    def epsilons(self) -> list[Any]:
        """Return the epsilons that were inserted, each with `filename`, `lineno` and `message`."""
        return list(self._prepared.insertions)

    def kernels(self) -> list[KernelInfo]:
        """Return the fused kernels and host steps, as planned for the latest shapes."""
        return self._runner.executable.kernels()

    def source(self) -> str:
        """Return the generated C or CUDA. It is empty if the function runs on NumPy."""
        return self._runner.executable.source()

    @property
    def graph(self) -> Graph:
        """The graph after rewriting. Inputs: arguments, then shared variables. Outputs: results, then updates."""
        return self._prepared.final

    @property
    def output_labels(self) -> list[str]:
        """For each output of `graph`, words such as "output 0 'cost'" or "the update of 'w'"."""
        definition = self._definition
        names = [output.variable.name for output in definition.results]
        keys = definition.packing if isinstance(definition.packing, tuple) else names
        labels = [f"output {index}" + ("" if key is None else f" {key!r}") for index, key in enumerate(keys)]
        labels = [
            label for label, out in zip(labels, definition.results, strict=True) for _ in parts_of([out.variable])
        ]
        return labels + [f"the update of {describe(variable)}" for variable in definition.updates]

    @property
    def skipped(self) -> bool:
        """Whether the guard dropped the updates of the latest call."""
        return self.guard is not None and self.guard.skipped

    def get_shared(self) -> list[SharedVariable]:
        """Return the shared variables that the function reads or updates."""
        return [variable for variable in self._graph.inputs if isinstance(variable, SharedVariable)]

    # Defaults.

    def __getitem__(self, key: str | int | Variable) -> Any:
        """The default value of an input, given its name, position or variable."""
        default = self._binder.inputs[self._binder.position_of(key)].value
        return None if default is None else default.get_value()

    def __setitem__(self, key: str | int | Variable, value: Any) -> None:
        entry = self._binder.inputs[self._binder.position_of(key)]
        if entry.variable.is_compound:
            entry.variable.refuse_as_tensor()
        if entry.value is None:
            entry.value = SharedVariable(entry.variable.type, value, entry.name, entry.strict, entry.allow_downcast)
        else:
            entry.value.set_value(value)

    __iter__ = None  # without this, __getitem__ would make functions look iterable

    # Copies.

    def copy(
        self,
        share_memory: bool = False,
        swap: Mapping[SharedVariable, SharedVariable] | None = None,
        delete_updates: bool = False,
        name: str | None = None,
        profile: Any = None,
    ) -> Function:
        """Return a copy of the function, which uses the same shared variables except for those in `swap`.

        Parameters
        ----------
        share_memory
            This is accepted for Theano's programs and has no effect.
        swap
            A dict from shared variables to those that the copy uses in their place.
        delete_updates
            Whether the copy leaves out the updates.
        name, profile
            These are as for `function`.
        """
        definition = self._definition.swapped(swap or {})
        if delete_updates:
            definition = replace(definition, updates={})
        if name is None and self.name is not None:
            name = f"{self.name} copy"
        twin = Function(definition, self.mode, self._settings, name, profile, self._binder.float_x)
        twin.trust_input = self.trust_input
        return twin

    def __copy__(self) -> Function:
        return self.copy(name=self.name)

    def __getstate__(self) -> dict[str, Any]:
        """The definition and the choice of rewrites. It is compiled again on loading, for the device then in use."""
        return {
            "version": stored.VERSION,
            "definition": self._definition.to_state(),
            "mode": self.mode,
            "settings": {key: value for key, value in asdict(self._settings).items() if key != "sizes"},
            "name": self.name,
            "trust_input": self.trust_input,
            "floatX": self._binder.float_x,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        stored.check_version(state["version"], "function")
        definition = Definition.from_state(state["definition"])
        settings = Settings(**state["settings"])
        Function.__init__(self, definition, state["mode"], settings, state["name"], float_x=state.get("floatX"))
        self.trust_input = state["trust_input"]

    # Theano's attributes.

    @cached_property
    def maker(self) -> Maker:
        definition = self._definition
        implicit = [
            In(v, value=v.container, update=definition.updates.get(v), implicit=True) for v in self.get_shared()
        ]
        fgraph = FunctionGraph(self.graph.inputs, self.graph.outputs)
        return Maker([*definition.arguments, *implicit], definition.results, self.mode, fgraph)

    @property
    def outputs(self) -> list[Out]:
        return self._definition.results

    def free(self) -> None:
        """Does nothing: no intermediate value outlives a call."""

    def sync_shared(self) -> None:
        """Does nothing: reading a shared variable waits for the GPU."""

    def _repr_svg_(self) -> str | None:
        """Jupyter shows a small function as a picture."""
        from symgraph.printing.pictures import small_svg

        return small_svg(self.graph, self.graph.outputs)

    def __repr__(self) -> str:
        return f"<symgraph {self._binder.title} on {self.target}>"


def _title(name: str | None) -> str:
    location = current_origin().location
    return "function" + ("" if name is None else f" {name!r}") + ("" if location is None else f" ({location})")
