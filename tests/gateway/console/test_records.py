import base64
import contextlib
import datetime
import decimal
import json
import random
import shutil
import urllib.parse

import pytest

import newsreel
from newsreel.formats import uuids
from newsreel.formats.json.rows import JsonFraming
from newsreel.testing import BrokerProcess
from tests.support.site import get


@pytest.fixture
def client(newsreel_broker):
    with newsreel.connect(newsreel_broker.url) as client:
        yield client


@pytest.fixture
def ask(newsreel_broker):
    return asker(newsreel_broker)


def asker(broker):
    def ask(page, name, status=200, **parameters):
        query = urllib.parse.urlencode({"name": name, **parameters})
        answer = get(f"{broker.url}/~console/api/{page}?{query}")
        assert answer[0] == status, answer
        return json.loads(answer[1]) if status == 200 else answer[1]

    return ask


def column(rows, name):
    return [dict(row["cells"])[name][1] for row in rows]


def walked(ask, name, side, **parameters):
    """All the pages on one side, and their rows from the newest."""
    pages = [ask("records", name, **parameters)]
    parameters.pop("after", None)
    while place := pages[-1]["older" if side == "before" else "newer"]:
        pages.append(ask("records", name, **{**parameters, side: place}))
    return [row for page in pages[:: 1 if side == "before" else -1] for row in page["rows"]]


