"""The HTTP door of a real broker. Limits are tried on a gateway in this process, over it."""

import asyncio
import email.utils
import hashlib
import http.client
import json
import random
import socket
import subprocess
import urllib.parse
import uuid

import pytest

import newsreel
import newsreel.gateway.upload
from newsreel.broker.server.staging import Staging
from newsreel.gateway.doors import Doors
from newsreel.gateway.http.journals import make_http_server
from newsreel.gateway.port.security import Security
from newsreel.testing import eventually


@pytest.fixture
def name(client):
    name = f"http/{uuid.uuid4().hex}/part=000"
    client.apply(newsreel.JournalSpec(name))
    return name


def open_request(url, method, path, body=None, headers=None):
    connection = http.client.HTTPConnection(urllib.parse.urlsplit(url).netloc, timeout=60)
    connection.request(method, f"/{path}", body, {"Connection": "close"} | (headers or {}))
    return connection.getresponse()


def request(*args, **options):
    with open_request(*args, **options) as response:
        return response.status, response.headers, response.read()


def start_upload(url, name, size, sent):
    address = urllib.parse.urlsplit(url)
    upload = socket.create_connection((address.hostname, address.port), timeout=60)
    head = f"PUT /{name} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size}\r\n\r\n"
    upload.sendall(head.encode() + bytes(sent))
    return upload


def test_a_curl_tail_sees_curl_puts(newsreel_broker, name, tmp_path):
    curl = ["curl", "--silent", "--show-error", "--fail", "--noproxy", "*"]
    url = f"{newsreel_broker.url}/{name}"
    large = random.Random(1).randbytes(3 << 20)
    (tmp_path / "large").write_bytes(large)
    with subprocess.Popen([*curl, "-N", f"{url}?block=true"], stdout=subprocess.PIPE) as tail:
        try:
            for arguments, expected in [
                (["-X", "PUT", "--data-binary", "one\n"], b"one\n"),
                (["-T", tmp_path / "large"], large),
                (["-T", "-"], b"piped\n"),
            ]:
                subprocess.run([*curl, *arguments, url], input=b"piped\n", check=True)
                assert tail.stdout.read(len(expected)) == expected
        finally:
            tail.kill()


def test_headers_say_where_bytes_lie(newsreel_broker, client, name):
    client.append(name, b"abc")
    status, headers, _ = request(newsreel_broker.url, "PUT", name, b"<script>")
    assert (status, headers["X-Commit-Begin"], headers["X-Commit-End"]) == (204, "3", "11")
    assert headers["X-Commit-SHA1-Sum"] == hashlib.sha1(b"<script>").hexdigest()
    for method, expected in [("GET", b"<script>"), ("HEAD", b"")]:
        status, headers, body = request(newsreel_broker.url, method, f"{name}?offset=3")
        assert (status, body, headers["X-Write-Head"]) == (206, expected, "11")
        assert headers["Content-Range"] == f"bytes 3-{2**63 - 1}/{2**63 - 1}"
        assert headers["Content-Type"] == "application/octet-stream"
        assert headers["X-Content-Type-Options"] == "nosniff"


def test_headers_name_the_route_and_the_fragment(newsreel_broker, client, name):
    url, [broker] = newsreel_broker.url, client.brokers()
    client.append(name, b"stored")
    client.flush(name)
    written = request(url, "PUT", name, b"open")[1]
    stored, unstored, beyond = (request(url, "HEAD", f"{name}?offset={n}")[1] for n in (2, 7, 10))
    for headers in (written, stored, unstored, beyond):
        assert headers["Location"] == f"{url}/{name}"
        token = f'members:<zone:"local" suffix:"{broker.id}" > endpoints:"{url}"'
        assert headers["X-Route-Token"] == token
    file = client.fragments(name)[0]
    assert stored["X-Fragment-Name"] == file.path.rpartition("/")[2]
    modified = email.utils.parsedate_to_datetime(stored["X-Fragment-Last-Modified"])
    assert modified.timestamp() == int(file.mod_time)
    assert unstored["X-Fragment-Name"] == f"{6:016x}-{10:016x}-{'0' * 40}.gz"
    assert "X-Fragment-Last-Modified" not in unstored


