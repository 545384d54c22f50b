"""Limits and pauses, made small on a door in this process."""

import asyncio
import contextlib
import socket

import aiohttp
import pytest

import newsreel
from newsreel.broker.scheduling import Threads
from newsreel.broker.server.staging import Staging
from newsreel.gateway.doors import Doors
from newsreel.gateway.http.server import HttpServer
from newsreel.gateway.http.tables import dealing, posting, reading, streams
from newsreel.gateway.http.tables.door import TableDoor
from newsreel.gateway.port.security import Security
from newsreel.model.environment import SYSTEM
from newsreel.testing import BrokerProcess, Secrets, eventually
from tests.gateway.http.caller import EVENTS, Caller, fits


@contextlib.asynccontextmanager
async def door_to(broker, folder, security):
    staging = Staging(folder)
    doors = Doors(
        security,
        loopback=True,
        url=broker.url,
        zone="local",
        native=None,
        staging=staging,
        table_of={}.get,
    )
    server, tables = HttpServer(doors), TableDoor(doors, Threads(SYSTEM))
    tables.add_to(server)
    loop = asyncio.get_running_loop()
    async with await loop.create_server(server.protocol_factory, "127.0.0.1", 0) as listener:
        url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}/~tables/"
        async with aiohttp.ClientSession(url) as session:
            yield session
        await server.close()
    await tables.close()
    await doors.close()
    assert (staging.appends, staging.bytes) == (0, 0)


@pytest.fixture
async def door(newsreel_broker, tmp_path):
    async with door_to(newsreel_broker, tmp_path, Security()) as session:
        yield session


async def status_of(request):
    async with request as response:
        return response.status


async def test_a_quiet_stream_has_heartbeats_that_spoil_no_row(door, make, monkeypatch):
    monkeypatch.setattr(reading, "HEARTBEAT_SECONDS", 0.01)
    table = make()
    async with door.get(table.table, headers=EVENTS) as events:
        await events.content.readuntil(b"}\n\n")
        assert await events.content.readexactly(6) == b":\n\n:\n\n"
    async with door.get(table.table, params={"follow": "true"}) as lines:
        assert await lines.content.readexactly(2) == b"  "
        table.add({"id": 1})
        assert (await lines.content.readline()).lstrip(b" ") == b'{"id":1}\n'


async def test_readers_are_limited_and_one_that_stalls_loses_its_place(door, make, monkeypatch):
    monkeypatch.setattr(reading, "MAX_READERS", 1)
    monkeypatch.setattr(streams, "STALL_SECONDS", 0.5)
    table = make()
    table.add([{"text": "x" * 100_000}] * 120)

    async def is_served():
        return await status_of(door.get(table.table, params={"since": "head"})) == 200

    async with door.get(table.table, params={"since": "head", "follow": "true"}):
        assert not await is_served()
        # Any status but 200 would stop an EventSource for good.
        async with door.get(table.table, headers=EVENTS) as refused:
            assert refused.status == 200
            assert 'event: error\ndata: {"error":"UnavailableError"' in await refused.text()
    await eventually(is_served)

    with contextlib.closing(socket.socket()) as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stalled.connect(("127.0.0.1", refused.url.port))
        request = f"GET /~tables/{table.table}?follow=true HTTP/1.1\r\nHost: localhost\r\n\r\n"
        stalled.sendall(request.encode())
        assert (await asyncio.to_thread(stalled.recv, 12)) == b"HTTP/1.1 200"
        assert await status_of(door.post(table.table, json={"id": 1})) == 200
        await eventually(is_served)


async def test_a_body_is_limited_as_it_comes_and_as_it_is_stored(door, make, monkeypatch):
    monkeypatch.setattr(posting, "MAX_BODY_BYTES", 1000)
    monkeypatch.setattr(dealing, "MAX_STORED_BYTES", 2000)
    table = make()

    async def chunks():
        for _ in range(501):
            yield b"{}"

    assert await status_of(door.post(table.table, data=chunks())) == 413
    wide = {"header": f"note:{'x' * 100}"}
    assert await status_of(door.post(table.table, data=b"{}" * 20, params=wide)) == 413
    assert table.rows() == []


@pytest.mark.long
async def test_rows_that_are_on_their_way_when_a_token_lapses_are_in_doubt(tmp_path):
    secrets = Secrets(tmp_path, tls=False)
    with BrokerProcess(tmp_path / "broker") as broker:
        with newsreel.connect(broker.url) as client:
            client.create_table("rides", key="id", partitions=2)

        async def body():
            broker.pause()
            yield b'{"id": 1} {"id": 2}'

        async with door_to(broker, tmp_path, Security(auth_keys=secrets.key)) as door:
            headers = {"Authorization": f"Bearer {secrets.token(seconds=2)}"}
            async with door.post("rides", data=body(), headers=headers, expect100=True) as answer:
                error = fits("Error", await answer.json())
            broker.resume()
            assert (answer.status, error["error"]) == (504, "OutcomeUnknownError")
            assert "all of these rows, or none" in error["message"]
            # Its caller has gone, and the broker behind this door checks no token.
            rows = await eventually(Caller(broker.url, "rides").rows)
            assert sorted(row["id"] for row in rows) == [1, 2]