def test_pages_have_what_a_subscription_has_in_order_of_time(client, ask):
    chance, ids = random.Random(3), iter(range(10_000))
    client.create_table("paged", schema={"id": "int"}, key="id", partitions=3)
    with client.publisher("table=paged") as publisher:
        for _ in range(12):
            with contextlib.suppress(KeyError), publisher.transaction():
                publisher.publish({"id": -1})
                publisher.flush()
                raise KeyError
            with publisher.transaction():
                for _ in range(chance.choice([1, 70])):
                    publisher.publish({"id": next(ids)})
            publisher.publish({"id": next(ids)})
            publisher.flush()
    every = sorted(client.subscribe("table=paged", follow=False), key=order, reverse=True)
    expected = [(one.journal, one.number, str(one.value["id"])) for one in every]

    def shown(rows):
        return [(row["journal"], row["number"], row["cells"][0][1][1]) for row in rows]

    assert shown(walked(ask, "paged", "before")) == expected
    assert shown(walked(ask, "paged", "after", after="0:0:")) == expected
    assert ask("table", "paged")["rows"] == len(every)
    first = ask("records", "paged")
    second = ask("records", "paged", before=first["older"])
    assert ask("records", "paged", after=second["newer"])["rows"] == first["rows"]

    middle = every[len(every) // 2]
    page = ask("records", "paged", partition=middle.journal, to=middle.number)
    assert page["target"] == [middle.journal, middle.number]
    assert [row["number"] for row in page["rows"]][9:11] == [middle.number, middle.number - 1]
    earliest = min((one for one in every if one.time >= middle.time), key=order)
    page = ask("records", "paged", to=middle.time.isoformat())
    assert page["target"] == [earliest.journal, earliest.number]
    assert shown(page["rows"]) == expected[every.index(earliest) - 9 :][:50]
    page = ask("records", "paged", to="2999-01-01")
    assert (page["rows"], "as late as that" in page["note"]) == (first["rows"], True)
    for by in ({"number": middle.number}, {"offset": middle.offset}):
        found = ask("record", middle.journal, **by)
        assert (found["number"], found["offset"]) == (middle.number, middle.offset)
    assert "rolled back" in ask(
        "record", "paged/part=000", 404, offset=client.head("paged/part=000").offset
    )


def order(message):
    return message.time, message.journal, message.number


@pytest.mark.parametrize("framing", ["jsonl", "csv", "protobuf", "avro"])
def test_values_keep_their_digits_and_are_found_in_any_framing(client, ask, framing):
    name, at = f"typed_{framing}", datetime.datetime(2024, 1, 31, 12, tzinfo=datetime.UTC)
    schema = {"id": "bigint", "sum": "decimal(38,10)", "at": "timestamp", "mean": "double"}
    client.create_table(name, schema=schema | {"tags": "array<string>"}, framing=framing)
    total = "1234567890123456789012345678.0123456789"
    row = {
        "id": 2**63 - 1,
        "sum": decimal.Decimal(total),
        "at": at,
        "mean": 0.1,
        "tags": ["a", "B"],
    }
    with client.publisher(f"table={name}") as publisher:
        publisher.publish(row, key="k1", headers={"trace": b"t-7"})
        publisher.publish({"id": 2**63 - 2, "tags": []})
    client.alter_table(name, rename={"mean": "average"})
    older = ask("records", name)["rows"][1]
    assert dict(older["cells"]) == {
        "id": ["number", "9223372036854775807"],
        "sum": ["number", total],
        "at": ["text", "2024-01-31T12:00:00Z"],
        "average": ["number", "0.1"],
        "tags": ["text", '["a","B"]'],
    }
    assert (older["key"][1], older["headers"][1]) == ("k1", "trace=t-7")
    content = base64.b64decode(ask("record", older["journal"], number=0)["content"]).decode()
    assert "9223372036854775807" in content
    assert total in content

    def found(field, value, test=""):
        return [
            row["number"]
            for row in ask("records", name, field=field, value=value, test=test)["rows"]
        ]

    assert found("id", 2**63 - 1) == found("sum", f"{total}00") == found("average", ".1") == [0]
    assert found("at", "2024-01-31T12:00:00Z") == found("tags", "B") == found("", "t-7") == [0]
    assert (
        found("_key", "k1")
        == found("_headers.trace", "t-7")
        == found("tags", "b", "contains")
        == [0]
    )
    assert (found("id", "92233", "contains"), found("sum", "null")) == ([1, 0], [1])
    assert found("tags", "b") == found("id", "92233") == []
    assert "Did you mean 'average'" in ask("records", name, 400, field="avrage", value=1)


def test_bad_records_have_their_numbers_and_open_transactions_stay_hidden(client, ask):
    client.apply(newsreel.JournalSpec("mixed/0"))
    uncommitted = JsonFraming().encode({"a": 0}, uuids.Producer().next(uuids.CONTINUE_TXN))
    lines = b'{"a":{"b":[1]}}\n\n{"a":\xff\n' + uncommitted + b'[1,2]\n{"a":"\\ud800"}\n'
    client.append("mixed/0", lines)
    client.apply(newsreel.JournalSpec("mixed/0", labels={"table": "mixed"}))
    odd, plain, bad, nested = ask("records", "mixed")["rows"]
    assert (odd["number"], odd["cells"]) == (3, [["a", ["text", "\\ud800"]]])
    assert (plain["number"], plain["whole"]) == (2, ["text", "[1,2]"])
    assert (bad["number"], bad["whole"][1], bool(bad["bad"])) == (1, '{"a":\\xff', True)
    assert base64.b64decode(ask("record", "mixed/0", number=1)["content"]) == b'{"a":\xff\n'
    assert b"\\ud800" in base64.b64decode(ask("record", "mixed/0", number=3)["content"])
    assert ask("records", "mixed", field="a.b", value=1)["rows"] == [nested]
    assert "no committed record" in ask("record", "mixed/0", 404, offset=lines.index(uncommitted))
    assert "its newest is 3" in ask("record", "mixed/0", 404, number=4)
    assert "its newest is 3" in ask("records", "mixed", 404, to=4)
    assert "is not a time" in ask("records", "mixed", 400, to="noon")
    assert "no place" in ask("records", "mixed", 400, before="x")
    assert "has no partition" in ask("records", "mixed", 400, partition="paged/part=000")


def test_pages_pass_over_lost_records_and_end_at_pruned_ones(tmp_path):
    name = "holed/part=000"
    with BrokerProcess(tmp_path) as broker, newsreel.connect(broker.url) as client:
        ask = asker(broker)

        def add(first):
            return client.append(
                name, b"".join(b'{"id":%d}\n' % (first + n) for n in range(60))
            ).end

        client.create_table("holed")
        pruned = add(0)
        client.flush(name)
        add(60)
        client.flush(name)
        client.prune(name, end=pruned)
        add(120)
        broker.kill()
        shutil.rmtree(broker.data / "spool")
        broker.start()
        client.reset_head(name)
        add(180)
        expected = [str(id) for id in (*range(239, 179, -1), *range(119, 59, -1))]
        for rows in (walked(ask, "holed", "before"), walked(ask, "holed", "after", after="0:0:")):
            assert column(rows, "id") == expected
        assert (ask("table", "holed")["rows"], ask("table", "holed")["lost"]) == (120, [name])
        for number in (59, 120):
            assert "pruned or lost" in ask("record", name, 404, number=number)
