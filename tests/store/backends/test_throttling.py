"""A store that asks for time gets it, and no other failure waits."""

import contextlib
import dataclasses
import itertools
import socket
import subprocess
import sys
import threading
import time

import pytest

from newsreel.model.errors import StoreError
from newsreel.model.fragment import Codec
from newsreel.store.backends import remote
from newsreel.store.fragments import read_fragment, signed, write_fragment
from newsreel.store.parallel import in_parallel
from newsreel.store.urls import open_store
from newsreel.testing.ports import free_port
from tests.support.scripted_http import Reply, ScriptedServer, forward

MIB = 1 << 20
SLOW_DOWN = Reply(503, b"<Error><Code>SlowDown</Code></Error>")


@pytest.fixture
def brisk(short_retries, monkeypatch):
    """Short pauses, and all the time in the world for a store that is overloaded."""
    policy = dataclasses.replace(remote.RETRY_POLICY, overloaded_seconds=600)
    monkeypatch.setattr(remote, "RETRY_POLICY", policy)


@pytest.mark.parametrize(
    ("kind", "options", "refusal"),
    [
        ("s3", "", SLOW_DOWN),
        ("s3", "&acl=private", SLOW_DOWN),
        ("gcs", "", Reply(429)),
        ("azure", "", Reply(503, b"<Error><Code>ServerBusy</Code></Error>")),
    ],
)
def test_every_request_outlasts_more_refusals_than_it_has_retries(
    signed_in, brisk, kind, options, refusal
):
    server, turns = signed_in(kind), itertools.count(1)
    port = server.server_port if kind == "gcs" else server.port
    with ScriptedServer(lambda it: refusal if next(turns) % 9 else forward(it, port)) as door:
        url = server.new_url().replace(f":{port}", f":{door.server_port}") + options
        store = open_store(url)
        fragment = write_fragment(url, "busy", 0, 2, Codec.NONE, "", lambda: [b"ok"])
        assert list(store.get(fragment.path, 1)) == [b"k"]
        assert list(read_fragment(fragment, signed_url=signed([fragment], 60)[0].url)) == [b"ok"]
        store.delete(fragment.path)
        store.put("large", [bytes(8 * MIB + 1)])
        assert [(blob.path, blob.size) for blob in store.list("")] == [("large", 8 * MIB + 1)]


def test_a_listing_that_is_throttled_midway_gives_each_file_once(s3, brisk):
    names, refusals = [f"{number:04}" for number in range(1500)], iter(range(8))

    def answer(request):
        later = "continuation-token" in request.target
        if later and next(refusals, None) is not None:
            return SLOW_DOWN
        rest = "<Size>1</Size><LastModified>2024-01-01T00:00:00Z</LastModified>"
        page = names[1000:] if later else names[:1000]
        body = "".join(f"<Contents><Key>{name}</Key>{rest}</Contents>" for name in page)
        body += "" if later else "<NextContinuationToken>more</NextContinuationToken>"
        return Reply(200, f"<ListBucketResult>{body}</ListBucketResult>".encode())

    with ScriptedServer(answer) as server:
        store = open_store(f"s3://lake/?endpoint={server.endpoint}")
        assert [blob.path for blob in store.list("")] == names


def test_by_default_seconds_of_throttling_are_ridden_out_with_few_requests(s3, proxy):
    url = s3.new_url(endpoint=proxy.endpoint)
    [fragment] = signed([write_fragment(url, "busy", 0, 2, Codec.NONE, "", lambda: [b"ok"])], 600)
    until = time.monotonic() + 6.5
    proxy.script = lambda it: SLOW_DOWN if time.monotonic() < until else forward(it, s3.port)
    proxy.requests.clear()
    ways = [None, fragment.url]
    found = in_parallel(lambda way: list(read_fragment(fragment, signed_url=way)), ways, 2)
    assert found == [[b"ok"], [b"ok"]]
    assert len(proxy.requests) <= 26


def cut_short(request):
    headers = {"etag": "1", "last-modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
    headers["content-range"] = "bytes 0-2/3"
    return Reply(206 if "range" in request.headers else 200, b"cut", headers, cut_after=0)


def failure_of(url):
    with pytest.raises(StoreError) as caught:
        list(open_store(url).get("a"))
    return caught.value


@pytest.mark.parametrize("kind", ["s3", "gcs"])
def test_only_a_store_that_is_reached_and_fails_is_temporary(signed_in, short_retries, kind):
    signed_in(kind)
    start = f"{'gs' if kind == 'gcs' else kind}://lake/?endpoint="
    for status, temporary in [(403, False), (400, False), (503, True), (429, True)]:
        with ScriptedServer(lambda request, status=status: Reply(status)) as server:
            error = failure_of(start + server.endpoint)
            assert (error.http_status, error.temporary) == (status, temporary)
            assert (len(server.requests) > 1) == temporary
    with ScriptedServer(cut_short) as server:
        assert failure_of(start + server.endpoint).temporary


@pytest.mark.parametrize("kind", ["s3", "gcs"])
def test_a_store_that_cannot_be_reached_is_not_waited_for(signed_in, brisk, monkeypatch, kind):
    signed_in(kind)
    start = f"{'gs' if kind == 'gcs' else kind}://lake/?endpoint=http://127.0.0.1:"
    error = failure_of(f"{start}{free_port()}")
    assert ("connection was refused" in str(error), error.temporary) == (True, False)
    policy = dataclasses.replace(remote.RETRY_POLICY, connect_seconds=0.1, retries=1)
    monkeypatch.setattr(remote, "RETRY_POLICY", policy)
    # A full backlog drops packets, as a firewall does.
    with socket.create_server(("127.0.0.1", 0), backlog=0) as full, contextlib.ExitStack() as held:
        held.enter_context(socket.create_connection(full.getsockname()))
        error = failure_of(f"{start}{full.getsockname()[1]}")
    assert ("did not answer in time" in str(error), error.temporary) == (True, False)


def test_parallel_requests_keep_their_order_and_stop_at_a_failure():
    together = threading.Barrier(4, timeout=60)
    assert in_parallel(lambda it: (together.wait(), it)[1], range(40), 4) == list(range(40))
    assert in_parallel(str, [], 4) == []
    with pytest.raises(ZeroDivisionError):
        in_parallel(lambda it: 1 / (it - 9), itertools.count(), 4)


def test_parallel_requests_do_not_hold_up_an_exit():
    program = (
        "import threading, time; from newsreel.store.parallel import in_parallel\n"
        "begun = threading.Event()\n"
        "work = (lambda _: (begun.set(), time.sleep(600)), range(9), 4)\n"
        "threading.Thread(target=in_parallel, args=work, daemon=True).start(); begun.wait()"
    )
    assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == 0
