"""Break a real cluster under load, then check that every promise held. It needs root."""

import argparse
import collections
import math
import secrets
import shutil
import sys
import tempfile
from pathlib import Path

from newsreel.model.errors import NewsreelError
from newsreel.testing import EtcdProcess
from tests.harness.chaos import disks, faults, network
from tests.harness.chaos.run import Run

_SHOWN_PER_RULE = 5


def _duration(text):
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError("give a number, from 0 up")
    return float(text)


def _parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.harness.chaos", description=__doc__)
    parser.add_argument(
        "--minutes",
        type=_duration,
        default=2.0,
        help="how long to inflict faults; every kind comes at least once (default: 2)",
    )
    parser.add_argument(
        "--seed", type=int, help="repeats a run's faults, though not their timing (default: random)"
    )
    parser.add_argument(
        "--only",
        action="append",
        choices=[kind.name for kind in faults.KINDS],
        metavar="FAULT",
        help="inflict only these kinds, of: %(choices)s",
    )
    parser.add_argument(
        "--timeout",
        type=_duration,
        # Far more than recovery takes, so that only being stuck fails, and not a busy machine.
        default=60.0,
        help="the seconds that a recovery may take (default: 60)",
    )
    parser.add_argument(
        "--no-sync",
        action="store_true",
        help="give every journal `sync: false`, to see the run fail after a power cut",
    )
    parser.add_argument("--keep", action="store_true", help="keep the logs of a run that passes")
    return parser.parse_args()


def _report(violations, folder):
    (folder / "violations.txt").write_text("".join(f"{one}\n" for one in violations))
    counts = collections.Counter()
    for violation in violations:
        counts[violation.rule] += 1
        if counts[violation.rule] <= _SHOWN_PER_RULE:
            print(violation)
    print("FAILED:", ", ".join(f"{rule} {count}" for rule, count in counts.items()))
    print(f"Logs, the store, the disks' images and the full list are in {folder}")


def main():
    arguments = _parse_arguments()
    if not network.is_private():
        # If etcd must be fetched, this is the last moment with a network.
        EtcdProcess("unused")._command()
        network.become_private()
    seed = secrets.randbelow(10**6) if arguments.seed is None else arguments.seed
    folder = Path(tempfile.mkdtemp(prefix=f"newsreel-chaos-{seed}-"))
    print(f"seed {seed}, in {folder}", flush=True)
    run = Run(
        folder,
        seed,
        arguments.minutes * 60,
        kinds=[kind for kind in faults.KINDS if not arguments.only or kind.name in arguments.only],
        timeout=arguments.timeout,
        sync=not arguments.no_sync,
    )
    try:
        run.perform()
    except disks.NoDisksError:
        shutil.rmtree(folder)
        raise
    print(run.summary())
    if run.violations:
        _report(run.violations, folder)
        return 1
    if not arguments.keep:
        shutil.rmtree(folder)
    print("PASSED")
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (network.NoNamespacesError, disks.NoDisksError, NewsreelError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
