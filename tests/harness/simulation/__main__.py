"""Runs the simulator over many seeds, and says how often each fault and path came up."""

import argparse
import collections
import sys
import time

from tests.harness.simulation.world import simulate


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.harness.simulation", description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000, help="how many to run")
    parser.add_argument("--first", type=int, default=0, help="the seed to start at")
    arguments = parser.parse_args()
    times, seeds = collections.Counter(), collections.Counter()
    failures = collections.defaultdict(list)
    began = time.process_time()
    for seed in range(arguments.first, arguments.first + arguments.seeds):
        outcome = simulate(seed)
        times.update(outcome.counts)
        seeds.update(outcome.counts.keys())
        if arguments.seeds == 1 or (outcome.check and not failures):
            print(outcome.report(), flush=True)
        elif outcome.check:
            print(f"Seed {seed} FAILED, {outcome.check}: {outcome.detail}", flush=True)
        if outcome.check:
            failures[outcome.check].append(seed)
    print(f"\n{'':44}{'times':>9}{'seeds':>9}")
    for kind in sorted(times):
        print(f"{kind:44}{times[kind]:9}{seeds[kind]:9}")
    each = (time.process_time() - began) / max(1, arguments.seeds) * 1000
    failed = sum(map(len, failures.values()))
    print(f"\n{arguments.seeds} seeds, {failed} failed, {each:.0f} ms of CPU each")
    for check, its_seeds in failures.items():
        print(f"{check}: {len(its_seeds)}, such as {its_seeds[:10]}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
