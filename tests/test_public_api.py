"""tests/public_api.txt records the public API, which docs/site/public_api.py finds.

After adding a name, run `python tests/test_public_api.py`. It also writes the table of formats in docs/reference.md.
"""

import ast
import dataclasses
import doctest
import functools
import inspect
import operator
import re
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

import symgraph
import symgraph.tensor as T
from symgraph import cli
from symgraph.backends import cache
from symgraph.graph import serial
from symgraph.guard.bundle import snapshot

ROOT = Path(__file__).resolve().parent.parent
DOC_PAGE = ROOT / "docs" / "reference.md"
RECORD = ROOT / "tests" / "public_api.txt"

sys.path.append(str(ROOT / "docs" / "site"))  # here, and not in pytest's settings, since this file is a script too
import public_api  # noqa: E402
from public_api import ATTRIBUTE_CLASSES, PUBLIC_MEMBERS, PUBLIC_MODULES, exports  # noqa: E402


@functools.cache
def all_entries():
    modules = public_api.entries().items()
    return [(module, each) for module, entries in modules for entry in entries for each in (entry, *entry.members)]


def current_record():
    lines = ["# The public API. Names may be added, but not removed. Written by: python tests/test_public_api.py"]
    for module, entry in all_entries():
        name = f"{module}.{entry.names[0]}"
        lines.append(name + (f" = {entry.home}" if entry.home not in ("", name) else public_api.signature_text(entry)))
        lines += [f"{module}.{other} = {name}" for other in entry.names[1:]]
    return "\n".join([*lines, ""])


def row(*cells):
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def formats_text():
    formats = [
        ("Pickled variables and functions", serial.VERSION, "tests/compile/samples/model-v{}.pkl"),
        ("A graph as JSON, inside a bundle", serial.VERSION, "tests/compile/samples/graph-v{}.json"),
        ("A guard's bundle: a zip of JSON and `.npy`", snapshot.VERSION, "tests/guard/bundle-format-{}.zip"),
        ("The compile cache", cache._FORMAT.split()[-1], "tests/runtime/test_cache.py"),
    ]
    rows = []
    for what, version, pattern in formats:
        sample = pattern.format(version)
        rows.append(row(what, str(version), f"[{Path(sample).name}](../{sample})"))
    return "\n".join(["| Format | Version | Sample that the tests read |", "|---|---|---|", *rows])


def current_page():
    page = DOC_PAGE.read_text(encoding="utf-8")
    before, marker, rest = page.partition("<!-- formats: written by tests/test_public_api.py -->\n")
    return before + marker + formats_text() + rest[rest.index("\n<!-- end -->") :]


def test_the_record_is_current():
    """A difference is a change to the public API. Names may be added, but not removed."""
    assert RECORD.read_text(encoding="utf-8") == current_record(), "run: python tests/test_public_api.py"


def test_the_table_of_formats_is_current():
    assert DOC_PAGE.read_text(encoding="utf-8") == current_page(), "run: python tests/test_public_api.py"


def undescribed(entry):
    """The parameters that the docstring leaves out, and those that it describes although they do not exist."""
    section = public_api.sections(entry.doc).get("Parameters", "")
    described = {name.lstrip("*") for names, text in public_api.items(section) for name in names if text}
    return sorted((described ^ {*entry.signature.parameters}) - ({*public_api.PRIVATE_PARAMETERS.values()} & described))


def test_every_public_name_has_a_docstring():
    described = (
        (f"{module}.{entry.names[0]}", entry.doc or entry.home)
        for module, entry in all_entries()
        if entry.signature is not None or "." not in entry.names[0]  # an attribute is described by its class
    )
    assert [name for name, doc in described if not doc] == []


@pytest.mark.parametrize("module", PUBLIC_MODULES)
def test_docstrings_describe_each_parameter(module):
    called = [entry for home, entry in all_entries() if home == module and entry.signature is not None]
    assert {entry.names[0]: undescribed(entry) for entry in called if undescribed(entry)} == {}


@pytest.mark.parametrize(
    "name", "function shared grad scan vmap checkpoint ifelse audit mixed_precision guard.Report".split()
)
def test_the_main_names_have_an_example(name):
    assert ">>> " in public_api.sections(inspect.getdoc(operator.attrgetter(name)(symgraph)))["Examples"]


