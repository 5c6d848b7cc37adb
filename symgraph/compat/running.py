"""`symgraph run`: a Theano program, run as `python` would run it."""

from __future__ import annotations

import argparse
import builtins
import io
import os
import sys
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType

from symgraph import config
from symgraph.compat import libraries, pymc3, restoring
from symgraph.compat.modules import install
from symgraph.compat.patches import Patches

_MACHINERY = (__file__, os.path.join(os.path.dirname(__file__), "python2", ""), "<frozen importlib")


def run_command(args: argparse.Namespace) -> int:
    """Run `args.script` with `args.arguments`, and return the exit status. A `SystemExit` passes through."""
    if not os.path.isfile(args.script):
        print(f"symgraph run: there is no file {args.script!r}.", file=sys.stderr)
        return 2
    if args.unbuffered:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(write_through=True, line_buffering=True)
    install()
    with Patches() as patches:
        restoring.restore_all(patches)
        libraries.restore_on_import(patches)
        pymc3.restore_on_import(patches)
        try:
            _run(args.script, args.arguments or (), args.python2, patches)
        except Exception as error:
            if not args.python2:
                _suggest_python2(error)
            _name_device_setting(error)
            error.__traceback__ = _without_our_frames(error.__traceback__)
            sys.excepthook(type(error), error, error.__traceback__)
            return 1
        finally:
            if args.ends_process:
                patches.pop_all()  # the program's threads and exit handlers have yet to finish
    return 0


def _run(script: str, arguments: Sequence[str], python2: bool, patches: Patches) -> None:
    path = os.path.abspath(script)
    # The first entry is the folder of our own command, or with `python -m` the current one.
    inherited = sys.path if sys.flags.safe_path else sys.path[1:]
    loader = SourceFileLoader("__main__", path)
    if python2:
        from symgraph.compat.python2 import Python2Loader, enable

        enable(patches, inherited)
        loader = Python2Loader("__main__", path)
    main = ModuleType("__main__")
    vars(main).update(__file__=path, __loader__=loader, __builtins__=builtins)
    patches.set(sys, "argv", [script, *arguments])
    patches.set(sys, "path", [os.path.dirname(os.path.realpath(path)), *inherited])
    patches.set_item(sys.modules, "__main__", main)
    if python2:
        loader.exec_module(main)
    else:
        exec(loader.source_to_code(loader.get_data(path), path), vars(main))


def _without_our_frames(entry: TracebackType | None) -> TracebackType | None:
    """The traceback that `python` would show: it has no frames of the importer or of translated operators."""
    kept = []
    while entry is not None:
        if not entry.tb_frame.f_code.co_filename.startswith(_MACHINERY):
            kept.append(entry)
        entry = entry.tb_next
    for outer, inner in zip(kept, [*kept[1:], None], strict=False):
        outer.tb_next = inner
    return kept[0] if kept else None


def _name_device_setting(error: Exception) -> None:
    """An old `.theanorc` often asks for a GPU, and its owner has forgotten the file."""
    if type(error).__name__ == "CudaUnavailableError" and (source := config.source("device")):
        error.add_note(f"The device was set in {source}. To override a file, use SYMGRAPH_FLAGS=device=cpu.")


def _suggest_python2(error: Exception) -> None:
    from symgraph.compat.python2.symptoms import looks_like_python2

    if looks_like_python2(error):
        error.add_note("This looks like Python 2. To translate it as it runs, use: symgraph run --python2 SCRIPT")
