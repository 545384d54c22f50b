"""Checks journals against their stores' own listings and files, trusting no broker's index."""

import asyncio
import contextlib
import functools
import hashlib
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import msgspec

from newsreel.client.journals import JournalClient, credentials_of
from newsreel.model.epoch import LOST, PRUNED, Gap
from newsreel.model.errors import (
    BlobNotFoundError,
    DamagedDataError,
    GapError,
    HeadUnknownError,
    NewsreelError,
    NotAllowedError,
    StoreError,
    UnavailableError,
)
from newsreel.model.fragment import Codec, Fragment
from newsreel.model.gaps import Range, intersect, join, pruned_ranges, subtract
from newsreel.model.spec import Flags
from newsreel.store.fragments import list_fragments, read_fragment, verify_fragment
from newsreel.store.index import FragmentIndex
from newsreel.store.urls import local_folder

__all__ = ["Finding", "Verdict", "verify"]

S = TypeVar("S")
T = TypeVar("T")

_HARMLESS = (PRUNED, "unstored", "overlap")
_THREADS = 8
_JOURNALS_AT_ONCE = 8
# How long each journal waits for brokers that may never return.
_TIMEOUT_SECONDS = 5.0


class Finding(msgspec.Struct, frozen=True):
    """A range that is not in exactly one sound file.

    It is "pruned", "unstored" (brokers have it) or an "overlap" of files that agree; or else it is
    a fault: "lost", "damaged", a "conflict" of contents, or "unknown" if it cannot be checked.
    """

    kind: str
    begin: int
    end: int
    detail: str = ""

    @property
    def is_fault(self) -> bool:
        return self.kind not in _HARMLESS


class Verdict(msgspec.Struct, frozen=True):
    """`files` and `size` count what the stores hold, uncompressed."""

    journal: str
    files: int
    size: int
    findings: list[Finding]

    @property
    def is_sound(self) -> bool:
        return not any(finding.is_fault for finding in self.findings)


async def verify(
    client: JournalClient,
    names: Sequence[str],
    *,
    read: bool = True,
    progress: Callable[..., None] = lambda **_: None,
) -> list[Verdict]:
    """Without `read`, only listings are checked. `progress` gets bytes `completed` and `total`."""
    pool = ThreadPoolExecutor(_THREADS, "newsreel-verify")
    try:
        async with JournalClient(
            client.url, timeout=_TIMEOUT_SECONDS, credentials=credentials_of(client)
        ) as hasty:
            verifier = _Verifier(client, hasty, pool, read, progress)
            return await _each(verifier.journal, names, _JOURNALS_AT_ONCE)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class _Verifier:
    def __init__(
        self,
        client: JournalClient,
        hasty: JournalClient,
        pool: ThreadPoolExecutor,
        read: bool,
        progress: Callable[..., None],
    ) -> None:
        self._client = client
        self._hasty = hasty
        self._pool = pool
        self._read = read
        self._progress = progress
        self._completed = self._total = 0

    async def journal(self, name: str) -> Verdict:
        try:
            return await self._check(name)
        except NewsreelError as error:
            return Verdict(name, 0, 0, [Finding("unknown", 0, 0, str(error))])

    async def _check(self, name: str) -> Verdict:
        # In this order, a byte that moves meanwhile is met again: brokers, store, pruned.
        head, doubts = await self._head(name)
        listed = await self._listed(name)
        journal = await self._client.journal(name)
        files = await self._run(lambda: list_fragments(journal.stores, name))
        _check_reach(listed)
        self._total += _size(files)
        outcomes = await _each(self._check_file, files, _THREADS)
        gaps = (await self._client.journal(name)).gaps

        findings = doubts + [found for found in outcomes if found and found.kind != LOST]
        checked = list(zip(files, outcomes, strict=True))
        present = [file for file, found in checked if not found or found.kind != LOST]
        for pair in _overlapping(file for file, found in checked if not found):
            findings.append(await self._run(functools.partial(_compare, *pair, self._read)))
        held = [(one.begin, one.end) for one in listed if not one.stored]
        stored = FragmentIndex(present)
        if doubts:
            head = max([head, stored.end, *(gap.end for gap in gaps)])
        elif stored.end > head and journal.spec.flags != Flags.O_RDONLY:
            findings += await self._beyond_head(name, stored.end)
        for found in explain(stored.missing(0, head), gaps, held):
            findings.append(await self._probe(name, found) if found.kind == "unstored" else found)
        findings.sort(key=lambda finding: finding.begin)
        return Verdict(name, len(present), _size(present), findings)

    async def _head(self, name: str) -> tuple[int, list[Finding]]:
        try:
            with contextlib.suppress(UnavailableError):
                return (await self._hasty.head(name)).offset, []
            return (await self._client.head(name)).offset, []
        except HeadUnknownError as error:
            return error.known, [Finding("unknown", error.known, error.known, str(error))]

    async def _listed(self, name: str) -> list[Fragment]:
        try:
            return await self._client.fragments(name)
        except NotAllowedError:
            # A write-only journal hides what its brokers hold, so they store it first.
            await self._client.flush(name)
            return []

    async def _beyond_head(self, name: str, end: int) -> list[Finding]:
        head, _ = await self._head(name)
        why = "files go on past the journal's head. Does another cluster write to its store?"
        return [Finding("conflict", head, end, why)] if end > head else []

    async def _check_file(self, file: Fragment) -> Finding | None:
        length = file.end - file.begin
        try:
            if self._read or (file.codec == Codec.NONE and file.stored_size != length):
                await self._run(lambda: verify_fragment(file))
        except BlobNotFoundError:
            return Finding(LOST, file.begin, file.end)
        except DamagedDataError as error:
            return Finding("damaged", file.begin, file.end, str(error))
        finally:
            self._completed += length
            self._progress(completed=self._completed, total=self._total)
        return None

    async def _probe(self, name: str, unstored: Finding) -> Finding:
        """The keyspace may credit a range to brokers that are gone."""
        chunks = self._hasty.read(name, unstored.begin, end=unstored.begin + 1)
        try:
            async with contextlib.aclosing(chunks):
                await anext(chunks)
        except GapError as gap:
            return Finding(gap.reason, unstored.begin, unstored.end)
        except NewsreelError:
            why = "not stored yet, and no broker serves it now. See `newsreel brokers list`."
            return Finding("unknown", unstored.begin, unstored.end, why)
        return unstored

    async def _run(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._pool, work)


