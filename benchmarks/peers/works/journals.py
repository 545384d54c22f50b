"""Flight records published to 1,000 journals, Kafka partitions or NATS streams at once.

One client deals them out in turn, with a call for each and the same JSON, and is timed until the
last is acknowledged. newsreel and Kafka may have 100,000 in flight, which is librdkafka's default;
nats-py keeps its own 4,000, and gets a tenth of the records. The logs are made once, off the clock.
After each round every one is read back and compared.

At three replicas NATS has one stream of 1,000 subjects, in place of 1,000 Raft groups.
"""

import asyncio
import contextlib
import functools
import gc
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
import uvloop

from benchmarks import flights
from benchmarks.peers.lasting import lasting
from benchmarks.peers.work import OURS, Contender, Goal, Measure, Samples, Venue, Work

_JOURNALS = 1000
_IN_FLIGHT = 100_000
_RECORDS_EACH = 500
_NATS_RECORDS_EACH = 50
# A prime number, so that no journal gets the same flight twice.
_DIFFERENT = 20_011
_TIMEOUT_SECONDS = 120

_Round = Callable[[Venue], Samples]
_Setting = Callable[[Venue], contextlib.AbstractContextManager[_Round]]
_rounds: dict[_Setting, _Round] = {}


def _trial(setting: _Setting, venue: Venue) -> Samples:
    if setting not in _rounds:
        _rounds[setting] = lasting(setting(venue))
    return _rounds[setting](venue)


@functools.cache
def _records() -> list[dict[str, Any]]:
    records = flights.records(_DIFFERENT)
    # The collector should not walk the inputs on anybody's time.
    gc.freeze()
    return records


def _dealt(places: Sequence[Any], each: int) -> Iterator[tuple[Any, dict[str, Any]]]:
    endless = zip(itertools.cycle(places), itertools.cycle(_records()))
    return itertools.islice(endless, each * _JOURNALS)


def _check(held: Sequence[bytes | bytearray], each: int) -> None:
    lines = list(itertools.islice(itertools.cycle(flights.lines(_DIFFERENT)), each * _JOURNALS))
    if any(held[number] != b"".join(lines[number::_JOURNALS]) for number in range(_JOURNALS)):
        raise AssertionError("a log does not hold what was acknowledged")


@contextlib.contextmanager
def _newsreel(first: Venue) -> Iterator[_Round]:
    import newsreel.aio
    from benchmarks.peers.clients.newsreel import remove_journals, spec
    from newsreel.formats.keys.mapping import partition_of

    names = [f"{first.name}/part={number:03}" for number in range(_JOURNALS)]
    key_of = {partition_of(key, names): key for key in range(100 * _JOURNALS)}
    keys = [key_of[number] for number in range(_JOURNALS)]
    buffer_bytes = _IN_FLIGHT * sum(map(len, flights.lines(_DIFFERENT))) // _DIFFERENT

    async def play(venue: Venue) -> Samples:
        each = venue.scaled(_RECORDS_EACH)
        async with newsreel.aio.connect(venue.address, timeout=_TIMEOUT_SECONDS) as client:
            await client.apply(*(spec(first, name, in_table=True) for name in names))
            heads = await asyncio.gather(*(client.append(name, b"") for name in names))
            async with client.publisher(f"table={first.name}", buffer_bytes=buffer_bytes) as out:
                work, publish = _dealt(keys, each), out.publish
                with venue.meter() as meter:
                    for key, record in work:
                        await publish(record, key)
                    await out.flush()
            reads = (client.read(name, head.end) for name, head in zip(names, heads, strict=True))
            _check([b"".join([chunk.data async for chunk in read]) for read in reads], each)
        return {"rate": meter.rate(each * _JOURNALS)}

    yield lambda venue: uvloop.run(play(venue))
    remove_journals(first)


