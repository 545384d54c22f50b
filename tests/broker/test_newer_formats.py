"""What a later release wrote is refused by name, and left as it is."""

import contextlib
import json

import pytest

from newsreel.cluster.keyspace.base import Put
from newsreel.cluster.keyspace.sqlite import SqliteKeyspace
from newsreel.model.errors import NewerFormatError
from newsreel.model.spec import JournalSpec
from newsreel.testing import StartError, eventually
from tests.support.journals import (
    append_unchecked,
    make_journal,
    read_all,
    spool_files,
    stored_bytes,
)

NEWER = b'{"version":99,"shaped":"otherwise"}'


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


async def swap(broker, key, value):
    """Replace a key of a stopped broker, and return what it held."""
    async with contextlib.AsyncExitStack() as stack:
        keyspace = await SqliteKeyspace.open(broker.data / "keyspace.db")
        stack.push_async_callback(keyspace.close)
        old = await keyspace.get(key)
        await keyspace.transact({}, [Put(key, value)])
        return old.value


def make_newer(note):
    note.write_text(json.dumps(json.loads(note.read_text()) | {"version": 99}))
    return note.read_text()


@pytest.mark.parametrize("size", [8, None], ids=["shorter than our header", "whole"])
async def test_a_newer_spool_stops_the_start_before_any_file_is_touched(broker, own_client, size):
    name = await make_journal(own_client)
    await own_client.append(name, b"abc")
    broker.kill()
    [spool] = spool_files(broker)
    ours = spool.read_bytes()
    spool.write_bytes((ours[:6] + bytes([99, 99 ^ 0xFF]) + ours[8:])[:size])
    # Recovery would delete the one and set the other aside.
    spool.with_name("0-0.spool").touch()
    spool.with_name("0-1.spool").write_bytes(b"damaged")
    before = contents(spool.parent)
    with pytest.raises(StartError, match=rf"{spool.name}.* format version 99.*Upgrade"):
        broker.start()
    assert contents(spool.parent) == before
    spool.write_bytes(ours)
    broker.start()
    assert await read_all(own_client, name) == b"abc"


@pytest.mark.parametrize("table", ["journals", "epochs"])
async def test_a_newer_key_is_neither_absent_nor_overwritten(broker, own_client, table):
    client, name, other = own_client, "rides/part=000", "fares"
    await client.apply(JournalSpec(name, labels={"table": "rides"}), JournalSpec(other))
    await append_unchecked(client, name, b"stored ")
    await client.flush(name)
    await append_unchecked(client, name, b"spooled")
    await eventually(lambda: len(list(broker.store.glob(".newsreel/journals/*.json"))) == 2)
    broker.kill()
    ours = await swap(broker, f"{table}/{name}", NEWER)
    broker.args = ["--drain-timeout=100ms"]
    broker.start()
    for request in (
        lambda: client.append(name, b"more"),
        lambda: client.head(name),
        lambda: read_all(client, name),
        lambda: client.journal(name),
        lambda: client.journals("table=rides"),
        lambda: client.apply(JournalSpec(name)),
        lambda: client.delete(name),
        lambda: client.suspend(name, force=True),
        lambda: client.reset_head(name),
        lambda: client.prune(name, end=7),
    ):
        with pytest.raises(NewerFormatError, match=f"{table}/{name}"):
            await request()
    assert [one.spec.name for one in await client.journals(f"name={other}")] == [other]
    [restored] = [one for one in await client.restore() if one.outcome != "exists"]
    assert restored.outcome == "failed"
    assert "format version 99" in restored.problem
    assert broker.terminate() == 1
    assert "format version 99" in broker.output().rpartition("Keep the data folder")[2]
    assert await swap(broker, f"{table}/{name}", ours) == NEWER
    broker.args = []
    broker.start()
    await client.flush(name)
    assert stored_bytes(broker.store, name) == b"stored spooled"


@pytest.mark.parametrize("key", ["journal-names", "assignments/brokers/rides"])
async def test_the_other_keys_of_a_journal_are_left_alone_too(broker, own_client, key):
    await own_client.apply(JournalSpec("rides"))
    await own_client.append("rides", b"abc")
    broker.terminate()
    await swap(broker, key, NEWER)
    broker.start()
    with pytest.raises(NewerFormatError, match=key):  # noqa: PT012
        await own_client.apply(JournalSpec("fares"))
        await own_client.append("rides", b"def")
    broker.terminate()
    assert await swap(broker, key, b"") == NEWER


async def test_a_newer_claim_of_the_head_keeps_the_journal_closed(broker, own_client):
    name = await make_journal(own_client)
    await own_client.append(name, b"abc")
    await own_client.suspend(name, force=True)
    [claim] = broker.store.glob(".newsreel/heads/*.json")
    newer = make_newer(claim)
    with pytest.raises(NewerFormatError, match="format version 99"):
        await own_client.append(name, b"def")
    assert claim.read_text() == newer


async def test_a_newer_note_outlasts_its_journal(broker, own_client):
    name = await make_journal(own_client)
    await own_client.append(name, b"abc")
    broker.terminate()
    [note] = broker.store.glob(".newsreel/journals/*.json")
    newer = make_newer(note)
    broker.start()
    await own_client.delete(name)
    assert broker.terminate() == 0
    assert note.read_text() == newer
    assert "format version 99" in broker.output()
