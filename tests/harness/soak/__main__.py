"""Run a mixed workload on a real cluster, then check its results and that nothing kept growing."""

import argparse
import functools
import math
import shutil
import sys
import tempfile
from pathlib import Path

from tests.harness.soak import levels
from tests.harness.soak.run import soak


def _minutes(text):
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError("give a number of minutes above 0")
    return float(text)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.harness.soak", description=__doc__)
    parser.add_argument(
        "--minutes",
        type=_minutes,
        default=60.0,
        help=f"growth is judged in runs of {levels.LEAST_MINUTES} or more (default: 60)",
    )
    parser.add_argument("--no-spark", action="store_true", help="leave the pipeline out")
    parser.add_argument("--keep", action="store_true", help="keep logs and samples after a pass")
    arguments = parser.parse_args()
    say = functools.partial(print, flush=True)
    folder = Path(tempfile.mkdtemp(prefix="newsreel-soak-"))
    say(f"Logs and samples.csv are in {folder}")
    series, problems = soak(folder, arguments.minutes * 60, spark=not arguments.no_spark, say=say)
    trends = [levels.judge(*name, values) for name, values in series.items()]
    say(levels.table(trends))
    if arguments.minutes >= levels.LEAST_MINUTES:
        problems += [f"{one.subject}: {one.measure} grew" for one in trends if one.grew]
    else:
        say(f"Growth does not fail a run of under {levels.LEAST_MINUTES} minutes.")
    if problems:
        say("FAILED", *problems, sep="\n  ")
        return 1
    if not arguments.keep:
        shutil.rmtree(folder)
    say("PASSED")
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