def exchange(url, *requests):
    """The raw answers to requests on one connection."""
    address = urllib.parse.urlsplit(url)
    with socket.create_connection((address.hostname, address.port), timeout=60) as connection:
        connection.sendall(
            "".join(f"{one}\r\nHost: localhost\r\n\r\n" for one in requests).encode()
        )
        return connection.makefile("rb").read()


def test_a_read_ends_with_a_trailer_and_the_connection_goes_on(newsreel_broker, client, name):
    client.append(name, b"abc")
    answers = exchange(newsreel_broker.url, f"GET /{name} HTTP/1.1", f"GET /{name};note HTTP/1.0")
    first, _, second = answers.partition(b"HTTP/1.0 206")
    assert b"Trailer: X-Close-Error\r\n" in first
    assert first.endswith(b"3\r\nabc\r\n0\r\nX-Close-Error: OFFSET_NOT_YET_AVAILABLE\r\n\r\n")
    assert b"Content-Length: 3\r\n" in second
    assert second.endswith(b"\r\n\r\nabc")


def test_gaps_are_never_passed_in_silence(newsreel_broker, client, name):
    url = newsreel_broker.url
    for content in (b"aa", b"bb", b"cc", b"dd"):
        client.append(name, content)
        client.flush(name)
    client.prune(name, end=2)
    client.prune(name, begin=4, end=6)
    assert request(url, "GET", f"{name}?offset=1")[0] == 410
    with open_request(url, "GET", f"{name}?offset=0") as response:
        assert response.headers["Content-Range"].startswith("bytes 2-")
        with pytest.raises(http.client.IncompleteRead):
            response.read()
    answer = exchange(url, f"GET /{name} HTTP/1.1\r\nTE: trailers\r\nConnection: close")
    assert answer.endswith(b"bb\r\n0\r\nX-Close-Error: offset jump\r\n\r\n")


@pytest.mark.parametrize("name", ["debug/ready", "debug/metrics", "v1/journals/list"])
def test_no_route_hides_a_journal(newsreel_broker, client, name):
    client.apply(newsreel.JournalSpec(name))
    assert request(newsreel_broker.url, "PUT", name, b"mine")[0] == 204
    assert request(newsreel_broker.url, "GET", f"{name}?offset=0")[2] == b"mine"


def post_json(url, path, body):
    status, headers, lines = request(url, "POST", path, body)
    assert headers.get_content_type() == "application/json"
    return status, [json.loads(line) for line in lines.splitlines()]


def test_json_routes_list_and_read(newsreel_broker, client, name):
    client.append(name, b"hello")
    selector = {"include": {"labels": [{"name": "name", "value": name}]}}
    body = json.dumps({"selector": selector})
    status, [line] = post_json(newsreel_broker.url, "v1/journals/list", body)
    [journal] = line["result"]["journals"]
    assert (status, line["result"]["status"], journal["spec"]["name"]) == (200, "OK", name)
    assert journal["modRevision"] == str(client.journal(name).revision)
    assert (journal["spec"]["suspend"], journal["spec"]["flags"]) == (None, 0)

    body = json.dumps({"journal": name, "end_offset": 4})
    _, (announced, content) = post_json(newsreel_broker.url, "v1/journals/read", body)
    assert (announced["result"]["writeHead"], announced["result"]["content"]) == ("5", None)
    assert content["result"] == {
        "status": "OK",
        "header": None,
        "offset": "0",
        "writeHead": "0",
        "fragment": None,
        "fragmentUrl": "",
        "content": "aGVsbA==",
    }


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"{", 400, "not a ReadRequest"),
        (b"[]", 400, "no object"),
        (b"\xff\xfe\xfd", 400, "not a ReadRequest"),
        (b'{"journal": "a/b/c", "ofset": 1}', 400, "ofset"),
        (b'{"journal": "a/b/c", "offset": 1e999}', 400, "not a ReadRequest"),
        (b'{"journal": "a/b/c", "header": 3}', 400, "not a ReadRequest"),
        (b'{"journal": "a"}', 400, "1 bytes long"),
        pytest.param(b"[" * 100_000, 400, "not a ReadRequest", id="deep"),
        pytest.param(b" " * ((4 << 20) + 1), 413, "at most", id="large"),
    ],
)
def test_a_json_mistake_gets_its_status(newsreel_broker, body, status, cause):
    answer, [line] = post_json(newsreel_broker.url, "v1/journals/read", body)
    assert answer == line["error"]["httpCode"] == status
    assert cause in line["error"]["message"]


