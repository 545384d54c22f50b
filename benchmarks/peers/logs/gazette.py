"""A Gazette journal, at its primary broker. Gazette has no Python client, so these are ours.

Like its Go client, they join the appends that are waiting into one request. Requests go by gRPC
through grpcio, or as HTTP written straight to a socket.
"""

import asyncio
import contextlib
import http.client
import itertools
import socket
import urllib.parse
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks.peers import logs
from benchmarks.peers.servers.floor import dial
from benchmarks.peers.work import Venue
from newsreel.testing import wait_until
from tests.gateway.gazette.stubs import JournalStub, status

_PIECE_BYTES = 1 << 20


class Log(logs.Log):
    def __init__(self, venue: Venue, stack: contextlib.AsyncExitStack, grpc: bool = False) -> None:
        super().__init__(venue, stack)
        self._grpc, self._name = grpc, f"{venue.name}/part-000"

    async def create(self) -> None:
        anyone = self.stack.enter_context(JournalStub(self.venue.address.split(",")[0]))
        fragment = {
            "length": 64 << 20,
            "compression_codec": "NONE",
            "stores": ["file:///"],
            "refresh_interval": {"seconds": 300},
        }
        spec = {"name": self._name, "replication": self.venue.replicas, "fragment": fragment}
        assert status(anyone.upsert(spec)) == "OK"
        self.stack.callback(
            anyone.Apply, changes=[{"delete": self._name, "expect_mod_revision": -1}]
        )

        def primary() -> str | None:
            route = (found := anyone.listed(self._name)) and found.route
            placed = route and len(route.members) == self.venue.replicas and route.primary >= 0
            return route.endpoints[route.primary] if placed else None

        url = wait_until(primary)
        self._port = urllib.parse.urlsplit(url).port
        self._stub = self.stack.enter_context(JournalStub(url))
        wait_until(lambda: status(self._stub.append(self._name)) == "OK")

    async def append_all(self, payloads: Iterator[bytes], in_flight: int) -> None:
        """Small payloads go `in_flight` to a request. Large ones go side by side, a thread each."""
        first = next(payloads)
        payloads = itertools.chain([first], payloads)
        send = self._by_grpc if self._grpc else self._by_http
        if len(first) * in_flight < _PIECE_BYTES:
            send(iter(lambda: b"".join(itertools.islice(payloads, in_flight)), b""))
            return
        shared, loop = iter(list(payloads)), asyncio.get_running_loop()
        with ThreadPoolExecutor(in_flight) as threads:
            senders = [loop.run_in_executor(threads, send, shared) for _ in range(in_flight)]
            await asyncio.gather(*senders)

    async def contents(self) -> AsyncIterator[bytes | memoryview]:
        if self._grpc:
            for frame in self._stub.Read(journal=self._name):
                yield frame.content
            return
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request("GET", f"/{self._name}")
            response, buffer = connection.getresponse(), memoryview(bytearray(_PIECE_BYTES))
            while size := response.readinto(buffer):
                yield buffer[:size]

    def _by_grpc(self, requests: Iterator[bytes]) -> None:
        for request in requests:
            assert status(self._stub.append(self._name, request)) == "OK"

    def _by_http(self, requests: Iterator[bytes]) -> None:
        head = f"PUT /{self._name} HTTP/1.1\r\nHost: gazette\r\nContent-Length: %d\r\n\r\n".encode()
        with dial(self._port) as connection:
            for request in requests:
                connection.sendmsg([head % len(request), request])
                answer = _headers(connection)
                assert answer.startswith(b"HTTP/1.1 204"), answer


def _headers(connection: socket.socket) -> bytes:
    answer = b""
    while b"\r\n\r\n" not in answer and (piece := connection.recv(4096)):
        answer += piece
    return answer
