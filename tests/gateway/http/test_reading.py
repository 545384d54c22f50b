import contextlib
import datetime
import http.client
import itertools
import json
import socket
import subprocess
import urllib.parse
import urllib.request

import pytest
from msgspec.structs import replace
from openapi_spec_validator import OpenAPIV31SpecValidator

import newsreel
from newsreel.cli.common.reading import print_records
from newsreel.cli.common.record_options import read_record_options
from newsreel.formats import uuids
from newsreel.formats.json.rows import JsonFraming
from newsreel.gateway.http.tables import parameters
from tests.gateway.http.caller import EVENTS, Caller, description


def ids(rows):
    return [row["id"] for row in rows]


def add_each(table, numbers):
    for n in numbers:
        table.add({"id": n})


def test_the_description_is_valid_and_has_every_parameter(newsreel_broker):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"{newsreel_broker.url}/~openapi.json") as response:
        served = json.load(response)
    OpenAPIV31SpecValidator(served).validate()
    assert served == description()

    def in_query(method):
        listed = served["paths"]["/~tables/{name}"][method]["parameters"]
        return {one["name"] for one in listed if one["in"] == "query"}

    token = served["components"]["securitySchemes"]["urlToken"]["name"]
    assert in_query("get") | {token} == set(parameters.READ_PARAMETERS)
    assert in_query("post") == set(parameters.POST_PARAMETERS)


def test_records_are_what_a_subscriber_sees_and_every_position_resumes(client, make):
    table = make(key="id", partitions=3)
    selector = f"table={table.table}"
    with client.publisher(selector) as publisher, client.publisher(selector) as other:
        with contextlib.suppress(KeyError), publisher.transaction():
            publisher.publish({"id": "rolled back"})
            publisher.flush()
            raise KeyError
        with publisher.transaction():
            for n in range(8):
                publisher.publish({"id": n})
            publisher.flush()
            add_each(table, range(8, 11))
        client.alter_table(table.table, partitions=4)
        add_each(table, range(11, 14))
        with other.transaction():
            other.publish({"id": 14})
            other.flush()
            found = table.records()
            seen = list(client.subscribe(selector, follow=False))
    as_time = datetime.datetime.fromisoformat
    assert {
        one["value"]["id"]: (one["partition"], one["number"], as_time(one["time"])) for one in found
    } == {one.value["id"]: (one.journal, one.number, one.time) for one in seen}
    order = [one["value"]["id"] for one in found]
    assert sorted(order) == list(range(14))
    for at, one in enumerate(found, 1):
        assert sorted(ids(table.rows(position=one["position"]))) == sorted([*order[at:], 14])


def test_since_and_last_are_exact(client, make):
    table = make(key="id", partitions=3)
    add_each(table, range(10))
    times = {one["value"]["id"]: one["time"] for one in table.records()}
    assert sorted(ids(table.rows(since=times[6]))) == [6, 7, 8, 9]
    east = datetime.timezone(datetime.timedelta(hours=2))
    spelt = datetime.datetime.fromisoformat(times[8]).astimezone(east).isoformat()
    assert sorted(ids(table.rows(since=spelt.replace("+", " ")))) == [8, 9]
    assert len(table.rows(since="1h")) == 10
    assert table.rows(since="2999-01-01") == table.rows(since="head") == table.rows(last=0) == []
    assert table.rows(since="9999-12-31T23:59:59-12:00") == []
    assert ids(table.rows(last=4)) == [6, 7, 8, 9]
    assert ids(table.rows(last=99)) == list(range(10))

    starts = [{"since": "head"}, {"last": 0}, {"since": "2999-01-01"}]
    heads = [table.get(metadata="true", **one).headers["Newsreel-Position"] for one in starts]
    client.alter_table(table.table, partitions=5)
    add_each(table, range(10, 20))
    found = [sorted(ids(table.rows(position=head))) for head in heads]
    assert found == [list(range(10, 20)), list(range(10, 20)), []]


def test_no_position_shows_part_of_a_transaction_that_its_start_left_out(client, make):
    table = make(partitions=2)
    producer, framing = uuids.Producer(), JsonFraming()
    journals = [f"{table.table}/part=00{n}" for n in range(2)]
    for journal in journals:
        client.append(journal, framing.encode({"id": "torn"}, producer.next(uuids.CONTINUE_TXN)))
    ack = framing.acknowledgement(producer.next(uuids.ACK_TXN))
    for journal in journals:
        client.append(journal, ack)
    table.add({"id": "later"})
    between = max(one["time"] for one in table.records() if one["value"]["id"] == "torn")
    position = table.get(since=between, metadata="true").headers["Newsreel-Position"]
    assert ids(table.rows(since=between)) == ids(table.rows(position=position)) == ["later"]


def test_a_position_from_before_its_time_had_come_follows_from_then(make):
    table = make()
    soon = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=0.5)
    position = table.get(since=soon.isoformat(), metadata="true").headers["Newsreel-Position"]
    with table.events(position) as events:
        count = itertools.count()
        newsreel.testing.wait_until(
            lambda: table.add({"id": next(count)}) and table.rows(since=soon.isoformat())
        )
        assert [next(events).data for _ in range(2)][1] == table.rows(since=soon.isoformat())[0]


