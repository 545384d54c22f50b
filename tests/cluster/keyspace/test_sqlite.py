import asyncio
import contextlib
import resource
import sqlite3
import subprocess
import sys

import pytest

from newsreel.cluster.keyspace.base import Delete, Put
from newsreel.cluster.keyspace.sqlite import MAX_WATCH_BACKLOG, SqliteKeyspace
from newsreel.model.errors import DamagedDataError, DiskError, InvalidInputError, NewerFormatError


async def stored(path):
    keyspace = await SqliteKeyspace.open(path)
    snapshot = await keyspace.range("")
    await keyspace.close()
    return snapshot


async def test_reopening_keeps_keys_and_revisions_but_no_leased_key(tmp_path, sqlite_keyspace):
    keyspace = sqlite_keyspace
    lease = await keyspace.grant(60)
    await keyspace.transact({}, [Put(key, b"1") for key in ("kept", "deleted", "leased later")])
    await keyspace.transact({}, [Put("kept", b"2"), Put("leased later", b"2", lease)])
    last = await keyspace.transact({}, [Delete("deleted")])
    kept = await keyspace.get("kept")
    await keyspace.close()
    snapshot = await stored(tmp_path / "keyspace.db")
    assert (snapshot.revision, snapshot.changed) == (last, [kept])


async def test_a_killed_process_loses_no_acknowledged_transaction(tmp_path):
    script = """
import asyncio, itertools, sys
from newsreel.cluster.keyspace.base import Put
from newsreel.cluster.keyspace.sqlite import SqliteKeyspace
async def main():
    keyspace = await SqliteKeyspace.open(sys.argv[1])
    for number in itertools.count():
        await keyspace.transact({}, [Put("a", b"%d" % number), Put("b", b"%d" % number)])
        print(number, flush=True)
asyncio.run(main())
"""
    path = tmp_path / "keyspace.db"
    with subprocess.Popen([sys.executable, "-c", script, path], stdout=subprocess.PIPE) as writer:
        acknowledged = [next(writer.stdout) for _ in range(30)]
        writer.kill()
        acknowledged += writer.stdout
    a, b = (await stored(path)).changed
    assert a.value == b.value
    assert int(a.value) >= int(acknowledged[-1])


async def test_a_full_disk_refuses_only_what_needs_it(tmp_path, sqlite_keyspace):
    keyspace = sqlite_keyspace
    await keyspace.transact({}, [Put("a", b"old")])
    lease = await keyspace.grant(60)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        large, leased = await asyncio.gather(
            keyspace.transact({}, [Put("a", b"new"), Put("b", bytes(500_000))]),
            keyspace.transact({}, [Put("member", b"", lease)]),
            return_exceptions=True,
        )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert isinstance(large, DiskError)
    assert "Free some space" in str(large)
    assert (await keyspace.get("member")).revision == leased
    assert (await keyspace.get("a")).value == b"old"

    await keyspace.transact({"b": 0}, [Put("c", b"later")])
    await keyspace.close()
    entries = (await stored(tmp_path / "keyspace.db")).changed
    assert {entry.key: entry.value for entry in entries} == {"a": b"old", "c": b"later"}


async def test_a_cancelled_caller_leaves_memory_and_disk_alike(tmp_path, sqlite_keyspace):
    call = asyncio.create_task(sqlite_keyspace.transact({}, [Put("a", b"1")]))
    await asyncio.sleep(0)
    call.cancel()
    await sqlite_keyspace.transact({}, [Put("b", b"1")])
    in_memory = await sqlite_keyspace.range("")
    await sqlite_keyspace.close()
    assert await stored(tmp_path / "keyspace.db") == in_memory


async def test_a_watcher_far_behind_gets_a_snapshot(sqlite_keyspace):
    lease = await sqlite_keyspace.grant(60)
    async with contextlib.aclosing(sqlite_keyspace.watch("")) as updates:
        await anext(updates)
        for number in range(MAX_WATCH_BACKLOG + 5):
            await sqlite_keyspace.transact({}, [Put(str(number), b"", lease)])
        assert await anext(updates) == await sqlite_keyspace.range("")


async def test_a_file_that_cannot_be_used_is_named_and_left_alone(tmp_path, sqlite_keyspace):
    with pytest.raises(InvalidInputError, match="open in another process"):
        await SqliteKeyspace.open(tmp_path / "keyspace.db")

    (tmp_path / "notes").write_text("not a database " * 100)
    with pytest.raises(DamagedDataError, match="notes is damaged"):
        await SqliteKeyspace.open(tmp_path / "notes")
    with pytest.raises(DiskError, match="writable"):
        await SqliteKeyspace.open(tmp_path / "notes" / "keyspace.db")
    assert (tmp_path / "notes").read_text() == "not a database " * 100


async def test_a_newer_file_is_refused_and_left_alone(tmp_path):
    path = tmp_path / "newer.db"
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 2")
    before = path.read_bytes()
    with pytest.raises(NewerFormatError, match=r"newer\.db .* version 2.*Upgrade"):
        await SqliteKeyspace.open(path)
    assert path.read_bytes() == before
