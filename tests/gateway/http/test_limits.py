"""Limits and pauses, made small on a door in this process."""

import asyncio
import contextlib
import json
import socket

import aiohttp
import pytest

import newsreel
from newsreel.broker.scheduling import Threads
from newsreel.broker.server.staging import Staging
from newsreel.client.journals import read_known
from newsreel.gateway.client import DoorClient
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


@pytest.mark.parametrize("run", [20_000, 70])
async def test_the_last_rows_get_their_positions_as_they_are_sent(door, make, monkeypatch, run):
    table, sizes, write = make(key="id", partitions=3), [], streams.Stream.write
    await asyncio.to_thread(table.add, [{"id": n} for n in range(300)])
    monkeypatch.setattr(reading, "_SEND_BYTES", 1000)
    monkeypatch.setattr(reading, "_SORTED_ROWS", run)
    monkeypatch.setattr(
        streams.Stream, "write", lambda self, data: sizes.append(len(data)) or write(self, data)
    )

    async def read(query):
        async with door.get(f"{table.table}?metadata=true&{query}") as response:
            return [json.loads(line) async for line in response.content]

    rows = await read("last=200")
    assert len(rows) == 200
    assert max(sizes) < 1500
    for at in (0, 69, 70, 199):
        rest = await read(f"position={rows[at]['position']}")
        assert {one["value"]["id"] for one in rest} == {o["value"]["id"] for o in rows[at + 1 :]}


async def test_a_table_that_grows_as_its_last_rows_are_found_sends_each_once(
    client, door, make, monkeypatch
):
    table, require_table = make(key="id"), reading.require_table

    async def then_grow(*arguments):
        found = await require_table(*arguments)
        monkeypatch.undo()
        await asyncio.to_thread(client.alter_table, table.table, partitions=2)
        await asyncio.to_thread(table.add, [{"id": n} for n in range(8)])
        return found

    monkeypatch.setattr(reading, "require_table", then_grow)
    async with door.get(f"{table.table}?last=8&follow=true") as response:
        seen = [await response.content.readline() for _ in range(8)]
        await asyncio.to_thread(table.add, [{"id": n} for n in range(8, 16)])
        seen += [await response.content.readline() for _ in range(8)]
    assert sorted(json.loads(line)["id"] for line in seen) == list(range(16))


@pytest.mark.parametrize("is_stored", [False, True])
async def test_little_is_read_ahead_of_a_caller(client, make, newsreel_broker, is_stored):
    table = make()
    journal = f"{table.table}/part=000"
    await asyncio.to_thread(client.append, journal, b'{"text":"%s"}\n' % (b"x" * 999) * 20_000)
    if is_stored:
        await asyncio.to_thread(client.suspend, journal, force=True)
    door_client = DoorClient(newsreel_broker.url)
    sizes = [len(one.data) async for one in read_known(door_client, journal, 0, None, timed=True)]
    await door_client.close()
    assert sum(sizes) == client.head(journal).offset
    assert max(sizes) <= 256 << 10
