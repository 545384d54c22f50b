"""Run a pipeline on a standalone Spark cluster while its driver, workers and brokers are killed.

Then compare its tables, row for row, with one batch computation in Spark and one in DuckDB.
"""

import argparse
import secrets
import shutil
import sys
import tempfile
import time
from pathlib import Path

from tests.harness.spark_cluster.run import FaultRun


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.harness.spark_cluster", description=__doc__
    )
    parser.add_argument(
        "--times", type=float, default=10, help="the input, in copies of the flights (default: 10)"
    )
    parser.add_argument("--kills", type=int, default=3, help="of each kind of process (default: 3)")
    parser.add_argument("--seed", type=int, help="repeats the order of kills (default: random)")
    arguments = parser.parse_args()
    if not (0.01 <= arguments.times <= 100 and arguments.kills >= 0):
        parser.error("--times is from 0.01 to 100, and --kills from 0 up")
    seed = secrets.randbelow(10**6) if arguments.seed is None else arguments.seed
    folder, began = Path(tempfile.mkdtemp(prefix="newsreel-cluster-")), time.monotonic()

    def say(text):
        print(f"{time.monotonic() - began:4.0f} s  {text}", flush=True)

    say(f"seed {seed}; logs are in {folder} until the run has passed")
    if faults := FaultRun(folder, arguments.times, arguments.kills, seed, say).execute():
        sys.exit("FAILED: " + "; ".join(faults))
    shutil.rmtree(folder)
    say("passed")


main()
