import concurrent.futures
import gzip
import itertools
import json
import socket
import subprocess
import threading
import urllib.parse
from decimal import Decimal

import pytest

from newsreel.gateway.http.tables.bodies import MAX_BODY_BYTES
from newsreel.testing import wait_until
from tests.gateway.http.caller import Caller, fits

RIDES = {"schema": {"id": "bigint", "station": "string"}, "key": "id", "partitions": 3}
ONCE = {"Idempotency-Key": "first"}


def messages(client, table):
    return list(client.subscribe(f"table={table.table}", follow=False))


def ids(client, table):
    return sorted(one.value["id"] for one in messages(client, table))


def written(client, table):
    return sum(client.head(one.name).offset for one in client.journals(f"table={table.table}"))


def test_curl_sends_rows_as_people_save_them(make, tmp_path):
    table = make(schema={"id": "bigint", "station": "string"})
    rows = [{"id": 1, "station": "Østbanen"}, {"id": 2, "station": "a & b=c+%20"}]
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\r\n" for row in rows)
    forms = [
        (["-d", "@FILE"], lines.encode()),
        (["--data-binary", "@FILE"], json.dumps(rows, indent=2).encode("utf-8-sig")),
        (["--data-binary", "@FILE"], lines.encode("utf-16")),
        (["--data-binary", "@FILE"], gzip.compress(lines.encode())),
        (["--data-binary", "@FILE", "-H", "Content-Encoding: gzip"], gzip.compress(lines.encode())),
        (["-X", "POST", "-T", "-"], lines.strip().encode()),
    ]
    for flags, data in forms:
        (tmp_path / "FILE").write_bytes(data)
        curl = ["curl", "-sS", "--noproxy", "*", *flags, f"{table.url}/~tables/{table.table}"]
        assert subprocess.check_output(curl, input=data, cwd=tmp_path) == b'{"rows":2}\n'
    assert table.rows() == rows * len(forms)


@pytest.mark.parametrize("framing", ["jsonl", "csv", "protobuf", "avro"])
def test_every_type_comes_back_with_every_digit(make, framing):
    columns = {
        "id": ("bigint", "9223372036854775807"),
        "price": ("decimal(30,20)", "1234567890.12345678901234567891"),
        "ratio": ("double", "0.30000000000000004"),
        "small": ("float", "2147483648.0"),
        "tenth": ("float", "0.1"),
        "tenths": ("map<string,array<float>>", '{"a":[0.3,null,1e30]}'),
        "odd": ("double", '"NaN"'),
        "at": ("timestamp", '"2024-01-31T12:00:00.000001Z"'),
        "day": ("date", '"2024-01-31"'),
        "raw": ("binary", '"AP8="'),
        "text": ("string", '"a,\\"b\\"\\r\\n\\u2028"'),
        "tags": ("array<int>", "[1,null]"),
        "any": ("json", '{"pi":3.14159265358979323846264}'),
    }
    schema = {name: kind for name, (kind, _) in columns.items()}
    table = make(schema=schema, framing=framing, key="id", partitions=2)
    text = "{%s}" % ",".join(f'"{name}":{value}' for name, (_, value) in columns.items())  # noqa: UP031
    assert table.add(text) == table.add(text, ONCE) == 1
    assert table.rows() == [json.loads(text, parse_float=Decimal)] * 2


def test_tables_with_no_schema_take_their_kind_of_row(make):
    table = make()
    assert table.add('{"n": 0.10000000000000000000001, "big": 18446744073709551617}') == 1
    assert table.rows() == [{"n": Decimal("0.10000000000000000000001"), "big": 2**64 + 1}]
    assert "JSON object" in table.post("[{}, 7]").json["message"]
    assert table.add("[]") == table.add("[]", ONCE) == 0
    table = make(framing="csv")
    assert table.add([["a", "b,c"], ["d", ""]], ONCE) == 2
    assert table.rows() == [["a", "b,c"], ["d", ""]]
    table = make(framing="protobuf")
    assert table.add(["EAE="]) == table.add(["EAI="], ONCE, key="k") == 1
    assert table.rows() == ["EAE=", "EAI="]
    assert "base64" in table.post({"id": 1}).json["message"]


