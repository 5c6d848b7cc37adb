"""Everything that explaining a call needs, and the bundle: the file that carries it to another machine."""

from __future__ import annotations

import json
import math
import os
import tempfile
import time
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from symgraph.graph import Graph
from symgraph.graph.serial import from_data, to_data
from symgraph.guard.hosts import HostLog
from symgraph.guard.journals import Reading
from symgraph.guard.naming import Names
from symgraph.guard.subject import GuardOptions

FORMAT = "symgraph guard bundle"
VERSION = 1
_MANIFEST = "manifest.json"
_NO_TIME = 0.5  # seconds


class BundleError(ValueError):
    """A file is not a bundle, is damaged, or comes from a newer symgraph."""


@dataclass(frozen=True)
class Evidence:
    function: str  # such as "function 'train'"
    context: Sequence[tuple[str, int]]  # the files and lines of the callers of the code that compiled it
    call_number: int
    graph: Graph  # stabilised, with StandIns for its host steps
    with_epsilons: Graph | None  # the same under epsilon=auto, if that changes anything
    arguments: Sequence[np.ndarray]  # with the state, as they were before the call
    hosts: HostLog
    options: GuardOptions
    names: Names
    output_labels: Sequence[str]
    updates: Mapping[int, int]
    histories: Mapping[int, Sequence[Reading]]  # by the position of the shared variable
    # By when, on the performance counter, the user should have the report. Replays that it can do without must fit.
    deadline: float = math.inf

    def has_time(self, seconds: float) -> bool:
        return seconds < _NO_TIME or time.perf_counter() + seconds < self.deadline


def save(path: str | os.PathLike[str], evidence: Evidence, report: Mapping[str, Any]) -> None:
    """Write a zip of one JSON manifest and .npy arrays. The file appears whole or not at all, readable by its owner."""
    arrays: list[np.ndarray] = []

    def stored(group: Sequence[np.ndarray]) -> list[int]:
        arrays.extend(group)
        return list(range(len(arrays) - len(group), len(arrays)))

    def stored_graph(graph: Graph) -> dict[str, Any]:
        data, constants = to_data(graph)
        return {"data": data, "arrays": stored(constants)}

    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "function": evidence.function,
        "context": evidence.context,
        "call_number": evidence.call_number,
        "graph": stored_graph(evidence.graph),
        "with_epsilons": evidence.with_epsilons and stored_graph(evidence.with_epsilons),
        "arguments": stored(evidence.arguments),
        "host_results": [[stored(results) for results in runs] for runs in evidence.hosts.runs],
        "options": asdict(replace(evidence.options, dump="")),
        "input_names": evidence.names.given,
        "first_shared": evidence.names.first_shared,
        "output_labels": list(evidence.output_labels),
        "updates": list(evidence.updates.items()),
        "histories": list(evidence.histories.items()),
        "report": report,
    }
    descriptor, draft = tempfile.mkstemp(".part", dir=os.path.dirname(os.path.abspath(path)))
    try:
        with os.fdopen(descriptor, "wb") as file, zipfile.ZipFile(file, "w") as bundle:
            bundle.writestr(_MANIFEST, json.dumps(manifest), zipfile.ZIP_DEFLATED)
            for number, array in enumerate(arrays):
                with bundle.open(f"{number}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
        os.replace(draft, path)
    except BaseException:
        os.unlink(draft)
        raise


def load(path: str | os.PathLike[str]) -> tuple[Evidence, dict[str, Any]]:
    """The evidence in a bundle, and the report that was saved with it."""
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as bundle:
                return _read(bundle)
        except BundleError as error:
            raise BundleError(f"{os.fspath(path)} {error}") from None
        except _DAMAGE as error:
            problem = f"{type(error).__name__}: {error}"
            raise BundleError(f"{os.fspath(path)} is damaged, or is not a guard bundle ({problem:.200}).") from error


_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, NotImplementedError, RuntimeError, MemoryError),
    *(LookupError, TypeError, ValueError, AttributeError, SyntaxError),
)


def _read(bundle: zipfile.ZipFile) -> tuple[Evidence, dict[str, Any]]:
    manifest = json.loads(bundle.read(_MANIFEST))
    if manifest["format"] != FORMAT:
        raise BundleError("is not a guard bundle.")
    if manifest["version"] != VERSION:
        version = f"{manifest['version']!r:.20}"
        raise BundleError(f"is in bundle format {version}, and this symgraph reads format {VERSION}. Use a newer one.")

    def array(number: int) -> np.ndarray:
        with bundle.open(f"{number:d}.npy") as member:
            result = np.lib.format.read_array(member, allow_pickle=False)
            member.read()  # the checksum is verified at the end
            return result

    def graph(entry: Mapping[str, Any]) -> Graph:
        return from_data(entry["data"], [array(number) for number in entry["arrays"]])

    main, hosts = graph(manifest["graph"]), HostLog()
    hosts.runs = [[[array(number) for number in results] for results in runs] for runs in manifest["host_results"]]
    given = zip(main.inputs, manifest["arguments"], manifest["input_names"], strict=True)
    evidence = Evidence(
        function=str(manifest["function"]),
        context=[(str(filename), int(line)) for filename, line in manifest["context"]],
        call_number=int(manifest["call_number"]),
        graph=main,
        with_epsilons=manifest["with_epsilons"] and graph(manifest["with_epsilons"]),
        arguments=[variable.type.filter(array(number)) for variable, number, _ in given],
        hosts=hosts,
        options=GuardOptions(**manifest["options"]),
        names=Names(manifest["input_names"], int(manifest["first_shared"])),
        output_labels=[str(text) for text, _ in zip(manifest["output_labels"], main.outputs, strict=True)],
        updates={int(output): int(position) for output, position in manifest["updates"]},
        histories={
            int(p): [Reading(str(f), int(c), float(m)) for f, c, m in rows] for p, rows in manifest["histories"]
        },
    )
    if not all(0 <= o < len(main.outputs) and 0 <= i < len(main.inputs) for o, i in evidence.updates.items()):
        raise IndexError("an update names no output or no input")
    return evidence, dict(manifest["report"])
