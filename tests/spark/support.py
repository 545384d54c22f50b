"""Driving the source's readers as Spark does, with no JVM."""

import json
import pickle

from pyspark.sql.types import StructType

from newsreel.client.blocking import inner
from newsreel.client.tables import find_table
from newsreel.formats import uuids
from newsreel.messages.blocking import Publisher
from newsreel.messages.options import PublishOptions
from newsreel.model.spec import Change
from newsreel.model.table_changes import Alteration
from newsreel.spark.options import SourceOptions
from newsreel.spark.source.readers import BatchReader, StreamReader, load
from newsreel.tables.altering import alter
from newsreel.tables.making import ensure_table
from tests.support.journals import append_unchecked

WRONG_KEYS = {
    "AWS_ACCESS_KEY_ID": "nobody",
    "AWS_SECRET_ACCESS_KEY": "nothing",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def make_table(client, name, schema=None, **settings):
    """The names of the journals of a new table, by default with one column `id`."""
    return ensure_table(client, name, schema or {"id": "bigint"}, **settings).journal_names


def alter_table(client, name, partitions=None, **change):
    """The names of its journals afterwards."""
    table = find_table(client, name)
    plan = lambda _: Alteration(**change)  # noqa: E731
    return inner(client).call(alter, table, plan, partitions).journal_names


def remake(client, name, schema=None, **settings):
    client.apply(*(Change(one, None) for one in find_table(client, name).journal_names))
    return make_table(client, name, schema, **settings)


def publish(client, name, rows):
    with Publisher(client, f"table={name}", PublishOptions()) as publisher:
        for row in rows:
            publisher.publish(row)


def store(client, journal, *appends):
    """Make a stored file of each append, whether or not it fits."""
    for data in appends:
        append_unchecked(client, journal, data)
        client.flush(journal)
    return client.fragments(journal)


def lines(ids):
    return b"".join(b'{"id":%d}\n' % id for id in ids)


def stamped(producer, clock, flags, id=None):
    record = {"_uuid": uuids.to_text(uuids.build(producer, clock, flags))}
    if flags != uuids.ACK_TXN:
        record["id"] = id
    return json.dumps(record, separators=(",", ":")).encode() + b"\n"


def ids(rows):
    return sorted(row["id"] for row in rows)


def without_ids(offset):
    """A stream's offset as version 1 had it, but for the Spark that is to read it."""
    return {"version": 1, "journals": offset["journals"], "spark": offset["spark"]}


def _reader(kind, client, table, options):
    options = dict(options)
    chosen = options.pop("columns", None)
    parsed = SourceOptions.parse({"table": table, **options}, client.url)
    loaded, columns = load(parsed)
    if chosen:
        return kind(parsed, StructType([columns[name] for name in chosen]), None)
    return kind(parsed, columns, loaded)


def batch_reader(client, table, **options):
    return _reader(BatchReader, client, table, options)


def run_tasks(reader, tasks):
    batches = (batch for task in tasks for batch in reader.read(pickle.loads(pickle.dumps(task))))
    return [row for batch in batches for row in batch.to_pylist()]


def read_table(client, table, **options):
    reader = batch_reader(client, table, **options)
    return run_tasks(reader, reader.partitions())


class Stream:
    """A streaming query, whose offsets pass through JSON as they do in a checkpoint."""

    def __init__(self, client, table, **options):
        self._arguments = (StreamReader, client, table, options)
        self.restart()
        self.previous = self.offset = self.reader.initialOffset()

    def restart(self):
        self.reader = _reader(*self._arguments)

    def next_batch(self):
        """Its rows; None if there is nothing new."""
        end = self.reader.latestOffset(self.offset, self.reader.getDefaultReadLimit())
        if json.dumps(end) == json.dumps(self.offset):
            return None
        self.previous, self.offset = self.offset, json.loads(json.dumps(end))
        return self.last_batch()

    def last_batch(self):
        return run_tasks(self.reader, self.reader.partitions(self.previous, self.offset))

    def drain(self):
        return [row for batch in iter(self.next_batch, None) for row in batch]
