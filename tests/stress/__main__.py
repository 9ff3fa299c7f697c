"""Runs eight processes on one small store while everything goes wrong: see docs/guarantees.md."""

import argparse
import random
import signal
import sys

from tests.stress import site

parser = argparse.ArgumentParser(prog="python -m tests.stress", description=__doc__)
parser.add_argument("--minutes", type=float, default=1)
parser.add_argument("--seed", type=int, default=random.getrandbits(32), help="orders the faults")
parser.add_argument("--valkey", action="store_true", help="use a real server as the remote")
options = parser.parse_args()
if not options.minutes > 0:
    parser.error("--minutes must be above zero")
site.restart_with_own_mounts()

from tests.stress.run import Run  # noqa: E402 - imports torch, which is too slow to do twice
from tests.stress.summary import progress, summary  # noqa: E402

signal.signal(signal.SIGTERM, signal.default_int_handler)
with site.prepared(valkey=options.valkey) as place:
    print(f"Seed {options.seed}", flush=True)
    if not place.filler:
        print("The disk will not fill, since this machine allows no user namespace.", flush=True)
    run = Run(place, options.seed)
    run.play(options.minutes * 60, lambda run: print(progress(run), flush=True))
print("", *summary(run), sep="\n")
sys.exit(run.failed)