def explain(holes: Sequence[Range], gaps: Sequence[Gap], held: Sequence[Range]) -> list[Finding]:
    """Why each byte of `holes` is in no file. `held` is what brokers say that they have."""
    pruned = pruned_ranges(gaps)
    given_up = [(gap.begin, gap.end) for gap in gaps if gap.reason == LOST]
    causes = (
        (PRUNED, pruned, ""),
        ("unstored", held, "only brokers have it so far."),
        (LOST, given_up, "given up with its brokers. Offsets that were never used count too."),
        (LOST, [(0, 2**63)], "no file holds it, and it was not pruned."),
    )
    findings = []
    for hole in holes:
        left = [hole]
        for kind, ranges, why in causes:
            for found in join(part for one in left for part in intersect(ranges, one)):
                findings.append(Finding(kind, *found, why))
                left = subtract(left, [found])
    return findings


def _overlapping(files: Iterable[Fragment]) -> Iterator[tuple[Fragment, Fragment]]:
    """Each file that begins within an earlier one, with the one that reaches furthest."""
    furthest = None
    for file in files:
        # The same path in two stores is a backup.
        if furthest and file.begin < furthest.end and file.path != furthest.path:
            yield furthest, file
        if furthest is None or file.end > furthest.end:
            furthest = file


def _compare(one: Fragment, other: Fragment, read: bool) -> Finding:
    begin, end = other.begin, min(one.end, other.end)
    both = f"{one.path} and {other.path}"
    if (one.begin, one.end) == (other.begin, other.end):
        agree = one.sha1 == other.sha1
    else:
        agree = not read or _digest(one, begin, end) == _digest(other, begin, end)
    if agree:
        return Finding("overlap", begin, end, f"both {both} hold it.")
    return Finding("conflict", begin, end, f"{both} hold different bytes. Remove the wrong one.")


def _digest(file: Fragment, begin: int, end: int) -> bytes:
    digest = hashlib.sha256()
    for piece in read_fragment(file, begin, end):
        digest.update(piece)
    return digest.digest()


def _check_reach(listed: Sequence[Fragment]) -> None:
    """A broker's folder on another machine must not pass for a store that lost everything."""
    for store in {file.store for file in listed if file.stored}:
        if (folder := local_folder(store)) and not folder.exists():
            raise StoreError(
                f"the store {folder} is not on this machine, or is gone. Verify where it is."
            )


def _size(files: Sequence[Fragment]) -> int:
    return sum(file.end - file.begin for file in files)


async def _each(work: Callable[[S], Awaitable[T]], items: Sequence[S], at_once: int) -> list[T]:
    """The results in order, from a few tasks however many items there are."""
    results: dict[int, T] = {}
    waiting = iter(enumerate(items))

    async def worker() -> None:
        for place, item in waiting:
            results[place] = await work(item)

    workers = [asyncio.create_task(worker()) for _ in range(at_once)]
    try:
        await asyncio.gather(*workers)
    finally:
        for task in workers:
            task.cancel()
    return [results[place] for place in range(len(items))]
