"""No change of type alters a stored value."""

import contextlib
import decimal
import functools
import random

import pytest
from msgspec.structs import replace

from newsreel import InvalidInputError
from newsreel.client.blocking import inner
from newsreel.client.tables import find_table
from newsreel.formats import uuids
from newsreel.messages.inference import schema_of
from newsreel.tables.making import ensure_table
from newsreel.tables.operations import alter_table
from newsreel.tables.stored_rows import RowCheck
from tests.support.journals import append_unchecked

LONG = 2**53 + 1


def publish(client, name, *rows):
    with client.publisher(f"table={name}") as publisher:
        for row in rows:
            publisher.publish(row)


def column(client, name):
    messages = client.subscribe(f"table={name}", follow=False, exact=True)
    return [message.value["v"] for message in messages]


def by_alter(client, name, schema):
    change = "widen" if client.table(name).schema else "add"
    client.alter_table(name, **{change: schema})


def by_spec(client, name, schema):
    [first, *_] = client.journals(f"table={name}")
    [applied] = client.apply(replace(first.spec, schema=schema))
    assert applied.outcome == "updated"


WAYS = pytest.mark.parametrize("change", [by_alter, by_spec, ensure_table])


@WAYS
@pytest.mark.parametrize("framing", ["jsonl", "csv"])
def test_a_double_takes_a_bigints_place_only_if_it_rounds_nothing(client, name, change, framing):
    for table, value in ((name, -LONG), (f"{name}_small", 2**53)):
        client.create_table(table, schema={"v": "bigint"}, partitions=2, framing=framing)
        publish(client, table, {"v": value})
    with pytest.raises(InvalidInputError, match=f"{-LONG} at offset 0 of '{name}/.*decimal"):
        change(client, name, {"v": "double"})
    assert client.table(name).schema == {"v": "bigint"}
    change(client, name, {"v": "decimal(38,10)"})
    assert column(client, name) == [decimal.Decimal(-LONG)]
    change(client, f"{name}_small", {"v": "double"})
    record = find_table(client, f"{name}_small").record
    assert (record.schema, record.paused) == ({"v": "double"}, False)
    assert column(client, f"{name}_small") == [2**53]


@pytest.mark.parametrize(
    ("kind", "value", "rounds"),
    [
        ("array<%s>", [1, None, LONG], True),
        ("map<string,%s>", {"k": LONG}, True),
        ("struct<a:array<%s>,b:bigint>", {"a": [LONG]}, True),
        ("struct<a:array<%s>,b:bigint,c:double>", {"a": [1], "b": LONG, "c": 1e30}, False),
    ],
)
def test_nested_and_renamed_values_are_checked(client, name, kind, value, rounds):
    client.create_table(name, schema={"old": kind % "bigint"})
    publish(client, name, {"old": value})
    client.alter_table(name, rename={"old": "v"})
    with pytest.raises(InvalidInputError, match=str(LONG)) if rounds else contextlib.nullcontext():
        client.alter_table(name, widen={"v": kind % "double"})
    assert client.table(name).schema == {"v": kind % ("bigint" if rounds else "double")}


def test_a_row_that_may_yet_commit_is_checked_and_a_bad_record_is_not(client, name):
    [journal] = client.create_table(name, schema={"v": "bigint"}).journals
    append_unchecked(client, journal, b'oops\n{"v":%d}\n' % 10**400)
    uuid = uuids.Producer().next(uuids.CONTINUE_TXN)
    client.append(journal, find_table(client, name).framing().encode({"v": LONG}, uuid))
    with pytest.raises(InvalidInputError, match=f"{LONG} at offset 413"):
        client.alter_table(name, widen={"v": "double"})


def test_a_row_that_lands_during_the_check_is_checked_too(client, name, monkeypatch):
    [journal] = client.create_table(name, schema={"v": "bigint"}).journals
    begin = RowCheck.begin

    async def then_append(self, *arguments):
        await begin(self, *arguments)
        await self._client.append(journal, b'{"v":%d}\n' % LONG)

    monkeypatch.setattr(RowCheck, "begin", then_append)
    with pytest.raises(InvalidInputError, match=str(LONG)):
        client.alter_table(name, widen={"v": "double"})
    assert not find_table(client, name).record.paused


@WAYS
def test_a_first_schema_must_fit_the_rows(client, name, change):
    [journal] = client.create_table(name).journals
    client.append(journal, b'{"v":0.1,"w":%d}\n' % LONG)
    with client.publisher(f"table={name}") as publisher, publisher.transaction():
        publisher.publish({"v": 0.123456789012})
    for schema, complaint in [
        ({"v": "double"}, "no column 'w'"),
        ({"v": "double", "w": "string"}, "takes string"),
        ({"v": "double", "w": "double"}, f"would round.* {LONG}"),
        ({"v": "float", "w": "bigint"}, "would round 0.123456789012"),
    ]:
        with pytest.raises(InvalidInputError, match=complaint):
            change(client, name, schema)
        assert client.table(name).schema is None
    change(client, name, {"v": "double", "w": "bigint"})
    assert client.table(name).schema == {"v": "double", "w": "bigint"}
    assert not find_table(client, name).record.paused


def test_the_schema_that_is_inferred_from_rows_fits_them(client, name):
    choose = random.Random(1).choice
    values = ["1", "0.1", "1e22", "1.50", "-0.0", "1e-7", "NaN", '"NaN"', "null", "true", '"x"']
    values += [str(LONG), "1" * 30, "0.12345678901234567890", "1e400", "0.30000000000000004"]
    shapes = ["%s", "[%s]", '{"a":%s}']
    kinds = [(choose(shapes), [choose(values), choose(values)]) for _ in range(200)]
    [journal] = client.create_table(name).journals
    for row in range(2):
        fields = (f'"c{n}":{shape % pair[row]}' for n, (shape, pair) in enumerate(kinds))
        append_unchecked(client, journal, f"{{{','.join(fields)}}}\n".encode())
    schema = schema_of(client, find_table(client, name))
    assert client.alter_table(name, add=schema).schema == schema
    assert {"double", "json", "array<double>"} <= set(schema.values())


def test_a_first_schema_for_csv_must_fit_the_rows(client, name):
    [journal] = client.create_table(name, framing="csv").journals
    client.append(journal, b"1,x\n")
    for schema in ({"v": "int"}, {"v": "int", "w": "int"}):
        with pytest.raises(InvalidInputError, match="offset 0"):
            client.alter_table(name, add=schema)
    client.alter_table(name, add={"v": "int", "w": "string"})
    assert column(client, name) == [1]


def test_a_dry_run_refuses_a_type_that_would_move_a_key(client, name):
    client.create_table(name, schema={"v": "float"}, key="v", partitions=2)
    widen = functools.partial(inner(client).call, alter_table, name, widen={"v": "double"})
    widen(dry_run=True)
    publish(client, name, {"v": 0.1})
    with pytest.raises(InvalidInputError, match="'v'"):
        widen(dry_run=True)


def test_a_spec_that_is_refused_widens_nothing(client, name):
    made = client.create_table(name, schema={"v": "bigint", "w": "int"})
    publish(client, name, {"v": 1})
    spec = client.journal(made.journals[0]).spec
    with pytest.raises(InvalidInputError, match="cannot be removed"):
        client.apply(replace(spec, schema={"v": "double"}))
    [trial] = client.apply(replace(spec, schema={"v": "double", "w": "int"}), dry_run=True)
    assert (trial.outcome, client.table(name)) == ("updated", made)
