"""One chaos run: start, load, inflict and heal in rounds, stop, check."""

import collections
import contextlib
import datetime
import random
import subprocess
import sys
import time

from newsreel.client.loop_thread import LoopThread
from newsreel.model.errors import NewsreelError
from tests.harness.chaos import faults
from tests.harness.chaos.checker import Violation, check_journal, check_leftovers, check_survival
from tests.harness.chaos.groups import GroupLoad
from tests.harness.chaos.history import Outcome
from tests.harness.chaos.load import Load
from tests.harness.chaos.network import Network
from tests.harness.chaos.servers import ZONES, Site
from tests.harness.chaos.transactions import TransactionLoad

_LEAST_ACKNOWLEDGED_PER_KIND = 10


class Run:
    """It lasts `seconds`, or until each of the `kinds` was inflicted if that takes longer.

    `timeout` is how many seconds any recovery may take.
    """

    def __init__(self, folder, seed, seconds, *, kinds, timeout, sync):
        self.violations = []
        self._folder = folder
        self._seed = seed
        self._seconds = seconds
        self._kinds = kinds
        self._timeout = timeout
        self._sync = sync
        self._rng = random.Random(seed)
        # More than any journal's replicas, so that there is a spare.
        self._broker_count = self._rng.randint(4, 5)
        self._inflicted = collections.Counter()
        self._replacements = collections.defaultdict(float)
        self._load = self._group = self._transactions = None

    def perform(self):
        with Network() as network, Site(self._folder, network, self.violations) as self._site:
            self._site.build(self._broker_count)
            try:
                self._site.start()
                self._apply_load()
                self._note("stop")
                self._site.stop(together=self._rng.random() < 0.5)
            except (TimeoutError, subprocess.TimeoutExpired, NewsreelError) as error:
                self._note("stuck")
                self.violations.append(Violation("stuck", repr(error)))
                self._check_stuck()
            else:
                self._check()

    def summary(self):
        histories, writers = (self._load.histories, self._load.writers) if self._load else ([], [])
        outcomes = collections.Counter(one.outcome for h in histories for one in h.appends)
        megabytes = sum(history.floor for history in histories) / 1e6
        pause = max((writer.longest_pause for writer in writers), default=0)
        times = (f"{name} {seconds:.1f} s" for name, seconds in self._replacements.items())
        return "\n".join(
            (
                f"seed {self._seed}: {self._broker_count} brokers, {len(histories)} journals",
                f"appends: {_counts(Outcome, outcomes)}; {megabytes:.1f} MB",
                self._group.summary() if self._group else "group: none",
                self._transactions.summary() if self._transactions else "transactions: none",
                f"faults: {_counts((kind.name for kind in self._kinds), self._inflicted)}",
                f"longest time to replace a sick broker and go on: {', '.join(times) or 'none'}",
                f"longest pause of a writer, faults included: {pause:.1f} s",
            )
        )

    def _apply_load(self):
        urls = [broker.url for broker in self._site.brokers]
        self._load = load = Load(urls, ZONES, self._seed, self.violations, sync=self._sync)
        self._group = GroupLoad(urls, self._seed, self.violations)
        self._transactions = TransactionLoad(urls, self._seed, self.violations)
        with contextlib.closing(LoopThread()) as self._thread:
            try:
                self._thread.run(load.start())
                self._thread.run(self._group.start())
                self._thread.run(self._transactions.start())
                self._wait_for_progress()
                deadline = time.monotonic() + self._seconds
                for steps in faults.rounds(self._seed, self._kinds):
                    self._play(steps)
                    if time.monotonic() > deadline and len(self._inflicted) == len(self._kinds):
                        break
                self._note("final reads")
                self._thread.run(load.finish(self._timeout))
                self._thread.run(self._group.finish(self._timeout))
                self._thread.run(self._transactions.finish(self._timeout))
            finally:
                self._thread.run(self._group.close())
                self._thread.run(self._transactions.close())
                self._thread.run(load.close())

    def _play(self, steps):
        site, alone = self._site, len(steps) == 1
        self._prepare_for([step.kind for step in steps])
        began = time.monotonic()
        for step in steps:
            rng = random.Random(step.seed)
            machines = rng.sample(site.machines, len(site.machines))
            self._note(step.kind.name)
            victims = step.kind.inflict(site, machines, rng, alone)
            self._inflicted[step.kind.name] += 1
            self._note(f"  struck {', '.join(one.broker.data.name for one in victims) or 'etcd'}")
            ends = time.monotonic() + step.seconds
            if alone and step.kind.is_replaced:
                self._wait_for_replacement(step.kind, victims[0], began)
            time.sleep(max(0, ends - time.monotonic()))
        if alone and step.kind.fails_over:
            self._wait_for_progress()
        self._note("heal")
        site.heal(self._timeout)
        self._wait_for_progress()
        self._thread.run(self._group.wait_for_progress(self._timeout))
        self._thread.run(self._transactions.wait_for_progress(self._timeout))

    def _prepare_for(self, kinds):
        load, run = self._load, self._thread.run
        run(load.expect_power_cut(any(kind.cuts_power for kind in kinds)))
        self._site.routes = self._wait_for_routes()
        if any(kind.loses_disk for kind in kinds):
            run(load.store_everything())
            run(self._group.store_everything())
            run(self._transactions.store_everything())

    def _wait_for_replacement(self, kind, victim, began):
        self._wait_for_routes(without=victim)
        self._note("replaced")
        self._wait_for_progress()
        seconds = time.monotonic() - began
        self._replacements[kind.name] = max(self._replacements[kind.name], seconds)

    def _wait_for_routes(self, without=None):
        brokers = {one.broker.id for one in self._site.machines if one is not without}
        return self._thread.run(self._load.wait_for_routes(self._timeout, brokers))

    def _wait_for_progress(self):
        last = self._thread.run(self._load.wait_for_progress(self._timeout))
        self._note(f"all clients move, the slowest being {last}")

    def _check_stuck(self):
        site = self._site
        for machine in site.machines:
            machine.kill()
            machine.disk.free()
        self.violations += check_leftovers(filter(lambda log: log.exists(), site.logs), [])
        folders = [site.store, *(one.broker.data for one in site.machines if not one.disk_is_lost)]
        self.violations += check_survival(self._load.histories if self._load else [], folders)

    def _check(self):
        site = self._site
        self.violations += check_leftovers(site.logs, [broker.data for broker in site.brokers])
        least = max(_LEAST_ACKNOWLEDGED_PER_KIND * len(self._kinds), int(self._seconds))
        for history in self._load.histories:
            self.violations += check_journal(history, site.store)
            count = sum(one.outcome == Outcome.ACKNOWLEDGED for one in history.appends)
            if count < least:
                detail = f"{history.journal} acknowledged {count} appends, not {least}"
                self.violations.append(Violation("too little load", detail))

    def _note(self, event):
        """With the time as brokers log it."""
        line = f"{datetime.datetime.now().time().isoformat('milliseconds')} {event}"
        print(line, file=sys.stderr, flush=True)
        with (self._folder / "faults.txt").open("a") as file:
            print(line, file=file)


def _counts(names, counter):
    return ", ".join(f"{name} {counter[name]:,}" for name in names)
