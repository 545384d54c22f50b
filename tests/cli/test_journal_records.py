"""`journals append` and `read` on records."""

import json
import signal

from newsreel.formats.keys.mapping import partition_of
from newsreel.tables.making import ensure_table
from newsreel.testing import wait_until
from tests.support.journals import append_unchecked

SCHEMA = {"id": "bigint", "city": "string"}


def test_csv_goes_into_an_avro_table_by_key_and_comes_out_as_json(cli, client, unique):
    table = ensure_table(client, unique, SCHEMA, partitions=3, content_type="avro")
    (cli.cwd / "rides.csv").write_bytes(b'\xef\xbb\xbf1,Oslo\r\n2,"Mo, i Rana"\r\n3,Oslo')
    options = ["--format", "csv", "--key", "city", "--transaction"]
    assert (
        cli("journals", "append", "-l", table.selector, "rides.csv", *options) == '{"records":3}\n'
    )
    lines = cli("journals", "read", "-l", table.selector, "--with-offsets").splitlines()
    names = table.journal_names
    assert sorted((m["value"]["id"], m["journal"]) for m in map(json.loads, lines)) == [
        (id, names[partition_of(city, names)])
        for id, city in [(1, "Oslo"), (2, "Mo, i Rana"), (3, "Oslo")]
    ]


def test_keys_and_headers_go_in_and_are_printed_only_on_request(cli, client, unique):
    table = ensure_table(client, unique, SCHEMA)
    line = b'{"_newsreel":{"v":1,"key":{"bytes":"/w=="},"headers":[["a","b"]]},"id":1}\n'
    cli("journals", "append", "-l", table.selector, input=line)
    cli("journals", "append", "-l", table.selector, "--key", "id", input=b'{"id":2}\n')
    assert cli("journals", "read", "-l", table.selector) == '{"id":1}\n{"id":2}\n'
    lines = cli("journals", "read", "-l", table.selector, "--with-offsets").splitlines()
    assert [(one["key"], one.get("headers")) for one in map(json.loads, lines)] == [
        ({"bytes": "/w=="}, [["a", "b"]]),
        (2, None),
    ]


def test_a_bad_record_is_named_with_what_became_of_the_others(cli, client, unique):
    table = ensure_table(client, unique, SCHEMA)
    append, records = ["journals", "append", "-l", table.selector], b'{"id":1}\n{"id":"x"}\n'
    message = cli.fails(*append, "--transaction", input=records)
    assert "record 2 of the input: column 'id' takes bigint" in message
    assert "Nothing was published" in message
    assert "The 1 before it" in cli.fails(*append, input=records)
    assert [m.value for m in client.subscribe(table.selector, follow=False)] == [{"id": 1}]
    raw = b"".join(chunk.data for chunk in client.read(table.journal_names[0]))
    assert "part of a transaction" in cli.fails(*append, input=raw)


def test_reading_resumes_from_its_position_file_and_keeps_every_digit(cli, client, unique):
    table = ensure_table(client, unique, None, partitions=2)
    read = ["journals", "read", "-l", table.selector, "--position", "at.json"]
    first, second = table.journal_names
    client.append(first, b'{"x":0.12345678901234567890123}\n')
    follower = cli.start(*read, "--follow")
    assert follower.stdout.readline() == b'{"x":0.12345678901234567890123}\n'
    client.append(second, b"2\n")
    assert follower.stdout.readline() == b"2\n"
    saved = cli.cwd / "at.json"
    wait_until(lambda: '"offset":0' not in saved.read_text(), 20, "the position to be saved")
    follower.send_signal(signal.SIGINT)
    follower.wait()
    append_unchecked(client, second, b"3\n{oops\n4\n")
    out, err = cli.run(*read, status=1)
    assert (out, f"offset 4 of '{second}'" in err) == (b"3\n", True)
    out, err = cli.run(*read, "--skip-bad")
    assert (out, "skipped the record at offset 4" in err) == (b"4\n", True)


def test_reading_since_a_time(cli, client, unique):
    [name] = ensure_table(client, unique, None).journal_names
    client.append(name, b"1\n")
    client.flush(name)
    client.append(name, b"2\n")
    assert cli("journals", "read", name, "--since", "2999-01-01T00:00:00Z") == ""
    client.flush(name)
    client.append(name, b"3\n")
    since = list(client.subscribe(f"name={name}", follow=False))[1].time.isoformat()
    assert client.prune(name, begin=2, end=4)
    assert "2 to 4" in cli.fails("journals", "read", name, "--since", since)


def test_a_position_file_of_a_later_version_is_refused_and_kept(cli, client, unique):
    table, saved = ensure_table(client, unique, None), cli.cwd / "at.json"
    saved.write_text('{"version":99}')
    message = cli.fails("journals", "read", "-l", table.selector, "--position", "at.json")
    assert "at.json: this is a subscription's position of format version 99" in message
    assert saved.read_text() == '{"version":99}'


def test_tables_read_starts_exactly_and_prints_the_last_oldest_first(cli, client, unique):
    a, b = ensure_table(client, unique, None, partitions=2).journal_names
    for id, name in enumerate([a, b, b, a, b, a]):
        client.append(name, b'{"id":%d}\n' % id)

    def read(*flags):
        return [json.loads(line) for line in cli("tables", "read", unique, *flags).splitlines()]

    rows = read("--last", "4", "--with-metadata", "--position", "at.json")
    assert [row.pop("value")["id"] for row in rows] == [2, 3, 4, 5]
    since = rows[1].pop("time")
    assert rows[1] == {"partition": a, "number": 1, "key": None, "headers": []}
    assert sorted(row["id"] for row in read("--since", since)) == [3, 4, 5]
    assert sorted(row["id"] for row in read("--number", f"{a}=2", "--number", f"{b}=2")) == [4, 5]
    assert cli("journals", "read", a, "--since", since) == '{"id":3}\n{"id":5}\n'
    assert cli("journals", "read", a, "--number", "2") == '{"id":5}\n'
    client.append(b, b'{"id":6}\n')
    assert read("--last", "4", "--position", "at.json") == [{"id": 6}]
    assert "Name the one" in cli.fails("tables", "read", unique, "--number", "1")
    assert "Choose one" in cli.run("tables", "read", unique, "--last=1", "--since=1h", status=2)[1]