@pytest.mark.parametrize("framing", ["jsonl", "avro"])
def test_a_refusal_names_row_and_column_and_writes_nothing(client, make, framing):
    schema = {"id": "bigint", "was": "double", "place": "struct<x:int>", "gone": "int"}
    table = make(schema=schema, key="id", partitions=3, framing=framing)
    client.alter_table(table.table, rename={"was": "ratio"}, drop="gone")
    good = "".join(f'{{"id": {n}}}\n\n' for n in range(50))
    for row, column, said in [
        ('{"id": "seven"}', "id", "takes bigint"),
        ('{"id": 1, "ratio": 9007199254740993}', "ratio", "would round"),
        ('{"id": 1, "ratio": 0.12345678901234567890123}', "ratio", "would round"),
        ('{"id": 1, "place": {"x": 1.5}}', "place", "'place.x'"),
        ('{"id": 1, "ratios": 1}', "ratios", "Did you mean 'ratio'"),
        ('{"id": 1, "was": 1}', "was", "renamed to 'ratio'"),
        ('{"id": 1, "gone": 1}', "gone", "dropped"),
        ('{"id": 1, "id": 2}', "id", "twice"),
    ]:
        error = table.post(good + row).json
        assert said in error.pop("message")
        assert error.pop("column") == column
        assert error == {"error": "RecordError", "status": 400, "row": 51, "line": 101}
    assert written(client, table) == 0


def test_rows_go_where_a_publisher_puts_them(client, make):
    table = make(**RIDES)
    rows = [{"id": n} for n in range(30)]
    table.add(rows)
    with client.publisher(f"table={table.table}") as publisher:
        for row in rows:
            publisher.publish(row)
    places = {(one.value["id"], one.journal) for one in messages(client, table)}
    assert (len(places), len({journal for _, journal in places})) == (30, 3)
    assert table.post({"id": 1}, key="2").json["column"] == "id"


def test_a_request_gives_keys_and_headers(client, make):
    table = make(partitions=4)
    table.add([{"id": n} for n in range(20)])
    assert [one.value["id"] for one in messages(client, table)] == list(range(20))
    assert not client.journals(f"table={table.table}")[0].table.has_keys
    table = make(partitions=4)
    table.add({"id": 0}, key="oslo", header=["via:a:b", "via:"])
    assert client.journals(f"table={table.table}")[0].table.has_keys
    given = [{"value": {"id": n}, "key": n, "headers": {"raw": {"bytes": "AP8="}}} for n in (1, 2)]
    table.add([fits("NewRecord", one) for one in given], metadata="true")
    with client.publisher(f"table={table.table}") as publisher:
        for id, key in enumerate(["oslo", 1, 2], 3):
            publisher.publish({"id": id}, key)
    found = sorted(messages(client, table), key=lambda one: one.value["id"])
    assert [(one.key, one.headers.items()) for one in found[:3]] == [
        ("oslo", [("via", "a:b"), ("via", "")]),
        (1, [("raw", b"\0\xff")]),
        (2, [("raw", b"\0\xff")]),
    ]
    assert [one.journal for one in found[:3]] == [one.journal for one in found[3:]]

    copy = make(partitions=2, schema={"id": "int"}, framing="protobuf")
    assert copy.add(table.get(metadata="true").body, metadata="true") == 6
    copied = sorted(messages(client, copy), key=lambda one: one.value["id"])
    assert [(m.value, m.key, m.headers) for m in copied] == [
        (m.value, m.key, m.headers) for m in found
    ]
    for wrong in ({"id": 1}, {"value": {}, "kye": 1}, {"value": {}, "key": {"decimal": "1e999"}}):
        assert table.post(wrong, metadata="true").json["row"] == 1


def test_a_wrong_request_gets_json_and_its_status(client, make):
    table = make(**RIDES)
    for status, answer in [
        (400, table.post("")),
        (400, table.post({}, kye="a")),
        (400, table.post({}, header="bare")),
        (400, table.post({}, header=b"a:\xff")),
        (400, table.post({}, {"Idempotency-Key": "x" * 256})),
        (400, Caller(table.url, "a,b").post({})),
        (404, Caller(table.url, table.table[:-1]).post({})),
        (404, Caller(table.url, "").get()),
        (405, table.call("PUT", b"{}")),
        (413, table.post(b"", {"Content-Length": str(MAX_BODY_BYTES + 1)})),
        (415, table.post({}, {"Content-Encoding": "br"})),
        (415, table.post("id\n1\n", {"Content-Type": "text/csv"})),
    ]:
        assert (answer.status, fits("Error", answer.json)["status"]) == (status, status)
    assert written(client, table) == 0


