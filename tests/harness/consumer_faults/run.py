"""Messages go through two chained consumers while processes fail; then all is checked."""

import collections
import contextlib
import itertools
import random
import shutil
import time

import psutil

import newsreel
from newsreel.client.blocking import inner
from newsreel.consumer.coordination.catalog import list_shards
from newsreel.consumer.coordination.keys import keys_through
from newsreel.consumer.queries import QueryError
from newsreel.consumer.recovery.log import LABEL
from newsreel.model.errors import UnavailableError
from newsreel.testing import Cluster, wait_until
from newsreel.testing.consumer import ConsumerProcess
from newsreel.testing.postgres import PostgresServer
from tests.harness.consumer_faults import applications
from tests.harness.consumer_faults.applications import PARTITIONS, add_event, order_file

STAGES = {"First": ("events", "middle"), "Second": ("middle", "results")}
FAULTS = ("kill", "pause", "empty disks", "kill a broker")
MOMENTS = ("consuming", "committing")
_TIMEOUT_SECONDS = 180


class Run:
    """`stores` names the store of each stage. Each of `rounds` has every fault once."""

    def __init__(self, folder, stores, messages, seed, rounds, say=print):
        self.folder = folder
        self.stores = dict(zip(STAGES, stores, strict=True))
        self.messages = messages
        self.rounds = rounds
        self.say = say
        self.random = random.Random(seed)
        self.published = 0
        self.landed = []

    def perform(self):
        """Raises AssertionError if anything differs from the sequential computation."""
        self.began = time.monotonic()
        with contextlib.ExitStack() as stack:
            self._start(stack)
            plan = self._plan()
            self.share = self.messages // (len(plan) + 1)
            for number, step in enumerate(plan):
                self._inflict(*step, goal=(number + 1) * self.share)
            self._publish(self.messages - self.published)
            self._check()

    def _plan(self):
        plan = []
        for number in range(self.rounds):
            for place, fault in enumerate(self.random.sample(FAULTS, len(FAULTS))):
                stage = list(STAGES)[(number + FAULTS.index(fault)) % 2]
                plan.append((fault, stage, MOMENTS[(number + place) % 2]))
        return plan

    def _start(self, stack):
        self.cluster = stack.enter_context(Cluster(self.folder / "cluster"))
        self.client = stack.enter_context(newsreel.connect(self.cluster.url, timeout=120))
        self.keys = keys_through(inner(self.client).aio)
        self.client.apply(
            *(
                newsreel.JournalSpec(f"{table}/part={part:03}", labels={"table": table})
                for table in ("events", "middle", "results")
                for part in range(PARTITIONS)
            )
        )
        self.publisher = stack.enter_context(self.client.publisher("table=events"))
        env = {"FAULTS_FOLDER": str(self.folder), "FAULTS_SLACK_BYTES": str(self.messages // 4)}
        if "Postgres" in self.stores.values():
            env["FAULTS_DSN"] = stack.enter_context(PostgresServer()).dsn
        self.processes = {stage: [] for stage in STAGES}
        for stage, zone in itertools.product(STAGES, "ab"):
            process = ConsumerProcess(
                f"{applications.__file__}:{stage}",
                self.folder / f"{stage}-{zone}",
                broker=self.cluster.url,
                etcd=self.cluster.etcd.url,
                zone=zone,
                env=env | {"FAULTS_STORE": self.stores[stage]},
            )
            self.processes[stage].append(stack.enter_context(process.start(wait=False)))

    def _publish(self, count):
        assert self.published + count <= self.messages, "the messages ran out before the faults"
        users = max(50, self.messages // 50)
        for id in range(self.published, self.published + count):
            key = f"user-{self.random.randrange(users)}"
            self.publisher.publish({"id": id, "key": key, "amount": id % 997}, key)
        self.published += count
        self.publisher.flush()

    def _primaries(self, stage):
        """The URL of each running shard's primary."""
        with contextlib.suppress(UnavailableError):
            shards = inner(self.client).thread.run(list_shards(self.keys, stage))
            return {one.id: one.replicas[0].member.url for one in shards if one.state == "running"}
        return {}

    def _wait_for_primaries(self, stage, among):
        urls = {process.wait_ready().url for process in among}

        def all_running():
            found = self._primaries(stage)
            return len(found) == PARTITIONS and urls >= set(found.values()) and found

        return wait_until(all_running, _TIMEOUT_SECONDS, f"the shards of {stage} to run")

    def _stop_at_work(self, stage, moment):
        """A process that has stopped itself, with a transaction's work done and not finished."""
        for each in STAGES:
            self._wait_for_primaries(each, self.processes[each])
        orders = {one: order_file(self.folder, one.pid, moment) for one in self.processes[stage]}
        while True:
            # Shards may be on their way to a process that was restarted.
            urls = self._wait_for_primaries(stage, self.processes[stage]).values()
            victim = self.random.choice([one for one in orders if one.url in urls])
            self._publish(self.share // 20)
            orders[victim].touch()
            self._publish(self.share // 20)
            with contextlib.suppress(TimeoutError):
                wait_until(lambda: not orders[victim].exists(), 10)  # noqa: B023
            try:
                orders[victim].unlink()
            except FileNotFoundError:
                break
        status = psutil.Process(victim.pid).status
        wait_until(lambda: status() == psutil.STATUS_STOPPED, _TIMEOUT_SECONDS)
        return victim

    def _inflict(self, fault, stage, moment, goal):
        victim = self._stop_at_work(stage, moment)
        [other] = [one for one in self.processes[stage] if one is not victim]
        self.landed.append(fault)
        self._say(f"{fault}, while {stage} is {moment}, after {self.published:,} messages")
        broker = None
        if fault == "kill a broker":
            journal = self.random.choice(self.client.journals(f"table={STAGES[stage][1]}"))
            broker = self.cluster.broker(journal.route[0])
            broker.kill()
            victim.resume()
        elif fault == "kill":
            victim.kill()
        elif fault == "empty disks":
            for process in (victim, other):
                process.kill()
                shutil.rmtree(process.folder, ignore_errors=True)
                process.start(wait=False)
        self._publish(max(0, goal - self.published) // 2)
        if fault in ("kill", "pause"):
            self._wait_for_primaries(stage, [other])
            victim.resume() if fault == "pause" else victim.start(wait=False)
        self._publish(max(0, goal - self.published))
        if broker is not None:
            broker.start()

    def _state(self, stage):
        """Once the stage has consumed all of its input."""
        state = {}

        def ask(shard):
            with contextlib.suppress(QueryError):
                return [self.processes[stage][0].query("/state", shard=shard, after="head")]

        for shard in self._wait_for_primaries(stage, self.processes[stage]):
            [part] = wait_until(lambda: ask(shard), _TIMEOUT_SECONDS)  # noqa: B023
            assert not state.keys() & part.keys(), f"two shards of {stage} have one key"
            state |= part
        return state

    def _read(self, table):
        """A key's messages are all in one journal, so their order here is that of consuming."""
        return [message.value for message in self.client.subscribe(f"table={table}", follow=False)]

    def _check(self):
        states = {stage: self._state(stage) for stage in STAGES}
        self._say("all is consumed")
        inputs = self._read("events")
        assert sorted(one["id"] for one in inputs) == list(range(self.messages))
        redone = 0
        for stage, (_, table) in STAGES.items():
            outputs = self._read(table)
            compare(stage, inputs, outputs, states[stage])
            inputs = outputs
            tally = (self.folder / f"consumed-{table}").read_text().split()
            redone += sum(map(int, tally)) - self.messages
        assert redone > 0, "no fault undid any work"
        if logs := self.client.journals(LABEL):
            self._say(f"{sum(log.first > 0 for log in logs)} of {len(logs)} logs were pruned")
        self._say(f"{len(self.landed)} faults undid the work on {redone:,} messages; all is equal")

    def _say(self, text):
        self.say(f"{time.monotonic() - self.began:5.0f} s  {text}")


def compare(stage, inputs, outputs, state):
    """Check a stage's output and final state against a plain loop over its input."""
    expected_state, expected = collections.defaultdict(int), {}
    for event in inputs:
        key = event["key"]
        expected_state[key], expected[event["id"]] = add_event(expected_state[key], event)
    for output in outputs:
        wanted = expected.pop(output["id"], None)
        assert wanted is not None, f"{stage} published {output} twice"
        assert output == wanted, f"{stage} published {output}, not {wanted}"
    assert not expected, f"{stage} never published {len(expected)} messages"
    wrong = [key for key in {*state, *expected_state} if state.get(key) != expected_state.get(key)]
    assert not wrong, f"{stage} has the wrong state for {len(wrong)} keys, such as {wrong[0]}"
