"""The `symgraph` command. Each subcommand imports what it needs when it runs."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import symgraph

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    args.ends_process = argv is None
    if args.handler is None:
        parser.print_help(sys.stderr)
        return 2
    return int(args.handler(args))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="symgraph", description="A symbolic graph compiler that explains NaNs.")
    parser.add_argument("--version", action="version", version=f"symgraph {symgraph.__version__}")
    parser.set_defaults(handler=None)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    run = commands.add_parser("run", help="run a Theano program on symgraph")
    run.add_argument("--python2", action="store_true", help="translate the script and its local imports from Python 2")
    run.add_argument("-u", dest="unbuffered", action="store_true", help="write each line at once, as `python -u` does")
    run.add_argument("script")
    run.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script").required = False
    run.set_defaults(handler=_run)

    replay = commands.add_parser("replay", help="reproduce the guard's report from a saved bundle")
    replay.add_argument("file")
    replay.add_argument("--html", metavar="PAGE", help="also write the report as one self-contained web page")
    replay.set_defaults(handler=_replay)

    doctor = commands.add_parser("doctor", help="check the compiler, the GPU, the cache and the flags")
    doctor.set_defaults(handler=_doctor)

    install = commands.add_parser("install-cuda", help="install PyCUDA and NVRTC for device=cuda, with no CUDA toolkit")
    install.add_argument("--cuda", type=int, choices=(12, 13), help="the major version; by default, the driver's")
    install.set_defaults(handler=_install_cuda)

    cache = commands.add_parser("cache", help="show or clear the compile cache")
    cache.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    cache.add_argument("--clear", action="store_true", help="the same as `clear`")
    cache.set_defaults(handler=_cache)
    return parser


def _run(args: argparse.Namespace) -> int:
    return symgraph.compat.run_command(args)


def _replay(args: argparse.Namespace) -> int:
    return symgraph.guard.replay_command(args)


def _doctor(args: argparse.Namespace) -> int:
    from symgraph.cli.doctor import examine

    return examine()


def _install_cuda(args: argparse.Namespace) -> int:
    from symgraph.cli.install_cuda import install

    return install(args.cuda)


def _cache(args: argparse.Namespace) -> int:
    from symgraph.backends import cache
    from symgraph.cli.doctor import cache_section

    if args.clear or args.action == "clear":
        print(f"Removed {cache.clear()} entries.")
    print(cache_section())
    return 0