def test_the_examples_run():
    """tests/tensor/test_docstrings.py runs those of `symgraph.tensor`."""
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE)
    for module, entry in all_entries():
        if not module.startswith("symgraph.tensor"):
            scope = {"np": np, "symgraph": symgraph, "T": T}
            runner.run(doctest.DocTestParser().get_doctest(entry.doc, scope, entry.names[0], None, 0))
    assert runner.tries and not runner.failures


def test_the_references_links_lead_to_files():
    targets = re.findall(r"\]\(([\w./-]+\.\w+)(?:#[\w-]+)?\)", DOC_PAGE.read_text(encoding="utf-8"))
    assert targets and [target for target in targets if not (DOC_PAGE.parent / target).exists()] == []


def test_the_reference_has_every_command_and_option():
    page = DOC_PAGE.read_text(encoding="utf-8")
    (commands,) = (action.choices for action in cli._parser()._actions if action.choices)
    assert set(re.findall(r"^\| `symgraph ([\w-]+)", page, re.MULTILINE)) == set(commands)
    for name, parser in commands.items():
        line = next(line for line in page.splitlines() if line.startswith(f"| `symgraph {name}"))
        options = {option for action in parser._actions for option in action.option_strings} - {"-h", "--help"}
        assert set(re.findall(r"(?<![\w-])--?\w+", line)) == options


def test_public_modules_export_no_private_one():
    reached = {f"symgraph.{name}" for name in symgraph._PACKAGES}
    for module_name in PUBLIC_MODULES:
        reached |= {value.__name__ for value in exports(module_name).values() if inspect.ismodule(value)}
    assert reached <= set(PUBLIC_MODULES)


def test_listed_members_exist():
    everything = {name: value for module in PUBLIC_MODULES for name, value in exports(module).items()}
    everything |= ATTRIBUTE_CLASSES
    for name, members in PUBLIC_MEMBERS.items():
        owner = everything[name] if inspect.isclass(everything[name]) else type(everything[name])
        known = {*dir(owner), *re.findall(r"self\.(\w+)(?:: [^=]+)?(?: =|,)", inspect.getsource(owner))}
        if dataclasses.is_dataclass(owner):
            known |= {field.name for field in dataclasses.fields(owner)}
        assert set(members.split()) <= known, name


@pytest.mark.parametrize(("package", "extra"), [("jax", "jax"), ("torch", "torch"), ("pytensor", "pymc")])
def test_a_front_ends_import_error_asks_for_what_its_extra_does(package, extra):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    (requirement,) = project["optional-dependencies"][extra]
    assert f"pip install '{requirement}'" in (ROOT / "symgraph" / package / "__init__.py").read_text(encoding="utf-8")


def test_editors_see_the_lazy_names():
    source = ast.parse(inspect.getsource(symgraph))
    imported = {alias.name for node in ast.walk(source) if isinstance(node, ast.ImportFrom) for alias in node.names}
    assert set(exports("symgraph")) <= imported


def is_public(dotted):
    parts = dotted.split(".")
    depth = max(n for n in range(1, len(parts) + 1) if ".".join(parts[:n]) in PUBLIC_MODULES)
    return depth == len(parts) or parts[depth] in {*exports(".".join(parts[:depth])), "__version__"}


def teaching_material():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.py")]
    return sorted(page for page in pages if page.name != "architecture.md")  # that one is about the inside


@pytest.mark.parametrize("page", teaching_material(), ids=lambda page: page.name)
def test_the_manual_and_the_examples_use_only_public_names(page):
    text = page.read_text(encoding="utf-8")
    used = set(re.findall(r"(?<![\w/.])symgraph(?:\.\w+)+", text))
    for module, names in re.findall(r"from (symgraph[\w.]*) import ([\w, ]+)", text):
        used |= {f"{module}.{name.split()[0]}" for name in names.split(",")}
    assert sorted(name for name in used if not is_public(name)) == []


if __name__ == "__main__":
    RECORD.write_text(current_record(), encoding="utf-8")
    DOC_PAGE.write_text(current_page(), encoding="utf-8")
