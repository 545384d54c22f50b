"""A `latest-per` table gives one row for each key, or refuses."""

import random

import pytest

from newsreel.model.errors import InvalidInputError
from newsreel.model.spec import JournalSpec
from newsreel.spark.source import latest
from newsreel.tables.latest import latest_label
from tests.spark.support import (
    alter_table,
    batch_reader,
    make_table,
    publish,
    read_table,
    run_tasks,
)
from tests.support.journals import append_unchecked

COLUMNS = {"id": "bigint", "v": "int"}


def versions(client, name, **options):
    return sorted((row["id"], row["v"]) for row in read_table(client, name, **options))


def rows(ids, v):
    return b"".join(b'{"id":%d,"v":%d}\n' % (id, v) for id in ids)


@pytest.mark.parametrize("seed", range(3))
def test_growth_keeps_the_latest_row_of_each_key(client, name, seed):
    rng, model, partitions = random.Random(seed), {}, 1
    make_table(client, name, COLUMNS, key="id", labels=latest_label(["id"]))
    for v in range(6):
        updates = dict.fromkeys(rng.sample(range(30), 12), v)
        publish(client, name, ({"id": id, "v": v} for id in updates))
        model |= updates
        alter_table(client, name, partitions := partitions + rng.randrange(2) + (v == 1))
        assert versions(client, name) == sorted(model.items())
    assert len(batch_reader(client, name, taskBytes="100").partitions()) == partitions
    assert versions(client, name, taskBytes="100") == sorted(model.items())


def test_a_table_that_never_grew_has_a_task_that_reads_only_each_journal(client, name, monkeypatch):
    journals = make_table(
        client, name, COLUMNS, key="id", partitions=3, labels=latest_label(["id"])
    )
    publish(client, name, ({"id": n % 20, "v": n // 20} for n in range(40)))
    monkeypatch.setattr(latest, "BlockIndex", None)
    reader = batch_reader(client, name)
    tasks = reader.partitions()
    assert [{step.journal for step in task.steps} for task in tasks] == [{j} for j in journals]
    assert [row["v"] for row in run_tasks(reader, tasks)] == [1] * 20


@pytest.mark.parametrize("key", [None, "id", "v"])
def test_rows_whose_order_nothing_tells_are_refused_until_later_ones_replace_them(
    client, name, key
):
    """As release 0.1.0 left a table that grew: its journals have rows before it has a record."""
    journals = [f"{name}/part={n:03}" for n in range(2)]
    client.apply(*map(JournalSpec, journals))
    append_unchecked(client, journals[0], rows(range(10), 1))
    append_unchecked(client, journals[1], rows(range(10, 20), 1))
    labels = {"table": name, **latest_label(["id"]), **({"key-column": key} if key else {})}
    client.apply(*(JournalSpec(one, labels, schema=COLUMNS) for one in journals))
    assert versions(client, name) == [(id, 1) for id in range(20)]

    append_unchecked(client, journals[1], rows([3], 2))
    with pytest.raises(InvalidInputError, match=f"rows with id=3 in both '{journals[0]}' and"):
        read_table(client, name)
    alter_table(client, name, 3)
    with pytest.raises(InvalidInputError, match="id=3"):
        read_table(client, name)
    publish(client, name, [{"id": 3, "v": 3}])
    assert versions(client, name) == [(id, 3 if id == 3 else 1) for id in range(20)]


def test_a_table_of_one_row_has_one_after_it_grows(client, name):
    [first] = make_table(client, name, COLUMNS, labels=latest_label([]))
    client.append(first, rows([1], 1))
    client.append(alter_table(client, name, 2)[1], rows([2], 2))
    assert versions(client, name) == [(2, 2)]


def test_a_bad_record_comes_once_though_several_tasks_read_it(client, name):
    [first] = make_table(client, name, COLUMNS, key="id", labels=latest_label(["id"]))
    append_unchecked(client, first, rows(range(9), 1) + b"oops\n")
    alter_table(client, name, 3)
    found = read_table(client, name, badRecords="keep", taskBytes="10")
    assert sorted(str(row["id"]) for row in found) == [*"012345678", "None"]


def test_a_key_that_is_no_column_is_refused(client, name):
    [journal] = make_table(client, name, COLUMNS, labels=latest_label(["who"]))
    client.append(journal, rows([1, 2], 1))
    with pytest.raises(InvalidInputError, match="each 'who', which is not among its columns"):
        read_table(client, name)
