import asyncio

import pytest

from newsreel.cluster.keyspace.base import Delete, Entry, Put, Update
from newsreel.cluster.keyspace.mirror import Mirror, Versioned
from newsreel.model import envelope
from newsreel.model.errors import NewerFormatError, UnavailableError
from newsreel.testing import eventually


class ScriptedKeyspace:
    """The test decides when each update and each answer arrives."""

    def __init__(self):
        self.updates = asyncio.Queue()
        self.questions = asyncio.Queue()

    async def watch(self, prefix):
        while True:
            yield await self.updates.get()

    async def revision(self):
        answer = asyncio.Future()
        self.questions.put_nowait(answer)
        return await answer

    def snapshot(self, revision, **numbers):
        entries = [Entry(key, envelope.encode(number), 1, 1) for key, number in numbers.items()]
        self.updates.put_nowait(Update(revision, entries, snapshot=True))


async def let_tasks_run():
    for _ in range(10):
        await asyncio.sleep(0)


async def test_callbacks_see_the_whole_transaction_in_every_table(keyspace, spawn):
    mirror = Mirror(keyspace)
    numbers, words = mirror.key_range("numbers/", int), mirror.key_range("words/", str)
    assert mirror.key_range("numbers/", int) is numbers
    seen = []
    numbers.on_change(lambda name: 1 / 0)
    numbers.on_change(lambda name: seen.append((name, list(numbers), list(words))))
    spawn(mirror.run())
    await mirror.ready()

    puts = [Put("numbers/a/b", envelope.encode(1)), Put("words/c", envelope.encode("one"))]
    revision = await keyspace.transact({}, [*puts, Put("elsewhere", b"")])
    await mirror.reach(revision)
    assert numbers["a/b"] == Versioned(1, revision, revision)
    await keyspace.transact({}, [Delete(put.key) for put in puts])
    await mirror.catch_up()
    assert seen == [("a/b", ["a/b"], ["c"]), ("a/b", [], [])]


async def test_an_unreadable_value_is_never_silently_absent(sqlite_keyspace, spawn, caplog):
    async def write(operation):
        await mirror.reach(await sqlite_keyspace.transact({}, [operation]))

    mirror = Mirror(sqlite_keyspace)
    table = mirror.key_range("numbers/", int)
    spawn(mirror.run())
    await write(Put("numbers/a", envelope.encode(1)))
    await write(Put("numbers/a", b'{"version":9}'))
    assert "a" not in table
    assert table.revision("a") == mirror.revision
    assert "'numbers/a'" in str(table.unreadable["a"])
    assert (type(table.unreadable["a"]), table.unreadable["a"].version) == (NewerFormatError, 9)
    assert "version 9" in caplog.text
    await write(Put("numbers/a", envelope.encode(2)))
    assert (table["a"].value, table.unreadable) == (2, {})
    await write(Put("numbers/a", b"?"))
    await write(Delete("numbers/a"))
    assert (dict(table), table.unreadable, table.revision("a")) == ({}, {}, 0)


async def test_a_snapshot_reports_only_differences_even_at_reused_revisions(spawn):
    keyspace = ScriptedKeyspace()
    mirror = Mirror(keyspace)
    table, names = mirror.key_range("", int), []
    spawn(mirror.run())
    keyspace.snapshot(9, same=1, changed=1, gone=1)
    await mirror.ready()
    table.on_change(names.append)
    keyspace.snapshot(3, same=1, changed=2, new=1)
    await eventually(lambda: mirror.revision == 3)
    assert sorted(names) == ["changed", "gone", "new"]
    assert {name: row.value for name, row in table.items()} == {"same": 1, "changed": 2, "new": 1}


async def test_callers_share_a_round_trip_but_never_one_that_left_before_them(spawn):
    keyspace = ScriptedKeyspace()
    mirror = Mirror(keyspace)
    spawn(mirror.run())
    keyspace.snapshot(5)
    early = spawn(mirror.catch_up())
    first_question = await keyspace.questions.get()
    cancelled, *late = (spawn(mirror.catch_up()) for _ in range(50))
    await let_tasks_run()
    cancelled.cancel()
    first_question.set_result(5)
    await early

    (await keyspace.questions.get()).set_result(6)
    await let_tasks_run()
    assert not any(task.done() for task in late)
    keyspace.updates.put_nowait(Update(6, []))
    await asyncio.gather(*late)
    assert keyspace.questions.empty()


async def test_catching_up_after_a_wipe_waits_for_the_new_history(spawn):
    keyspace = ScriptedKeyspace()
    mirror = Mirror(keyspace)
    spawn(mirror.run())
    keyspace.snapshot(100)
    await mirror.ready()
    catching_up = spawn(mirror.catch_up())
    (await keyspace.questions.get()).set_result(2)
    await let_tasks_run()
    assert not catching_up.done()
    keyspace.snapshot(2)
    await catching_up


async def test_waiting_is_bounded():
    with pytest.raises(UnavailableError, match="still behind"):
        await Mirror(ScriptedKeyspace(), timeout_seconds=0.01).reach(1)