def test_a_key_lands_once_in_each_table(client, make):
    table, other, rows = make(**RIDES), make(**RIDES), [{"id": n, "station": "a"} for n in range(9)]
    assert table.post({"id": "wrong"}, ONCE).status == 400
    assert "Idempotent-Replayed" not in table.post(rows, ONCE).headers
    client.alter_table(table.table, drop="station", partitions=4)
    size = written(client, table)
    for body, key in [(rows, "first"), (gzip.compress(json.dumps(rows).encode()), '"first"')]:
        again = table.post(body, {"Idempotency-Key": key})
        assert (again.json, again.headers["Idempotent-Replayed"]) == ({"rows": 9}, "true")
    assert table.post({"id": 9}, ONCE).status == table.post(rows, ONCE, header="a:b").status == 422
    assert (ids(client, table), written(client, table)) == (list(range(9)), size)
    assert other.add({"id": 9}, ONCE) == 1
    client.delete_table(table.table)
    assert table.post(rows, ONCE).status == 404
    client.create_table(table.table, **RIDES)
    assert "Idempotent-Replayed" not in table.post(rows, ONCE).headers
    assert ids(client, table) == list(range(9))


def test_requests_that_race_with_one_key_land_once(client, make):
    table = make(**RIDES)
    bodies = [[{"id": n} for n in range(first, first + 200)] for first in (0, 1000)] * 4
    with concurrent.futures.ThreadPoolExecutor(len(bodies)) as pool:
        answers = list(pool.map(lambda body: table.post(body, ONCE), bodies))
    statuses = [answer.status for answer in answers]
    assert statuses in ([200, 422] * 4, [422, 200] * 4)
    assert sum("Idempotent-Replayed" in answer.headers for answer in answers) == 3
    assert ids(client, table) == [row["id"] for row in bodies[statuses.index(200)]]


def test_requests_land_whole_and_in_order_while_the_table_changes(client, make):
    table = make(schema={"id": "int", "writer": "int", "n": "int"}, key="id", partitions=2)
    stop, sent = threading.Event(), [0, 0, 0]

    def write(writer):
        while not stop.is_set():
            rows = [{"id": id, "writer": writer, "n": sent[writer]} for id in range(sizes[writer])]
            once = {"Idempotency-Key": str(sent[writer])} if writer == 2 else None
            assert table.add(rows, once) == len(rows)
            sent[writer] += 1

    sizes = [1, 40, 40]
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        writers = [pool.submit(write, writer) for writer in range(3)]
        try:
            for change in [
                {"partitions": 3},
                {"add": {"extra": "int"}},
                {"widen": {"n": "bigint"}, "partitions": 5},
                {"drop": "extra"},
                {"partitions": 6},
            ]:
                before = sum(sent)
                wait_until(lambda: sum(sent) > before + 3 or any(w.done() for w in writers))  # noqa: B023
                client.alter_table(table.table, **change)
        finally:
            stop.set()
    for writer in writers:
        writer.result()
    found = sorted(table.rows(), key=lambda row: (row["writer"], row["id"]))
    by_key = itertools.groupby(found, lambda row: (row["writer"], row["id"]))
    assert {key: [row["n"] for row in rows] for key, rows in by_key} == {
        (writer, id): list(range(sent[writer]))
        for writer in range(3)
        for id in range(sizes[writer])
    }


def test_an_unfinished_body_delays_nobody_and_leaves_nothing(client, make):
    table = make(**RIDES)
    address = urllib.parse.urlsplit(table.url)
    head = f"POST /~tables/{table.table} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n"
    with socket.create_connection((address.hostname, address.port), timeout=60) as slow:
        slow.sendall(f"{head}Idempotency-Key: first\r\nExpect: 100-continue\r\n\r\n".encode())
        assert slow.recv(100).startswith(b"HTTP/1.1 100")
        slow.sendall(b'{"id": 1}\n')
        assert table.add({"id": 2}, ONCE) == 1
    assert ids(client, table) == [2]


@pytest.mark.parametrize("key", ["id", None])
def test_a_large_body_lands_whole(make, key):
    table = make(key=key, partitions=2)
    rows = [{"id": n, "text": "x" * (1_500_000 if n == 7 else 1000)} for n in range(2000)]
    assert table.add(rows) == len(rows)
    assert sorted(table.rows(), key=lambda row: row["id"]) == rows


@pytest.mark.parametrize("framing", ["jsonl", "avro"])
def test_any_key_that_a_column_holds_is_read_and_can_be_sent_again(client, make, framing):
    keys = [{"b": [1.5], "a": None}, [{"a": 1}], 2.5, "text", None]
    first, second = (make(schema={"k": "json"}, key="k", framing=framing) for _ in range(2))
    first.add([{"k": key} for key in keys])
    assert first.records()[0]["key"] == {"object": '{"b":[1.5],"a":null}'}
    assert second.add(first.get(metadata="true").body, metadata="true") == len(keys)
    assert [one.key for one in messages(client, second)] == keys
