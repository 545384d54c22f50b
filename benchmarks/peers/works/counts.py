"""A count of flights by aircraft, in a durable store and exactly once.

One partition holds the flights beforehand, as JSON. One process parses each, adds one to its
aircraft's count, and publishes that count. The clock runs from the first flight that the
application sees, so without start-up and joining, until the last count is committed. Then a
read-committed reader checks every count.

Quix Streams has its default serializer (orjson), its RocksDB without fsync, a changelog, large
producer batches, and its default commit interval of 5 s; it is told to commit after the last
flight. newsreel has `sync: false` on its tables and its recovery log, as Kafka does not sync. It
commits every second, by default. Its applications touch the store once for each flight, as the
manual's do.
"""

import collections
import contextlib
import functools
import hashlib
import json
import subprocess
import sys
import time
import venv
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from benchmarks import flights
from benchmarks.peers import counters
from benchmarks.peers.work import OURS, Contender, Goal, Measure, Samples, Venue, Work
from newsreel.programs.tools import cache_folder
from newsreel.testing import ServerProcess

FLIGHTS = 100_000
_PROGRAMS = Path(counters.__file__).parent
_REQUIREMENTS = _PROGRAMS / "quix-requirements.txt"
_QUIX = "Quix Streams"
_TIMEOUT_SECONDS = 300


def prepare() -> None:
    _quix_python()


def _quix_python() -> Path:
    pins = hashlib.sha256(_REQUIREMENTS.read_bytes() + sys.version.encode()).hexdigest()
    home = cache_folder() / "environments" / f"quixstreams-{pins[:12]}"
    python = home / "bin" / "python"
    if not (complete := home / ".complete").exists():
        print(f"Installing Quix Streams into {home}, once.", file=sys.stderr)
        venv.create(home, clear=True, symlinks=True, with_pip=True)
        install = [python, "-m", "pip", "install", "--quiet", "--requirement", _REQUIREMENTS]
        subprocess.run(install, stdout=sys.stderr, check=True)
        complete.touch()
    return python


class _Aircraft(msgspec.Struct):
    tailnum: str | None


@functools.cache
def _keyed_flights(count: int) -> list[tuple[str, bytes]]:
    """Those few that name no aircraft are left out."""
    decode = msgspec.json.Decoder(_Aircraft).decode
    return [(key, line) for line in flights.lines(count) if (key := decode(line).tailnum)]


def _check(keyed: list[tuple[str, bytes]], output: Iterable[Any]) -> None:
    totals: collections.Counter[str] = collections.Counter()
    for (tailnum, _), found in zip(keyed, output, strict=True):
        totals[tailnum] += 1
        if found != {"tailnum": tailnum, "flights": totals[tailnum]}:
            raise AssertionError(f"flight {totals[tailnum]} of {tailnum} was counted as {found}")


