"""Flight records published and read from Python, keyed by tail number over four partitions.

Both sides send the same JSON, made and parsed by msgspec, and compress nothing. Publishing is
timed until the last record is acknowledged. Reading starts connected, with nothing fetched,
and is timed until the last record is a dict. The reader keeps no record: it sums two columns, and
the count and the sums must match what was published.

Kafka is read twice: by `poll`, a call for each record, and by `consume`, a call for many.
Arrow batches become the same JSON lines, with a schema, and are parsed into all 19 columns.
"""

import contextlib
import functools
import gc
import itertools
from collections.abc import Iterator
from typing import Any

import msgspec

import newsreel
from benchmarks import flights
from benchmarks.peers.clients.newsreel import remove_journals, spec
from benchmarks.peers.work import OURS, Contender, Goal, Measure, Samples, Venue, Work
from newsreel.tables.names import journal_name

_PARTITIONS = 4
_KEY = "tailnum"
# So many different flights are published over and over, which keeps the inputs small in memory.
_DIFFERENT = 50_000
_REPEATS = 8
_KAFKA_BATCH = 500
_TIMEOUT_SECONDS = 120

_ARROW = f"{OURS}, Arrow"

Totals = tuple[int, int, int]


def on_newsreel(venue: Venue, *, sync: bool = False) -> Samples:
    records, repeats = _records(), venue.scaled(_REPEATS)
    with newsreel.connect(venue.address) as client, _table(client, venue, None, sync) as selector:
        with client.publisher(selector) as publisher, venue.meter() as publishing:
            publish = publisher.publish
            for _ in range(repeats):
                for record in records:
                    publish(record, record[_KEY])
            publisher.flush()
        count = miles = numbers = 0
        with venue.meter() as reading:
            for message in client.subscribe(selector, follow=False):
                record = message.value
                count += 1
                miles += record["distance"]
                numbers += record["flight"]
    _check((count, miles, numbers), repeats)
    return {"publish": publishing.rate(count), "read": reading.rate(count)}


def _ours_in_arrow(venue: Venue) -> Samples:
    import pyarrow as pa
    import pyarrow.compute as pc

    from newsreel.formats.arrow.codec import from_arrow_schema

    batch, repeats = pa.RecordBatch.from_pylist(_records()), venue.scaled(_REPEATS)
    schema = from_arrow_schema(batch.schema)
    with newsreel.connect(venue.address) as client, _table(client, venue, schema) as selector:
        with client.publisher(selector) as publisher, venue.meter() as publishing:
            for _ in range(repeats):
                publisher.publish_batch(batch, _KEY)
            publisher.flush()
        count = miles = numbers = 0
        with venue.meter() as reading:
            for rows in client.subscribe(selector, follow=False).arrow():
                count += rows.num_rows
                miles += pc.sum(rows["distance"]).as_py()
                numbers += pc.sum(rows["flight"]).as_py()
    _check((count, miles, numbers), repeats)
    return {"publish_arrow": publishing.rate(count), "read_arrow": reading.rate(count)}


@contextlib.contextmanager
def _table(client: Any, venue: Venue, schema: Any, sync: bool = False) -> Iterator[str]:
    """Its journals have leaders, as a Kafka topic has before its clock starts."""
    names = [journal_name(venue.name, number) for number in range(_PARTITIONS)]
    specs = (spec(venue, name, sync=sync, in_table=True) for name in names)
    client.apply(*(msgspec.structs.replace(one, schema=schema) for one in specs))
    for name in names:
        client.append(name, b"")
    yield f"table={venue.name}"
    remove_journals(venue)