@contextlib.contextmanager
def _kafka(first: Venue) -> Iterator[_Round]:
    from benchmarks.peers.clients import kafka

    failures: list[object] = []
    tuning = kafka.THROUGHPUT | {
        # Each partition's batch is a request of its own. This was the best from 20 to 500.
        "linger.ms": 250,
        "queue.buffering.max.messages": _IN_FLIGHT,
        "delivery.report.only.error": True,
        "on_delivery": lambda error, _: failures.append(error),
    }

    def play(venue: Venue) -> Samples:
        each = venue.scaled(_RECORDS_EACH)
        work = _dealt(range(_JOURNALS), each)
        produce, encode = producer.produce, msgspec.json.Encoder().encode
        with venue.meter() as meter:
            for partition, record in work:
                while True:
                    try:
                        produce(topic, encode(record), None, partition)
                        break
                    except BufferError:
                        producer.poll(0.002)
            if producer.flush(_TIMEOUT_SECONDS) or failures:
                raise AssertionError(f"Kafka did not acknowledge all: {failures[:3]}")
        held, left = [bytearray() for _ in range(_JOURNALS)], each * _JOURNALS
        consumer.resume(consumer.assignment())
        while left and (messages := consumer.consume(min(left, 10_000), _TIMEOUT_SECONDS)):
            left -= len(messages)
            for message in messages:
                held[message.partition()] += message.value() + b"\n"
        # It must fetch nothing while anybody is timed.
        consumer.pause(consumer.assignment())
        _check(held, each)
        return {"rate": meter.rate(each * _JOURNALS)}

    with kafka.topic(first, _JOURNALS) as topic:
        producer = kafka.producer(first, tuning)
        with contextlib.closing(kafka.consumer(first, topic, _JOURNALS)) as consumer:
            consumer.pause(consumer.assignment())
            yield play


@contextlib.contextmanager
def _nats(first: Venue) -> Iterator[_Round]:
    from nats.js.api import ConsumerConfig, DeliverPolicy

    from benchmarks.peers.clients import nats

    subjects = [f"{first.name}.{number}" for number in range(_JOURNALS)]
    streams = {first.name: f"{first.name}.*"}
    if first.replicas == 1:
        streams = {subject.replace(".", "-"): subject for subject in subjects}

    async def create() -> str:
        async with await nats.connect(first.address) as connection:
            jetstream = connection.jetstream(timeout=nats.TIMEOUT_SECONDS)
            return [await nats.add_stream(jetstream, first, *one) for one in streams.items()][-1]

    async def play(venue: Venue) -> Samples:
        each, encode = venue.scaled(_NATS_RECORDS_EACH), msgspec.json.Encoder().encode
        async with await nats.connect(leader) as connection:
            jetstream = connection.jetstream(timeout=nats.TIMEOUT_SECONDS)
            work, publish = _dealt(subjects, each), jetstream.publish_async
            with venue.meter() as meter:
                sent = [await publish(subject, encode(record)) for subject, record in work]
                acknowledgements = [await one for one in sent]
            held = {subject: bytearray() for subject in subjects}
            for (stream, subject), start in zip(streams.items(), acknowledgements, strict=False):
                config = ConsumerConfig(
                    deliver_policy=DeliverPolicy.BY_START_SEQUENCE, opt_start_seq=start.seq
                )
                reader = await jetstream.subscribe(
                    subject, stream=stream, config=config, ordered_consumer=True
                )
                for _ in range(len(sent) // len(streams)):
                    message = await reader.next_msg(nats.TIMEOUT_SECONDS)
                    held[message.subject] += message.data + b"\n"
                await reader.unsubscribe()
        _check(list(held.values()), each)
        return {"rate": meter.rate(len(sent))}

    async def delete() -> None:
        async with await nats.connect(first.address) as connection:
            for stream in streams:
                await connection.jetstream(timeout=nats.TIMEOUT_SECONDS).delete_stream(stream)

    leader = uvloop.run(create())
    yield lambda venue: uvloop.run(play(venue))
    uvloop.run(delete())


WORK = Work(
    measures=(Measure("rate", "Records published to 1,000 journals at once", "records/s"),),
    contenders=(
        Contender(OURS, "newsreel", functools.partial(_trial, _newsreel)),
        Contender("Kafka", "kafka", functools.partial(_trial, _kafka)),
        Contender("NATS", "nats", functools.partial(_trial, _nats)),
    ),
    goals=(Goal("rate", "Kafka", 1), Goal("rate", "NATS", 1)),
    rounds=3,
)