def _wait_for(condition: Callable[[], object], counter: ServerProcess) -> None:
    """It looks often enough to start and stop a clock."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not condition():
        if not counter.running or time.monotonic() > deadline:
            raise AssertionError(f"the count went no further:\n{counter.output()}")
        time.sleep(0.005)


def on_newsreel(application: str, venue: Venue) -> Samples:
    import newsreel
    from benchmarks.peers.clients.newsreel import remove_journals
    from newsreel.consumer.recovery.log import new_log_spec
    from newsreel.consumer.spec import ShardSpec, default_id, log_name
    from newsreel.tables.making import ensure_table
    from newsreel.testing.consumer import ConsumerProcess

    keyed, name = _keyed_flights(venue.scaled(FLIGHTS)), venue.name
    counter = ConsumerProcess(
        f"{_PROGRAMS / 'on_newsreel.py'}:{application}",
        venue.folder / "state",
        broker=venue.address,
        env={"COUNTS_NAME": name, "COUNTS_FOLDER": str(venue.folder)},
    )
    plan = newsreel.FragmentSpec(compression_codec=newsreel.Codec.NONE)
    with newsreel.connect(venue.address) as client:
        [source] = ensure_table(client, name, None, fragment=plan, sync=False).journal_names
        ensure_table(client, f"{name}-counts", None, fragment=plan, sync=False)
        # The consumer would make the same recovery log, but synced.
        log = log_name(ShardSpec(default_id(source, ())), name)
        client.apply(msgspec.structs.replace(new_log_spec(log), sync=False))
        for first in range(0, len(keyed), 1000):
            client.append(source, b"".join(line for _, line in keyed[first : first + 1000]))
        with counter.start(wait=False):
            _wait_for((venue.folder / "began").exists, counter)
            with venue.meter() as meter:
                counter.wait_ready().query("/debug/stat", after="head", timeout=100)
        with client.subscribe(f"table={name}-counts", follow=False) as output:
            _check(keyed, (message.value for message in output))
        if not client.head(log).offset:
            raise AssertionError(f"the consumer did not use {log}, so its recovery log was synced")
    remove_journals(venue)
    return {"count": meter.rate(len(keyed))}


class _QuixProcess(ServerProcess):
    def __init__(self, venue: Venue, **settings: Any) -> None:
        super().__init__(venue.folder / "quix.log")
        where = {"broker": venue.address, "name": venue.name, "folder": str(venue.folder)}
        self._settings = json.dumps(where | settings)

    def _command(self) -> list[str]:
        return [str(_quix_python()), str(_PROGRAMS / "on_quix.py"), self._settings]

    def is_ready(self) -> bool:
        return True


def on_quix(venue: Venue) -> Samples:
    from confluent_kafka import IsolationLevel, TopicPartition
    from confluent_kafka.admin import AdminClient, OffsetSpec

    from benchmarks.peers.clients import kafka

    keyed = _keyed_flights(venue.scaled(FLIGHTS))
    admin = AdminClient({"bootstrap.servers": venue.address})
    tuning = kafka.THROUGHPUT | {"socket.nagle.disable": True}
    with kafka.topic(venue) as source, kafka.topic(venue, name=f"{source}-counts") as output:

        def committed_end() -> int:
            asked = {TopicPartition(output, 0): OffsetSpec.latest()}
            answers = admin.list_offsets(asked, isolation_level=IsolationLevel.READ_COMMITTED)
            return sum(answer.result().offset for answer in answers.values())

        def committed() -> Iterator[Any]:
            with contextlib.closing(kafka.consumer(venue, output)) as reader:
                while reader.position([TopicPartition(output, 0)])[0].offset < end - 1:
                    yield from (json.loads(each.value()) for each in reader.consume(10_000, 0.05))

        producer = kafka.producer(venue, kafka.THROUGHPUT)
        for tailnum, line in keyed:
            producer.produce(source, line, tailnum)
        producer.flush()
        with _QuixProcess(venue, flights=len(keyed), producer=tuning) as counter:
            _wait_for((venue.folder / "began").exists, counter)
            with venue.meter() as meter:
                _wait_for((venue.folder / "ended").exists, counter)
                _wait_for(lambda: committed_end() > len(keyed), counter)
        end = committed_end()
        _check(keyed, committed())
    changelogs = [name for name in admin.list_topics().topics if f"changelog__{source}" in name]
    [deletion] = admin.delete_topics(changelogs).values()
    deletion.result()
    return {"count": meter.rate(len(keyed))}


WORK = Work(
    measures=(Measure("count", "Keyed count with durable state, exactly once", "records/s"),),
    contenders=(
        Contender(OURS, "newsreel", functools.partial(on_newsreel, "InRocksDB")),
        Contender(f"{OURS}, SQLite", "newsreel", functools.partial(on_newsreel, "InSQLite")),
        Contender(_QUIX, "kafka", on_quix),
    ),
    goals=(Goal("count", _QUIX, 3, headline=True),),
    rounds=3,
)
