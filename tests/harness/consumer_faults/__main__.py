"""Send messages through two chained consumers while processes fail, and check every result."""

import argparse
import functools
import secrets
import shutil
import sys
import tempfile
from pathlib import Path

from tests.harness.consumer_faults.applications import STORES
from tests.harness.consumer_faults.run import Run


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.harness.consumer_faults", description=__doc__
    )
    parser.add_argument("--store", action="append", choices=STORES, help="default: each in turn")
    parser.add_argument("--messages", type=int, default=1_000_000, help="default: a million")
    parser.add_argument("--rounds", type=int, default=2, help="of all four faults (default: 2)")
    parser.add_argument("--seed", type=int, help="repeats input and faults, though not timing")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.messages < 10_000 * arguments.rounds:
        parser.error("give at least one round, and 10,000 messages for each")
    seed = secrets.randbelow(10**6) if arguments.seed is None else arguments.seed
    say = functools.partial(print, flush=True)
    for store in arguments.store or STORES:
        folder = Path(tempfile.mkdtemp(prefix=f"newsreel-consumers-{seed}-"))
        say(f"{store}, seed {seed}; logs stay in {folder} if it fails")
        Run(folder, [store, store], arguments.messages, seed, arguments.rounds, say).perform()
        shutil.rmtree(folder)
    say("PASSED")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
