"""One soak: start everything, sample it under load, and compare every result at the end."""

import collections
import contextlib
import csv
import time

from newsreel.consumer import QueryError
from newsreel.testing import wait_until
from tests.harness.soak import gauges
from tests.harness.soak.load import Load, Tally
from tests.harness.soak.servers import Site

_SAMPLES = 360
_LEAST_PAUSE_SECONDS = 2
_TIMEOUT_SECONDS = 240


def soak(folder, seconds, *, spark, say):
    """The samples of each series, and what went wrong."""
    with Site(folder) as site:
        site.start(spark=spark)
        say("All is running.")
        with Load(site) as load:
            series = _watch(site, load, seconds)
            load.stop_writing()
            problems = _mishaps(site, load) or _wrong_results(site, load)
    events = sum(events for events, _ in load.published.values())
    say(f"{events:,} events;", ", ".join(f"{job} {n:,}" for job, n in sorted(load.rounds.items())))
    return series, problems


def _watch(site, load, seconds):
    series = collections.defaultdict(list)
    began = time.monotonic()
    with (site.folder / "samples.csv").open("w", buffering=1, newline="") as file:
        samples = csv.writer(file)
        samples.writerow(("second", "subject", "measure", "value"))
        while (elapsed := time.monotonic() - began) < seconds and not _mishaps(site, load):
            for name, value in gauges.sample(site).items():
                series[name].append(value)
                samples.writerow((round(elapsed), *name, value))
            time.sleep(max(seconds / _SAMPLES, _LEAST_PAUSE_SECONDS))
    return series


def _mishaps(site, load):
    ended = [name for name, process in site.processes().items() if not process.running]
    return [*load.failures, *(f"{name} ended" for name in ended)]


def _wrong_results(site, load):
    results = {"the subscription": lambda: load.tailed}
    for name, processes in site.consumers.items():
        results[name] = lambda process=processes[0]: _state(process)
    if site.pipeline:
        results["the pipeline"] = lambda: load.computed
    problems = []
    for name, result in results.items():
        try:
            wait_until(lambda result=result: result() == load.published, _TIMEOUT_SECONDS)
        except TimeoutError:
            found = result()
            wrong = [key for key, tally in load.published.items() if found.get(key) != tally]
            problems.append(f"{name} has the wrong count or sum for {len(wrong)} keys")
    return [*load.failures, *problems]


def _state(process):
    tally = Tally()
    with contextlib.suppress(QueryError):
        for shard in process.query("/tally", shard="*", after="head").values():
            for key, (events, total) in shard.items():
                tally.add(key, total, events)
    return tally