def test_a_tail_from_the_head_skips_the_past(newsreel_broker, client, name):
    client.append(name, b"old\n")
    with open_request(newsreel_broker.url, "GET", f"{name}?offset=-1&block=true") as tail:
        client.append(name, b"new\n")
        assert tail.readline() == b"new\n"


def test_names_are_percent_decoded_once(newsreel_broker, client):
    client.apply(newsreel.JournalSpec("http/blå+%41"))
    assert request(newsreel_broker.url, "PUT", "http/bl%C3%A5+%2541", b"x")[0] == 204
    assert client.head("http/blå+%41").offset == 1


@pytest.mark.parametrize(
    ("method", "path", "headers", "status", "cause"),
    [
        ("GET", "{}x", {}, 404, "Did you mean"),
        ("PUT", "{}x", {}, 404, "JOURNAL_NOT_FOUND"),
        ("PUT", "{}x", {"Expect": "100-continue"}, 404, "Did you mean"),
        ("PUT", "", {}, 404, "newsreel broker"),
        ("GET", "~nothing", {}, 404, "nothing at this path"),
        ("GET", "{};", {}, 400, "the part after ';'"),
        ("GET", "a/../../etc", {}, 400, "not a clean path"),
        ("GET", "%3Cb%3E%FF", {}, 400, "holds '<'"),
        ("GET", "{}", {}, 416, "block=true"),
        ("GET", "{}?offset=-2", {}, 400, "neither a byte offset"),
        ("GET", "{}?offset=9223372036854775808", {}, 400, "neither a byte offset"),
        ("GET", "{}?offset=1&offset=2", {}, 400, "repeated"),
        ("GET", "{}?block=maybe", {}, 400, "neither true nor false"),
        ("GET", "{}?ofset=1", {}, 400, "Did you mean 'offset'?"),
        ("PUT", "{}?offset=1", {}, 400, "PUT takes none"),
        ("PUT", "{}", {"Content-Encoding": "gzip"}, 415, "Content-Encoding"),
        ("PUT", "{}", {"Content-Length": str(1 << 50)}, 413, "at most"),
        ("POST", "{}", {}, 405, "append with PUT"),
        ("PUT", "{}", {"Host": "localhost.example.com"}, 403, "only localhost"),
        ("PUT", "{}", {"Origin": "http://localhost:1"}, 403, "another origin"),
        ("GET", "{}", {"Origin": "null"}, 403, "another origin"),
    ],
)
def test_a_mistake_gets_its_status_and_appends_nothing(
    newsreel_broker, client, name, method, path, headers, status, cause
):
    answer = request(newsreel_broker.url, method, path.format(name), b"x", headers)
    assert (answer[0], answer[1].get_content_type()) == (status, "text/plain")
    assert cause in answer[2].decode()
    assert client.head(name).offset == 0


@pytest.mark.parametrize(
    ("flags", "method", "query"),
    [("O_RDONLY", "PUT", ""), ("O_WRONLY", "GET", ""), ("O_WRONLY", "GET", "?block=1&offset=-1")],
)
def test_flags_forbid(newsreel_broker, client, name, flags, method, query):
    client.append(name, b"x")
    client.apply(newsreel.JournalSpec(name, flags=flags))
    assert request(newsreel_broker.url, method, name + query, b"x")[0] == 403


def test_a_read_that_breaks_does_not_look_complete(newsreel_broker, client, name):
    client.append(name, b"before\n")
    with open_request(newsreel_broker.url, "GET", f"{name}?block=true") as tail:
        assert tail.readline() == b"before\n"
        client.delete(name)
        with pytest.raises(http.client.IncompleteRead):
            tail.read()


