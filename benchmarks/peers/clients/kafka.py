"""confluent-kafka. Every record waits for all in-sync replicas, and none is compressed."""

import contextlib
from collections.abc import Iterator
from typing import Any

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic, OffsetSpec

from benchmarks import flights
from benchmarks.peers.work import Venue
from newsreel.testing import wait_until

THROUGHPUT = {"linger.ms": 20, "batch.size": 1_000_000, "queue.buffering.max.messages": 2_000_000}
LATENCY = {"linger.ms": 0}
BULK_READS = {"max.partition.fetch.bytes": 8 << 20}
# HotSpot compiles a method fully after some 15,000 calls.
_WARMING_REQUESTS = 30_000
_TIMEOUT_SECONDS = 300


@contextlib.contextmanager
def topic(venue: Venue, partitions: int = 1, name: str | None = None) -> Iterator[str]:
    """A topic whose partitions all have leaders. It is deleted afterwards."""
    admin, name = AdminClient({"bootstrap.servers": venue.address}), name or venue.name
    admin.create_topics([NewTopic(name, partitions, venue.replicas)], request_timeout=120)[
        name
    ].result()

    def is_led() -> bool:
        asked = {TopicPartition(name, n): OffsetSpec.latest() for n in range(partitions)}
        with contextlib.suppress(KafkaException):
            return all(answer.result() for answer in admin.list_offsets(asked).values())
        return False

    wait_until(is_led, timeout=180)
    yield name
    admin.delete_topics([name], request_timeout=120)[name].result()


def producer(venue: Venue, tuning: dict[str, Any]) -> Producer:
    """Idempotent, since newsreel's retries never duplicate either."""
    safety = {"acks": "all", "enable.idempotence": True, "socket.nagle.disable": True}
    return Producer({"bootstrap.servers": venue.address, **safety, **tuning})


def consumer(venue: Venue, name: str, partitions: int = 1, **tuning: Any) -> Consumer:
    """Assigned by hand, which spares it the group protocol."""
    settings = {
        "bootstrap.servers": venue.address,
        "group.id": venue.name,
        "enable.auto.commit": False,
        "socket.nagle.disable": True,
        # By default it rests for a second whenever its queue is full.
        "fetch.queue.backoff.ms": 5,
    }
    reader = Consumer(settings | {key.replace("_", "."): value for key, value in tuning.items()})
    assign(reader, name, partitions)
    return reader


def assign(reader: Consumer, name: str, partitions: int) -> None:
    reader.assign([TopicPartition(name, n, OFFSET_BEGINNING) for n in range(partitions)])


def count_records(reader: Consumer, name: str, partitions: int) -> int:
    """Asking also connects it to every partition's leader."""
    ends = (reader.get_watermark_offsets(TopicPartition(name, n))[1] for n in range(partitions))
    return sum(ends)


def warm_up(venue: Venue) -> None:
    """Many small requests, to every broker and with a live reader, so that the JVMs compile."""
    partitions, lines = venue.replicas, flights.lines(venue.scaled(_WARMING_REQUESTS))
    with (
        topic(venue, partitions) as name,
        contextlib.closing(consumer(venue, name, partitions)) as reader,
    ):
        writer = producer(venue, LATENCY | {"batch.num.messages": 1})
        for number, line in enumerate(lines):
            writer.produce(name, line, partition=number % partitions)
        if len(reader.consume(len(lines), _TIMEOUT_SECONDS)) < len(lines):
            raise AssertionError("Kafka did not deliver what was to warm it up")
        writer.flush(_TIMEOUT_SECONDS)
