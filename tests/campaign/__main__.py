"""Runs a part of the differential campaign, and shrinks what fails. From the repository's root:

PYTHONPATH=tests python -m campaign rewrites --graphs 1000
"""

import argparse
import faulthandler
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter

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


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--graphs", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seconds", type=float, default=np.inf, help="start no more graphs after this long")
    parser.add_argument("--patience", type=float, default=300, help="exit if one function takes this many seconds")
    parser.add_argument("--progress", action="store_true", help="print each seed and the counts so far")
    parser.add_argument("--no-shrink", action="store_true", help="save the compiles that shrinking takes")
    parser.add_argument("--isolate", action="store_true", help="give each temporary its own allocation")
    options = parser.parse_args()
    warnings.filterwarnings("error", "symgraph is running on NumPy")
    warnings.filterwarnings("ignore", ".*(heading for an overflow|runs? on (the host|NumPy))")
    if options.isolate:
        isolate_temporaries()
    (part, batch), tally = PARTS[options.part], Counter(graphs=0, failures=0)
    deadline, end = time.monotonic() + options.seconds, options.first + options.graphs
    with tempfile.TemporaryDirectory() as config.base_compiledir:
        for first in range(options.first, end, batch):
            if time.monotonic() > deadline:
                break
            seeds = range(first, min(first + batch, end))
            faulthandler.dump_traceback_later(options.patience, exit=True)
            if options.progress:
                print(f"at seed {first}: {summary(tally)}", flush=True)
            tally["graphs"] += len(seeds)
            if message := failure(part, seeds, STEPS, tally):
                tally["failures"] += 1
                seeds, steps, message = (seeds, STEPS, message) if options.no_shrink else shrink(part, seeds, message)
                print(f"FAILED {options.part}, seeds {list(seeds)}, steps {list(steps)}: {message}\n", flush=True)
    print(f"{options.part} from seed {options.first}: {summary(tally)}")
    return 1 if tally["failures"] else 0


if __name__ == "__main__":
    sys.exit(main())
