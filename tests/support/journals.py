"""Helpers for tests that append to journals and check what became of the bytes."""

import asyncio
import gzip
import hashlib
import itertools
import secrets

from newsreel.client.blocking import inner
from newsreel.client.content import take_content
from newsreel.client.journals import JournalClient, submit_content
from newsreel.model.errors import NewsreelError
from newsreel.model.registers import Conditions
from newsreel.model.spec import FragmentSpec, JournalSpec
from newsreel.model.table import ANY_VERSION


async def make_journal(client, *, length=None, fragment=None, **fields):
    name = f"test/{secrets.token_hex(6)}"
    options = dict(fragment or {}) | ({"length": length} if length else {})
    await client.apply(JournalSpec(name, fragment=FragmentSpec(**options), **fields))
    return name


def append_unchecked(client, journal, data):
    """Appends bytes that need not fit the journal's table. Await it if the client is async."""
    if not isinstance(client, JournalClient):
        return inner(client).call(append_unchecked, journal, data)
    return _append_stamped(client, journal, data)


async def _append_stamped(client, journal, data):
    table = (await client.journal(journal)).table
    conditions = table and Conditions(table=(table.id, ANY_VERSION))
    return await submit_content(client, journal, take_content(data), conditions)


async def read_all(client, name, offset=0, **options):
    return b"".join([chunk.data async for chunk in client.read(name, offset, **options)])


async def refusal(url, operation, cause):
    """The error of `operation(client)` that says `cause`, which clients retry until they time out.

    A slow broker may not get as far as that cause in a short timeout, so it is given longer ones.
    """
    for timeout in (0.25, 1, 4, 16):
        async with JournalClient(url, timeout=timeout) as client:
            try:
                await operation(client)
            except NewsreelError as error:
                if cause in (said := str(error)):
                    return error
            else:
                raise AssertionError(f"it was not refused with {cause!r}")
    raise AssertionError(f"it was refused with {said!r}, not {cause!r}")


def stored_files(store, name):
    """Begin, end and content of each gzip file, read without newsreel and checked by its name."""
    files = []
    for path in sorted((store / name).rglob("*.gz"), key=lambda path: path.name):
        begin, end, sha1 = path.stem.split("-")
        content = gzip.decompress(path.read_bytes())
        assert hashlib.sha1(content).hexdigest() == sha1
        assert len(content) == int(end, 16) - int(begin, 16)
        files.append((int(begin, 16), int(end, 16), content))
    assert all(one[1] <= other[0] for one, other in itertools.pairwise(files)), "files overlap"
    return files


def stored_bytes(store, name):
    return b"".join(content for _, _, content in stored_files(store, name))


def spool_files(broker):
    return sorted((broker.data / "spool").glob("*.spool"))


def alter(path, marker):
    """Flip one bit of `marker` where the file has it."""
    content = bytearray(path.read_bytes())
    content[content.index(marker)] ^= 1
    path.write_bytes(content)


def cut_at(path, marker):
    content = path.read_bytes()
    path.write_bytes(content[: content.index(marker)])


class Load:
    """Keeps numbered appends in flight on journals, and checks them against what is read back."""

    def __init__(self, client, names, in_flight=8, pause=0.002):
        self.acknowledged = {name: [] for name in names}
        self._client = client
        self._in_flight = in_flight
        self._pause = pause
        self._stopping = False

    async def __aenter__(self):
        self._tasks = [asyncio.create_task(self._write(name)) for name in self.acknowledged]
        await self.progress()
        return self

    async def __aexit__(self, error_type, *_):
        self._stopping = True
        if error_type is not None:
            for task in self._tasks:
                task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=error_type is not None)

    async def progress(self, more=20):
        """Wait until every journal has acknowledged more appends."""
        goals = {name: len(done) + more for name, done in self.acknowledged.items()}
        async with asyncio.timeout(60):
            while any(len(self.acknowledged[name]) < goal for name, goal in goals.items()):
                for task in self._tasks:
                    if task.done():
                        task.result()
                await asyncio.sleep(0.005)

    def expected(self, name):
        """No append failed, so they must tile the journal in the order of their numbers."""
        offset = 0
        for commit, data in self.acknowledged[name]:
            assert (commit.begin, commit.end) == (offset, offset + len(data))
            offset = commit.end
        return b"".join(data for _, data in self.acknowledged[name])

    async def check(self, client):
        for name in self.acknowledged:
            assert await read_all(client, name) == self.expected(name)

    async def _write(self, name):
        pending = []
        for number in itertools.count():
            if not self._stopping:
                data = f"{name} {number} {'x' * (number % 150)}\n".encode()
                pending.append((self._client.submit(name, data), data))
                await asyncio.sleep(self._pause)
            elif not pending:
                return
            while pending and (
                self._stopping or len(pending) >= self._in_flight or pending[0][0].done()
            ):
                future, data = pending.pop(0)
                self.acknowledged[name].append((await future, data))