@pytest.fixture
async def door(newsreel_broker, tmp_path):
    """A gateway in this process: what counts its uploads, and its URL."""
    staging = Staging(tmp_path / "staging")
    staging.folder.mkdir()
    url = newsreel_broker.url
    doors = Doors(
        Security(),
        loopback=False,
        url=url,
        zone="local",
        native=None,
        staging=staging,
        table_of={}.get,
    )
    server = make_http_server(doors, readiness=lambda: (503, "not ready"))
    loop = asyncio.get_running_loop()
    async with await loop.create_server(server.protocol_factory, "127.0.0.1", 0) as listener:
        yield staging, f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        await server.close()
    await doors.close()


async def test_any_host_may_ask_a_networked_broker_whether_it_is_ready(door):
    headers = {"Host": "broker-1.example.com"}
    assert (await asyncio.to_thread(request, door[1], "GET", "debug/ready", None, headers))[
        0
    ] == 503


async def test_an_unfinished_upload_delays_nobody_and_leaves_nothing(door, client, name, tmp_path):
    staging, url = door
    with await asyncio.to_thread(start_upload, url, name, 2 << 20, 1 << 20):
        await eventually(lambda: staging.appends == 1)
        assert (await asyncio.to_thread(request, url, "PUT", name, b"other"))[0] == 204
    await eventually(lambda: staging.appends == 0)
    assert client.head(name).offset == len(b"other")
    assert list((tmp_path / "staging").iterdir()) == []


async def test_a_malformed_request_is_answered_and_not_logged(door, caplog):
    with start_upload(door[1], "a b c", 0, 0) as upload:
        assert b" 400 " in await asyncio.to_thread(upload.recv, 100)
    assert caplog.records == []


async def test_a_silent_upload_times_out(door, name, monkeypatch):
    monkeypatch.setattr(newsreel.gateway.upload, "IDLE_SECONDS", 0.05)
    with start_upload(door[1], name, 10, 5) as upload:
        assert (await asyncio.to_thread(upload.recv, 100)).startswith(b"HTTP/1.1 408")


async def test_uploads_are_limited_in_number_and_size(door, client, name, monkeypatch):
    staging, url = door
    staging.max_append = 10
    monkeypatch.setattr("newsreel.broker.server.staging.MAX_STAGED_APPENDS", 1)
    assert (await asyncio.to_thread(request, url, "PUT", name, iter([b"chunked"] * 2)))[0] == 413
    with start_upload(url, name, 10, 5):
        await eventually(lambda: staging.appends == 1)
        assert (await asyncio.to_thread(request, url, "PUT", name, b"x"))[0] == 503
    assert client.head(name).offset == 0


async def test_an_upload_that_the_disk_cannot_take_says_so(door, name, tmp_path):
    (tmp_path / "staging").rmdir()
    status, _, body = await asyncio.to_thread(request, door[1], "PUT", name, bytes(300 << 10))
    assert (status, body.endswith(b"Nothing was appended.\n")) == (507, True)


async def test_a_tail_whose_client_left_is_ended(door, name):
    def tails():
        stacks = (task.get_coro().__qualname__ for task in asyncio.all_tasks())
        return sum(stack.startswith("RequestHandler.") for stack in stacks)

    with await asyncio.to_thread(open_request, door[1], "GET", f"{name}?block=true"):
        assert tails() > 0
    await eventually(lambda: tails() == 0)


def test_a_table_takes_rows_as_people_send_them_and_nothing_else(newsreel_broker, client):
    table = client.create_table(f"t{uuid.uuid4().hex}", schema={"n": "int", "m": "int"})
    url, name = newsreel_broker.url, table.journals[0]
    status, headers, _ = request(url, "PUT", name, b'{"n":1}')
    assert (status, headers["X-Commit-End"]) == (204, "8")
    for body in (b'{"n":2}\n{"n":', b'{"n":2}\n{"n":"x"}\n', b'{"n":2}\n' + bytes(2 << 20)):
        status, _, answer = request(url, "PUT", name, body)
        assert (status, answer[:9]) == (400, b"record 2 ")
    client.alter_table(table.name, drop="n")
    client.alter_table(table.name, add={"n": "string"})
    assert request(url, "PUT", name, b'\xef\xbb\xbf{"n":"a"}\r\n{"n":"b"}')[0] == 204
    rows = [message.value.get("n") for message in client.subscribe(f"name={name}", follow=False)]
    assert rows == [None, "a", "b"]
