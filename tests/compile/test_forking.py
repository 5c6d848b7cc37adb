"""A process may fork whatever its other threads are doing in symgraph."""

import os
import re
from pathlib import Path

import pytest

import symgraph

SCRIPT = """
    import gc, os, signal, sys, threading, warnings
    import numpy as np
    import symgraph, symgraph.tensor as T

    warnings.filterwarnings("error", "symgraph is running on NumPy")
    reached, child_ended = threading.Event(), threading.Event()

    def stop_once(frame, event, argument):
        if frame.f_code.co_name == {name!r} and frame.f_code.co_filename.endswith({file!r}):
            sys.settrace(None)
            reached.set()
            child_ended.wait({patience})

    def work(functions=[]):
        if not functions:
            x = T.dvector("x")
            functions.append(symgraph.function([x], (x * x).sum()))
        return functions[0](np.ones(5))

    results = []
    thread = threading.Thread(target=lambda: (sys.settrace(stop_once), results.append(work())))
    thread.start()
    assert reached.wait(60)
    if (child := os.fork()) == 0:
        signal.alarm(60)
        sys.exit(0 if work() == 5 and gc.isenabled() else 1)
    status = os.waitpid(child, 0)[1]
    child_ended.set()
    thread.join()
    assert status == 0 and results == [5], (status, results)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(
    "file, name, patience",
    [
        ("rewrites/engine.py", "rewrite", 90),
        ("loops/schedule.py", "<module>", 0.5),  # the fork waits for an import
        ("loops/values.py", "walk", 90),
        ("c/toolchain.py", "build", 90),
    ],
    ids=["rewriting", "importing", "lowering", "compiling"],
)
def test_a_fork_in_the_middle_of_a_first_call(run_python, tmp_path, file, name, patience):
    flags = "device=cpu" + (f",base_compiledir={tmp_path / 'cache'}" if name == "build" else "")
    run_python(SCRIPT.format(file=file, name=name, patience=patience), flags)


def test_every_lock_is_one_that_survives_a_fork():
    unsafe = re.compile(r"\b(R?Lock|Condition|Semaphore)\(\)|functools(\.| import .*)cached_property|\bfcntl\b")
    sources = Path(symgraph.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if unsafe.search(path.read_text(encoding="utf-8"))] == ["forking.py"]
