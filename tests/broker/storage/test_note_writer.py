"""When a journal's notes are read and written again, with a keyspace that the test moves."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from newsreel.broker.storage import note_writer
from newsreel.broker.storage.table_notes import NotedTables
from newsreel.model.environment import SYSTEM
from newsreel.model.epoch import EpochRecord
from newsreel.model.errors import ArchivedError
from newsreel.model.spec import JournalSpec
from newsreel.store import notes
from newsreel.store.backends.folder import FolderStore
from newsreel.store.urls import normalise

CLOSED = EpochRecord(number=3, id="closed", start=10)
OPEN = EpochRecord(number=4, id="open", start=10, members=("me", "other"))


class Table(dict):
    def on_change(self, callback):
        self.changed = callback


class OneJournal:
    """The context of the broker "me"."""

    def __init__(self, store):
        self.env = SYSTEM
        self.settings = SimpleNamespace(store=store, lease_seconds=0)
        self.policy = SimpleNamespace(file_root="")
        self.specs, self.epochs = Table(rides=JournalSpec("rides")), Table(rides=CLOSED)
        self.members = Table(me=None, other=None)
        self.spec, self.record = self.specs.get, self.epochs.get
        self.primary, self.calls = "me", 0
        self.stores = lambda _: (store,)
        self.route = lambda _: (self.primary,)
        self.looks_after = lambda _: self.primary == "me"
        self.is_readable, self.is_mounted = lambda _: True, lambda _: False
        self.tables = SimpleNamespace(of=lambda _: None, records=Table(), ended=Table())
        self.noted_tables = NotedTables(None, self.tables, self.in_store, self.stores)
        self.warn = lambda what, error: pytest.fail(str(error))

    async def in_store(self, work, stores, function):
        self.calls += 1
        return function()

    def move_to(self, record):
        self.epochs["rides"] = record
        self.epochs.changed("rides")


@pytest.fixture
def context(tmp_path):
    return OneJournal(normalise(tmp_path))


@contextlib.asynccontextmanager
async def running(context):
    catalog = SimpleNamespace(on_deleted=[], store_checks=[])
    writer = note_writer.NoteWriter(SimpleNamespace(context=context, catalog=catalog))
    task = asyncio.create_task(writer.run())
    await asyncio.sleep(0)
    yield writer
    task.cancel()
    await asyncio.wait([task])


async def until(condition):
    async with asyncio.timeout(30):
        while not (found := condition()):
            await asyncio.sleep(0.002)
    return found


def note(context):
    return notes.read_journal_note(context.settings.store, "rides")


def claim(context):
    return notes.read_head_claim(context.settings.store, "rides")


async def test_a_note_is_renewed_and_one_that_is_gone_comes_back(context, tmp_path, monkeypatch):
    monkeypatch.setattr(note_writer, "_REVIEW_SECONDS", 0.003)
    async with running(context):
        await until(lambda: claim(context))
        [noted], [claimed] = (tmp_path.glob(f".newsreel/{one}/*") for one in ("journals", "heads"))
        written_at = noted.stat().st_mtime_ns
        await until(lambda: noted.stat().st_mtime_ns > written_at)
        noted.unlink()
        claimed.unlink()
        await until(lambda: note(context) and claim(context))
    assert claim(context).number < note(context).number == CLOSED.number


async def test_a_mended_claim_never_hides_an_opening_by_another_broker(context):
    async with running(context):
        await until(lambda: claim(context))
        context.primary = "other"
        context.move_to(OPEN)
        await until(lambda: claim(context).number >= note(context).number)


async def test_a_failover_asks_nothing_of_the_store(context):
    context.primary, context.epochs["rides"] = "other", OPEN
    async with running(context) as writer:
        context.primary = "me"
        context.move_to(replace(OPEN, number=5, id="next"))
        await writer.finish(30)
    assert context.calls == 0


async def test_what_a_dead_broker_left_unwritten_is_written(context):
    context.primary = "other"
    async with running(context):
        context.specs["rides"] = changed = JournalSpec("rides", {"owner": "ann"})
        context.specs.changed("rides")
        context.primary = "me"
        del context.members["other"]
        context.members.changed("other")
        assert (await until(lambda: note(context))).spec == changed


def test_an_archived_note_that_cannot_be_replaced_is_deleted_first(context, tmp_path, monkeypatch):
    store, put = context.settings.store, FolderStore.put
    notes.write_head_claim(store, notes.HeadClaim("rides", 0, 1))

    def put_as_azure(self, path, pieces, **options):
        if (tmp_path / path).exists():
            raise ArchivedError("BlobArchived", path=path)
        return put(self, path, pieces, **options)

    monkeypatch.setattr(FolderStore, "put", put_as_azure)
    notes.write_head_claim(store, notes.HeadClaim("rides", 10, 3))
    assert claim(context).number == 3
