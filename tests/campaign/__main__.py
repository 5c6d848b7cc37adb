"""Runs parts of the differential campaign, and shrinks what fails. From the repository's root:

PYTHONPATH=tests python -m campaign rewrites --graphs 1000
"""

import argparse
import faulthandler
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter, deque
from multiprocessing.connection import wait

import numpy as np
from campaign.parts import PARTS
from campaign.programs import STEPS
from campaign.sanitizing import isolate_temporaries

from symgraph import config


def failure(part, seeds, steps, tally=None):
    try:
        with np.errstate(all="ignore"):
            part(seeds, steps, Counter() if tally is None else tally)
    except AssertionError as error:
        return str(error)
    except Exception:
        return traceback.format_exc(limit=-4)
    return None


def shrink(part, seeds, message):
    """Fewer seeds and then fewer steps that still fail, and how."""
    steps = list(STEPS)
    while len(seeds) > 1:
        halves = seeds[: len(seeds) // 2], seeds[len(seeds) // 2 :]
        smaller = next(((half, found) for half in halves if (found := failure(part, half, steps))), None)
        if smaller is None:
            return seeds, steps, message
        seeds, message = smaller
    for step in reversed(STEPS):
        fewer = [kept for kept in steps if kept != step]
        if found := failure(part, seeds, fewer):
            steps, message = fewer, found
    return seeds, steps, message


def summary(tally):
    return ", ".join(f"{count} {what}" for what, count in tally.items())


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    sizes = ", ".join(f"{name} {graphs}" for name, (_, _, graphs) in PARTS.items())
    parser.add_argument("parts", nargs="+", choices=[*PARTS, "all"])
    parser.add_argument("--graphs", type=int, help=f"for each part; by default {sizes}")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes to use")
    parser.add_argument("--seconds", type=float, default=np.inf, help="start no more graphs after this long")
    parser.add_argument("--patience", type=float, default=300, help="a function that takes this many seconds fails")
    parser.add_argument("--progress", action="store_true", help="print each seed and the counts so far")
    parser.add_argument("--no-shrink", action="store_true", help="save the compiles that shrinking takes")
    parser.add_argument("--isolate", action="store_true", help="give each temporary its own allocation")
    return parser.parse_args()


def work(connection, name, options, folder):
    """In a process of its own: judge each batch of seeds that arrives, and send back the counts and any failure."""
    warnings.filterwarnings("error", "symgraph is running on NumPy")
    warnings.filterwarnings("ignore", ".*(heading for an overflow|runs? on (the host|NumPy))")
    faulthandler.enable()
    if options.isolate:
        isolate_temporaries()
    config.base_compiledir, part = folder, PARTS[name][0]
    while seeds := connection.recv():
        faulthandler.dump_traceback_later(options.patience, exit=True)
        tally, start, steps = Counter(), sum(os.times()[:4]), STEPS
        message = failure(part, seeds, steps, tally)
        seconds = sum(os.times()[:4]) - start
        if message and not options.no_shrink:
            seeds, steps, message = shrink(part, seeds, message)
        faulthandler.cancel_dump_traceback_later()
        connection.send((tally, seconds, message and f"seeds {list(seeds)}, steps {list(steps)}: {message}"))


def run_part(name, options, folder):
    """The number of failures. A process that crashes or hangs is one, and another takes its place."""
    _, batch, graphs = PARTS[name]
    end = options.first + (graphs if options.graphs is None else options.graphs)
    pending = deque(range(first, min(first + batch, end)) for first in range(options.first, end, batch))
    tally, seconds, deadline = Counter(graphs=0, failures=0), 0.0, time.monotonic() + options.seconds
    context, idle, busy = multiprocessing.get_context("fork"), [], {}
    while busy or (pending and time.monotonic() < deadline):
        while pending and len(busy) < options.jobs and time.monotonic() < deadline:
            if not idle:
                ours, theirs = context.Pipe()
                context.Process(target=work, args=(theirs, name, options, folder), daemon=True).start()
                theirs.close()
                idle.append(ours)
            connection, seeds = idle.pop(), pending.popleft()
            if options.progress:
                print(f"at seed {seeds[0]}: {summary(tally)}", flush=True)
            connection.send(seeds)
            busy[connection] = seeds
        for connection in wait(busy) if busy else ():
            seeds = busy.pop(connection)
            try:
                counts, spent, message = connection.recv()
                idle.append(connection)
            except (EOFError, ConnectionError):
                counts, spent, message = {}, 0, f"seeds {list(seeds)}: the process crashed or hung"
            tally.update(counts, graphs=len(seeds), failures=int(bool(message)))
            seconds += spent
            if message:
                print(f"FAILED {name}, {message}\n", flush=True)
    for connection in idle:
        connection.send(None)
    cost = f"{1000 * seconds / max(tally['graphs'], 1):.0f} ms of CPU for each graph"
    print(f"{name} from seed {options.first}: {summary(tally)}, {cost}", flush=True)
    return tally["failures"]


def main():
    options = parse()
    with tempfile.TemporaryDirectory() as folder:
        failures = [run_part(name, options, folder) for name in (PARTS if "all" in options.parts else options.parts)]
    return 1 if any(failures) else 0


if __name__ == "__main__":
    sys.exit(main())
