"""Dead letters of ingest and consumers. tests/spark/pipeline/test_quality.py has pipelines'."""

import pytest

from newsreel.consumer import Application, JSONFile
from newsreel.ingest import ingest
from newsreel.tables.dead_letters import MAX_KEPT_BYTES, SCHEMA, dead_letter
from newsreel.tables.making import ensure_table
from newsreel.testing import Runner
from tests.support.journals import append_unchecked

# The columns that release 0.1.0 wrote. Its consumers made tables with no schema.
OF_INGEST = {"table_name": "string", "file": "string", "line": "bigint"}
OF_INGEST |= dict.fromkeys(["column_name", "reason", "record"], "string")
OF_CONSUMERS = {"shard": "string", "journal": "string", "offset": "bigint"}
OF_CONSUMERS |= dict.fromkeys(["reason", "record"], "string")


def letters(client, name):
    with client.subscribe(f"table={name}_dead", follow=False) as subscription:
        rows = [row for batch in subscription.arrow() for row in batch.to_pylist()]
    return [{key: value for key, value in row.items() if value is not None} for row in rows]


def earlier_table(client, name, schema, row, **options):
    table = ensure_table(client, f"{name}_dead", schema, **options)
    with client.publisher(table.selector) as publisher:
        publisher.publish(row)


def ingest_a_bad_row(client, name, folder):
    (path := folder / "in.csv").write_text("a,b\n1,x\n2,y\n3,z,z\n4,w\n")
    assert ingest(client, path, name, bad_rows=f"{name}_dead").set_aside == 1
    return {"table_name": name, "file": str(path), "line": 4, "column_name": "3", "record": "3,z,z"}


def consume_a_bad_record(client, name):
    class Idle(Application):
        store, sources, dead_letters = JSONFile(), f"table={name}_in", f"table={name}_dead"

        def consume(self, shard, messages):
            pass

    Idle.name = name
    [journal] = ensure_table(client, f"{name}_in", None).journal_names
    append_unchecked(client, journal, b"{}\n\xff\n")
    with Runner(Idle, client.url) as runner:
        runner.catch_up()
    return {"shard": f"{name}_in/part-000", "journal": journal, "offset": 3, "record": "\\xff\n"}


def test_a_consumer_and_ingest_share_a_table(client, name, tmp_path):
    first = consume_a_bad_record(client, name) | {"record_bytes": b"\xff\n"}
    assert client.journal(f"{name}_dead/part=000").spec.schema == SCHEMA
    second = ingest_a_bad_row(client, name, tmp_path)
    found = letters(client, name)
    assert "does not decode" in found[0].pop("reason")
    assert "3 fields" in found[1].pop("reason")
    assert found == [first, second]


@pytest.mark.parametrize("framing", ["jsonl", "avro"])
def test_ingest_adds_to_a_table_of_the_first_release(client, name, tmp_path, framing):
    old = {"table_name": "t", "file": "f", "line": 1, "column_name": "c", "reason": "r"}
    earlier_table(client, name, OF_INGEST, old, content_type=framing)
    new = ingest_a_bad_row(client, name, tmp_path)
    found = letters(client, name)
    assert "3 fields" in found[1].pop("reason")
    assert found == [old, new]


@pytest.mark.parametrize("schema", [None, OF_CONSUMERS], ids=["no schema", "its owner's"])
def test_a_consumer_adds_to_a_table_of_the_first_release(client, name, schema):
    old = {"shard": "s", "journal": "j", "offset": 0, "reason": "r", "record": "{"}
    earlier_table(client, name, schema, old)
    new = consume_a_bad_record(client, name) | ({} if schema else {"record_bytes": "/wo="})
    found = letters(client, name)
    assert "does not decode" in found[1].pop("reason")
    assert found == [old, new]


def test_a_long_record_is_cut_between_characters_unless_it_is_a_file_s():
    record = "€".encode() * MAX_KEPT_BYTES
    assert dead_letter("r", record) == {"reason": "r", "record": "€" * (MAX_KEPT_BYTES // 3)}
    assert dead_letter("r", record, file="f")["record"].encode() == record
