"""The public API, as found by importing it. The site's reference and tests/public_api.txt are both made from this."""

import enum
import importlib
import inspect
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import symgraph
import symgraph.tensor as T
from symgraph.compile.profiling import Profile
from symgraph.guard.guard import Guard

# A name is described under the first of these that has it, so `tensor` follows the modules that it gathers.
PUBLIC_MODULES = ["symgraph"] + [
    f"symgraph.{path}"
    for path in """
        compile gradient printing guard compat distributed extend sparse pytensor jax torch
        tensor.extra_ops tensor.subtensor tensor.opt tensor tensor.sharedvar tensor.xlogx
        tensor.shared_randomstreams tensor.raw_random tensor.nlinalg tensor.slinalg tensor.linalg tensor.fft
        tensor.nnet tensor.nnet.nnet tensor.nnet.abstract_conv tensor.nnet.bn tensor.nnet.conv tensor.nnet.conv3d2d
        tensor.nnet.neighbours tensor.signal tensor.signal.pool tensor.signal.conv tensor.signal.downsample
    """.split()
]

# The public members of classes and objects.
PUBLIC_MEMBERS = {
    "Apply": "op inputs outputs out",
    "Constant": "data value",
    "Op": "make_node perform L_op connection_pattern itypes otypes default_output",
    "Variable": (
        "eval clone copy dimshuffle transfer name type owner index tag dtype ndim broadcastable shape size T mT "
        "real imag astype conjugate ravel rint"
    ),
    "SharedVariable": "get_value set_value zero default_update",
    "TensorType": "clone filter dtype ndim broadcastable",
    "config": "change_flags get set is_set source to_dict",
    "Function": "copy get_shared rewrites epsilons kernels source skipped name mode target maker trust_input",
    "Function.guard": "history skipped skips report sampled_calls sample_gap",
    "Function.profile": "summary by_kernel by_line by_scope",
    "LossScale": "grad updates value good_steps skips",
    "Mode": "including excluding",
    "NanGuardError": "report",
    "CompareError": "cause",
    "Report": (
        "save to_dict to_html kind phase function call_number headline filename lineno stack variable op index "
        "scan_steps scope repetition causes why inputs subgraph reaches history advice remedies outcome rank bundle"
    ),
    "Explanation": "problems",
    "Problem": "variable logp condition value index gradient_for report text",
    "Reading": "function call magnitude",
    "Remedy": "text verdict outputs",
    "Picture": "dot svg render",
    "RandomStreams": "seed updates gen state_updates",
    "MRG_RandomStreams": "multinomial_wo_replacement",
}

# Attributes whose classes have no public name.
ATTRIBUTE_CLASSES = {"Function.guard": Guard, "Function.profile": Profile}

# Users get instances of these, or test for them, but do not call them.
NOT_CALLED = {
    "Explanation",
    "Problem",
    "Elemwise",
    "Function",
    "Picture",
    "Report",
    "Subtensor",
    "IncSubtensor",
    "AdvancedSubtensor",
}
PRIVATE_PARAMETERS = {"Apply.__init__": "origin", "Config.set": "source", "verify_grad": "evaluate"}

# For the objects that cannot have a docstring of their own.
SUMMARIES = {
    "config": "The [flags](../flags.md), as attributes.",
    "disconnected_type": (
        "Called, it gives what an op's `grad` returns for an input that has no effect.\n\n"
        "Parameters\n----------\nname\n    The name that messages show."
    ),
    "e": "Euler's number.",
    "inf": "Infinity.",
    "nan": "Not a number.",
    "pi": "The number pi.",
    "newaxis": "`None`, for indexing.",
    "mgrid": "As `numpy.mgrid`.",
    "ogrid": "As `numpy.ogrid`.",
    "Elemwise": "The class of elementwise ops, for `isinstance`.",
    "Subtensor": "The class of ops that slice, for `isinstance`.",
    "IncSubtensor": "The class of ops that write a slice, for `isinstance`.",
    "AdvancedSubtensor": "The class of ops that index with arrays, for `isinstance`.",
}

# Names that follow a pattern share one entry.
_RANKS = "(scalar|vector|matrix|row|col|tensor[3-7])"
_PLURALS = "(scalars|vectors|matrices|rows|cols|tensor[3-7]s)"
FAMILIES = {
    _RANKS: "Each makes a new input, of dtype floatX unless another is given.",
    f"[bwilfd]{_RANKS}": "Each makes a new input. The prefix means int8, int16, int32, int64, float32 or float64.",
    f"[bwilfd]?{_PLURALS}": "Each makes several inputs, given their names, one string of letters, or a count.",
    r"\w+_dtypes": "These are lists of dtype names.",
}

# The methods of these classes include the functions of a module, applied to the object.
METHODS_FROM = {"Variable": T, "RandomStreams": T.raw_random}


