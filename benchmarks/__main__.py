"""Runs the named benchmarks, or all of them, one after another."""

import subprocess
import sys

NAMES = ("failover", "allocator", "messages", "records", "ingest", "lake", "spark", "consumers")

chosen = sys.argv[1:] or NAMES
if unknown := set(chosen) - set(NAMES):
    sys.exit(f"error: no benchmark is called {min(unknown)!r}. Choose from {', '.join(NAMES)}.")
for name in chosen:
    print(f"\n## {name}\n", flush=True)
    # A process each, so that one's imports and garbage do not weigh on the next.
    if status := subprocess.call([sys.executable, "-m", f"benchmarks.{name}"]):
        sys.exit(status)