def test_events_resume_after_any_one_of_them(client, make):
    table = make(key="id", partitions=2)
    add_each(table, range(6))
    with table.events(last=3) as events:
        seen = list(itertools.islice(events, 4))
        client.alter_table(table.table, partitions=4)
        table.add([{"id": n} for n in range(6, 12)])
        seen += itertools.islice(events, 6)
    assert [one.name for one in seen] == ["start"] + ["message"] * 9
    order = [one.data["id"] for one in seen[1:]]
    assert (order[:3], sorted(order[3:])) == ([3, 4, 5], list(range(6, 12)))
    for at, one in enumerate(seen):
        with table.events(one.id, last=3, follow="false") as events:
            _, *rest, end = events
        assert sorted(one.data["id"] for one in rest) == sorted(order[at:])
    assert end.name == "end"
    assert table.get(EVENTS | {"Last-Event-ID": end.id}, follow="false").status == 204
    table.add({"id": 12})
    assert (
        ids(table.rows(position=end.id)) == ids(table.rows(position=end.data["position"])) == [12]
    )


def test_curl_follows_through_a_rename_and_hears_of_the_table_s_end(client, make):
    table = make(schema={"id": "int"}, partitions=2)
    curl = ["curl", "-sN", "--noproxy", "*", f"{table.url}/~tables/{table.table}?follow=true"]
    with subprocess.Popen(curl, stdout=subprocess.PIPE) as tail:
        try:
            table.add({"id": 1})
            assert json.loads(tail.stdout.readline()) == {"id": 1}
            client.alter_table(table.table, rename={"id": "ride"})
            table.add({"ride": 2})
            assert json.loads(tail.stdout.readline()) == {"ride": 2}
            client.delete_table(table.table)
            assert tail.stdout.read().lstrip().startswith(b"TableNotFoundError: ")
            assert tail.wait() == 18  # The transfer was cut short.
        finally:
            tail.kill()


def test_a_bad_record_is_never_passed_in_silence(client, newsreel_broker):
    spec = newsreel.JournalSpec("http_torn/part=000")
    client.apply(spec)
    client.append(spec.name, b'{"id": 1}\nnot JSON\n{"id": 2}\n')
    client.apply(replace(spec, labels={"table": "http_torn"}))
    table = Caller(newsreel_broker.url, "http_torn")
    with pytest.raises(http.client.IncompleteRead) as caught:
        table.get()
    row, last = caught.value.partial.splitlines()
    assert (row, last.partition(b":")[0]) == (b'{"id":1}', b"BadRecordError")
    with table.events() as events:
        _, first, error = events
    assert (error.name, error.data["journal"]) == ("error", spec.name)
    assert table.get(EVENTS | {"Last-Event-ID": error.id}).status == 204
    assert table.get(position=first.id).json["error"] == "BadRecordError"
    assert ids(table.rows(position=error.id, bad_records="skip")) == [2]


def test_a_position_whose_rows_were_pruned_says_so(client, make):
    table = make(retention=0.001)
    journal = f"{table.table}/part=000"
    add_each(table, range(3))
    position = table.records()[0]["position"]
    client.flush(journal)
    newsreel.testing.wait_until(lambda: client.prune(journal) and client.journal(journal).first)
    table.add({"id": 3})
    assert table.get(position=position).status == 410
    assert ids(table.rows(position=position, skip_gaps="true")) == ids(table.rows()) == [3]


def test_a_wrong_request_gets_json_and_its_status(client, make):
    table = make()
    table.add({"id": 1})
    position = table.records()[0]["position"]
    for query in (
        {"since": "yesterday"},
        {"last": "-1"},
        {"last": 1, "since": "1h"},
        {"folow": "true"},
        {"follow": "maybe"},
        {"position": "7"},
        {"bad_records": "keep"},
        {"token": "abc"},
    ):
        assert table.get(**query).json["status"] == 400, query
    assert table.get(position=position + "00").status == make().get(position=position).status == 409
    client.delete_table(table.table)
    assert table.get(EVENTS).status == 404
    client.create_table(table.table)
    assert table.get(EVENTS | {"Last-Event-ID": position}).status == 409

    address = urllib.parse.urlsplit(table.url)
    with socket.create_connection((address.hostname, address.port), timeout=60) as connection:
        connection.sendall(f"GET /~tables/{table.table} HTTP/1.0\r\n\r\n".encode())
        assert connection.recv(100).startswith(b"HTTP/1.0 505")


def test_the_longest_position_fits_a_url_and_a_header(make):
    table = make()
    add_each(table, range(2))
    position = table.records()[0]["position"] + "_1.0" + ".7fffffffffffffff" * 1700
    assert ids(table.rows(position=position)) == [1]
    with table.events(position, follow="false") as events:
        assert [one.name for one in events] == ["start", "message", "end"]


def test_half_a_surrogate_pair_that_was_stored_comes_as_it_is(client, newsreel_broker, capfdbinary):
    line = b'{"\\udc00":[1.50,"\\ud800"]}\n'
    client.apply(newsreel.JournalSpec("halves/part=000"))
    client.append("halves/part=000", line)
    client.apply(newsreel.JournalSpec("halves/part=000", {"table": "halves"}))
    table = Caller(newsreel_broker.url, "halves")
    assert table.get().body == line
    assert [one["value"] for one in table.records()] == table.rows()
    print_records(client, "table=halves", read_record_options())
    assert capfdbinary.readouterr().out == line