class Entry(NamedTuple):
    """An object or a member. `names` has its own name first, and `signature` is None if users do not call it."""

    names: list[str]
    signature: inspect.Signature | None
    doc: str
    members: Sequence["Entry"] = ()
    home: str = ""  # if it is described elsewhere, its dotted name there


def exports(module_name: str) -> dict[str, Any]:
    module = importlib.import_module(module_name)
    names = [*module.__all__, *["map"] * (module is symgraph)]  # `import *` must not hide the builtin
    if module in (T, T.nnet):  # these have public names that `import *` leaves out
        names = dir(module)
    return {name: getattr(module, name) for name in sorted(names, key=lambda name: (name.lower(), name))}


def _parameters(function: Any, skip: int = 0) -> inspect.Signature:
    """As a caller writes them: without annotations."""
    shown = []
    for parameter in list(inspect.signature(function).parameters.values())[skip:]:
        if PRIVATE_PARAMETERS.get(getattr(function, "__qualname__", "")) == parameter.name:
            continue
        default = parameter.default
        if default is not parameter.empty and not isinstance(default, bool | int | float | str | tuple | None):
            default = ...
        shown.append(parameter.replace(annotation=parameter.empty, default=default))
    return inspect.Signature(shown)


def _signature(name: str, value: Any) -> inspect.Signature | None:
    if inspect.isclass(value):
        if issubclass(value, Exception | symgraph.Variable | enum.Enum) or name in NOT_CALLED:
            return None
        constructor = value.__new__ if issubclass(value, tuple) else value.__init__
        return _parameters(constructor, 1) if inspect.isfunction(constructor) else None
    if inspect.isroutine(value) or hasattr(value, "__signature__"):
        return _parameters(value)
    if isinstance(value, symgraph.Op):
        return _parameters(value.make_node)
    return _parameters(value.__call__) if callable(value) else None


def _doc(value: Any) -> str:
    doc = inspect.cleandoc(value.__doc__ or "")
    return "" if re.fullmatch(r"\w+\(.*\)", doc) else doc  # a dataclass's own is its signature


def _members(name: str, owner: Any) -> Iterator[Entry]:
    listed = PUBLIC_MEMBERS.get(name, "").split()
    for member in listed:
        found = inspect.getattr_static(owner, member, None)
        if inspect.isfunction(found):
            yield Entry([f"{name}.{member}"], _parameters(found, 1), _doc(found))
        else:
            yield Entry([f"{name}.{member}"], None, _doc(found) if isinstance(found, property) else "")
    for attribute, kind in ATTRIBUTE_CLASSES.items():
        if attribute.rpartition(".")[0] == name:
            yield from _members(attribute, kind)
    if module := METHODS_FROM.get(name):
        for member in sorted({name for name in module.__all__ if hasattr(owner, name)} - {*listed}):
            yield Entry([f"{name}.{member}"], None, "", home=f"{module.__name__}.{member}")


def entries() -> dict[str, list[Entry]]:
    """What each public module has. A public submodule is an entry whose home is that module."""
    found: dict[str, list[Entry]] = {}
    homes: dict[int, str] = {}
    for module in PUBLIC_MODULES:
        synonyms: dict[int, tuple[Any, list[str]]] = {}
        found[module] = []
        for name, value in exports(module).items():
            if home := value.__name__ if inspect.ismodule(value) else homes.get(id(value)):
                found[module].append(Entry([name], None, "", home=home))
            else:
                synonyms.setdefault(id(value), (value, []))[1].append(name)
        for value, names in synonyms.values():
            own_name = value.scalar.name if isinstance(value, T.Elemwise) else getattr(value, "__name__", "")
            name, *others = sorted(names, key=lambda name: name.rstrip("_") != own_name)
            homes[id(value)] = f"{module}.{name}"
            doc = SUMMARIES.get(name) or _doc(value)
            found[module].append(Entry([name, *others], _signature(name, value), doc, [*_members(name, value)]))
        found[module].sort(key=lambda entry: (entry.names[0].lower(), entry.names[0]))
    return dict(sorted(found.items()))


def signature_text(entry: Entry) -> str:
    return "" if entry.signature is None else str(entry.signature).replace("=Ellipsis", "=...")


def sections(doc: str) -> dict[str, str]:
    """The parts of a docstring in NumPy's style, by heading. The heading of the opening text is empty."""
    parts = ["", *re.split(r"^(\w[\w ]*)\n-{3,}\n", doc, flags=re.MULTILINE)]
    return {heading: text.strip("\n") for heading, text in zip(parts[::2], parts[1::2], strict=True)}


def items(section: str) -> list[tuple[list[str], str]]:
    """The names and the description of each item in a section such as Parameters."""
    found = re.findall(r"^(\S.*)((?:\n+ +.*)*)", section, flags=re.MULTILINE)
    return [(names.partition(" : ")[0].split(", "), " ".join(text.split())) for names, text in found]