def _kafka(venue: Venue) -> Samples:
    from benchmarks.peers.clients import kafka

    records, repeats = _records(), venue.scaled(_REPEATS)
    count, failures = len(records) * repeats, []
    reports = {"delivery.report.only.error": True, "on_delivery": lambda e, _: failures.append(e)}
    with kafka.topic(venue, _PARTITIONS) as topic:
        producer = kafka.producer(venue, kafka.THROUGHPUT | reports)
        with kafka.topic(venue, _PARTITIONS, f"{topic}-first") as first:
            # Off the clock, it connects and waits for its producer id.
            for partition in range(_PARTITIONS):
                producer.produce(first, b"", partition=partition)
            producer.flush(_TIMEOUT_SECONDS)
        producer.list_topics(topic)
        with venue.meter() as publishing:
            produce, encode = producer.produce, msgspec.json.Encoder().encode
            for _ in range(repeats):
                for record in records:
                    produce(topic, encode(record), record[_KEY])
            unacknowledged = producer.flush(_TIMEOUT_SECONDS)
        if unacknowledged or failures:
            raise RuntimeError(f"Kafka left {unacknowledged} records waiting: {failures[:3]}")
        del producer, produce
        samples = {"publish": publishing.rate(count)}
        for measure, read in (("read", _poll), ("consume", _consume)):
            consumer = kafka.consumer(venue, topic, 0, **kafka.BULK_READS)
            if (held := kafka.count_records(consumer, topic, _PARTITIONS)) != count:
                raise RuntimeError(f"Kafka holds {held} records, but acknowledged {count}")
            with venue.meter() as reading:
                kafka.assign(consumer, topic, _PARTITIONS)
                totals = read(consumer, count)
            consumer.close()
            _check(totals, repeats)
            samples[measure] = reading.rate(count)
    return samples


def _poll(consumer: Any, expected: int) -> Totals:
    poll, decode = consumer.poll, msgspec.json.Decoder().decode
    count = miles = numbers = 0
    for _ in itertools.repeat(None, expected):
        record = decode(poll(_TIMEOUT_SECONDS).value())
        count += 1
        miles += record["distance"]
        numbers += record["flight"]
    return count, miles, numbers


def _consume(consumer: Any, expected: int) -> Totals:
    decode = msgspec.json.Decoder().decode
    count = miles = numbers = 0
    for _ in range(expected // _KAFKA_BATCH):
        for message in consumer.consume(_KAFKA_BATCH, _TIMEOUT_SECONDS):
            record = decode(message.value())
            count += 1
            miles += record["distance"]
            numbers += record["flight"]
    return count, miles, numbers


@functools.cache
def _records() -> list[dict[str, Any]]:
    records = flights.records(_DIFFERENT)
    for record in records:
        # With no key, each side would choose a partition by its own rule.
        record[_KEY] = record[_KEY] or ""
    # The collector should not walk the inputs on anybody's time.
    gc.freeze()
    return records


def _check(totals: Totals, repeats: int) -> None:
    records = _records()
    sums = (sum(record[column] for record in records) for column in ("distance", "flight"))
    expected = tuple(repeats * total for total in (len(records), *sums))
    if totals != expected:
        raise RuntimeError(f"read a count and sums of {totals}, but published {expected}")


WORK = Work(
    measures=(
        Measure("publish", "Records published from Python, one call each", "records/s"),
        Measure("read", "Records read into Python, one call each", "records/s"),
        Measure("consume", "Records read into Python by Kafka's batch call", "records/s"),
        Measure("publish_arrow", "Records published in Arrow batches", "records/s"),
        Measure("read_arrow", "Records read in Arrow batches", "records/s"),
    ),
    contenders=(
        Contender(OURS, "newsreel", on_newsreel),
        Contender(_ARROW, "newsreel", _ours_in_arrow),
        Contender("Kafka", "kafka", _kafka),
    ),
    goals=(
        Goal("publish", "Kafka", 1.5, headline=True),
        Goal("read", "Kafka", 1.5, rival="Kafka's poll", headline=True),
        Goal(
            "read", "Kafka", 1.5, peers_measure="consume", rival="Kafka's batch call", headline=True
        ),
        Goal("publish_arrow", "Kafka", 3, _ARROW, peers_measure="publish"),
        Goal("read_arrow", "Kafka", 3, _ARROW, peers_measure="read", rival="Kafka's poll"),
    ),
)
