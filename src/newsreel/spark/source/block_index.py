"""The files and blocks of one plan's journals, found on demand. Executors do the reading."""

import bisect
import concurrent.futures
import dataclasses
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from newsreel.formats.framing import Framing
from newsreel.model.errors import (
    ArchivedError,
    BlobNotFoundError,
    GapError,
    NewsreelError,
    StoreError,
    UnavailableError,
)
from newsreel.model.fragment import Fragment
from newsreel.model.values import Journal
from newsreel.records.marks import Mark
from newsreel.spark.source.journal_bytes import JournalBytes, refusal_of
from newsreel.spark.source.seeks import mark_at
from newsreel.spark.source.summaries import (
    BlockSummary,
    RangeRead,
    Scan,
    Seal,
    Summary,
    keep_summary,
    load_summary,
)
from newsreel.spark.source.tasks import OPENING_BYTES, in_groups
from newsreel.spark.workers.connections import client_for
from newsreel.spark.workers.driver import RunJob
from newsreel.store.urls import open_store

T = TypeVar("T")

log = logging.getLogger(__name__)

# A plan reads up to this much by itself, since starting a job would take longer.
DRIVER_BYTES = 1 << 20
# Tasks read stored files by signed URL. One whose URL has ended asks a broker for another.
SIGNED_SECONDS = 3600
_FIRST_PAGE = 16
_THREADS = 16
_MOVING_SECONDS = 30.0


class JournalSpan(NamedTuple):
    journal: str
    begin: int
    end: int


class BlockIndex:
    """`judge_as` names all that a file's plainness depends on; it is "" where that is of no use.

    Without `judges_in_jobs`, it makes do with earlier verdicts where new ones would take a job.
    With `probe`, it sees that a file is still there before it trusts the file's summary.
    With `postfixes`, it waits until the folders of unstored bytes are known.
    """

    def __init__(
        self,
        broker: str,
        framing: Framing,
        run_job: RunJob | None,
        *,
        journals: Iterable[Journal] = (),
        judge_as: Callable[[Fragment], str] = lambda _: "",
        judges_in_jobs: bool = True,
        probe: bool = False,
        postfixes: bool = False,
    ) -> None:
        self.framing = framing
        self.journals = {journal.name: journal for journal in journals}
        self._broker = broker
        self.client = client_for(broker)
        self._run_job = run_job
        self._judge_as = judge_as
        self._judges_in_jobs = judges_in_jobs
        self._probe = probe
        self._postfixes = postfixes
        self._allowance = DRIVER_BYTES
        self._listed: dict[str, tuple[int, int, JournalBytes]] = {}
        self._files: dict[Fragment, Summary | None] = {}
        self._out_of_reach: set[str] = set()
        self._unwritable: set[str] = set()
        self._scanned: dict[JournalSpan, Summary | NewsreelError] = {}
        self._refined: dict[JournalSpan, list[BlockSummary]] = {}
        self._marks: dict[tuple[str, int], Mark] = {}

    def covering(self, span: JournalSpan) -> list[Fragment]:
        if span.begin >= span.end:
            return []
        begin, end, source = self._listed.get(span.journal, (span.begin, span.begin, None))
        if source is None or span.begin < begin or span.end > end:
            begin, end = min(begin, span.begin), max(end, span.end)
            source = JournalBytes(self.client, span.journal, self._list(span.journal, begin, end))
            self._listed[span.journal] = (begin, end, source)
        return source.covering(span.begin, span.end)

    def _list(self, journal: str, begin: int, end: int) -> list[Fragment]:
        """Listing only this range keeps the cost of a batch apart from the journal's length."""
        deadline = time.monotonic() + _MOVING_SECONDS
        found: list[Fragment] = []
        while begin < end:
            limit = _FIRST_PAGE + 3 * len(found)
            page = self.client.fragments(journal, begin, sign=SIGNED_SECONDS, limit=limit)
            wanted = [each for each in page if each.begin < end]
            if self._postfixes and any(not e.stored and e.postfix is None for e in wanted):
                if time.monotonic() > deadline:
                    raise UnavailableError(
                        f"the newest bytes of {journal!r} are on a broker that no longer leads "
                        "it, so their path columns are unknown until they are stored. Try again."
                    )
                time.sleep(0.2)
                continue
            found += wanted
            begin = page[-1].end if len(page) >= limit else end
        return found

    def summarise_files(self, spans: Iterable[JournalSpan]) -> None:
        """Get the summaries of these spans' files. Those that begin in a span are made if new."""
        files = {
            file: file.begin >= span.begin
            for span in spans
            for file in self.covering(span)
            if file.stored and file not in self._files
        }
        self._files.update(zip(files, _in_threads(self._load, list(files)), strict=True))
        scans = {}
        for file in (file for file, is_inside in files.items() if is_inside):
            known, judge_as = self._files[file], self._judge_as(file)
            if known is None or judge_as not in ("", known.judged_as):
                where = (file.journal, file.begin, file.end, [file])
                scans[file] = Scan(self._broker, *where, self.framing, judge_as)
        if not self._judges_in_jobs and self._takes_a_job(scans.values()):
            new = (file for file in scans if self._files[file] is None)
            scans = {file: dataclasses.replace(scans[file], judge_as="") for file in new}
        made = {}
        for file, summary in zip(scans, self._run(list(scans.values())), strict=True):
            # If the query needs the bytes at fault, the scan of its own range meets them.
            self._files[file] = None
            if isinstance(summary, Summary):
                self._files[file] = made[file] = summary
        _in_threads(lambda file: self._keep(file, made[file]), list(made))

    def _load(self, file: Fragment) -> Summary | None:
        if file.store in self._out_of_reach:
            return None
        try:
            summary = load_summary(self.framing, file)
            if summary and self._probe:
                list(open_store(file.store).get(file.path, max(0, file.stored_size - 1)))
        except (BlobNotFoundError, ArchivedError):
            return None
        except StoreError as error:
            # Scanning every file instead would only add to the store's load.
            if error.temporary:
                raise
            # A driver needs no access to the store. One file may be refused for being absent.
            log.info("planning without the summary of %r, because %s", file.path, error)
            if not error.http_status:
                self._out_of_reach.add(file.store)
            return None
        return summary

    def _keep(self, file: Fragment, summary: Summary) -> None:
        if file.store in self._unwritable or file.store in self._out_of_reach:
            return
        try:
            keep_summary(self.framing, file, summary)
        except StoreError as error:
            # Readers may lack the right to write. They only lose time.
            log.info("summaries are not kept, because %s", error)
            self._unwritable.add(file.store)

    def is_plain(self, file: Fragment) -> bool:
        summary = self._files.get(file)
        return bool(summary and summary.plain and summary.judged_as == self._judge_as(file))

    def at_block(self, span: JournalSpan) -> JournalSpan:
        """Without the part of a known block at its end, which would have to be scanned again."""
        ends = [block.end for block in self._known(span)]
        place = bisect.bisect_right(ends, span.end)
        if 0 < place < len(ends) and ends[place - 1] > span.begin:
            return span._replace(end=ends[place - 1])
        return span

    def prepare(self, spans: Sequence[JournalSpan]) -> None:
        """Do in two jobs at most what `blocks` would for each of these."""
        self.summarise_files(spans)
        holes = []
        for span in spans:
            known = self._within(span)
            begins = [span.begin, *(block.end for block in known)]
            ends = [*(block.begin for block in known), span.end]
            holes += [JournalSpan(span.journal, *edges) for edges in zip(begins, ends, strict=True)]
        self._scan(holes)

    def blocks(self, span: JournalSpan) -> list[BlockSummary]:
        """From the record at the span's beginning to the last one that is whole at its end."""
        self.prepare([span])
        blocks: list[BlockSummary] = []

        def reach(end: int) -> int:
            hole = JournalSpan(span.journal, blocks[-1].end if blocks else span.begin, end)
            if hole.begin < hole.end:
                self._scan([hole])
                if isinstance(summary := self._scanned[hole], NewsreelError):
                    raise summary
                blocks.extend(summary.blocks)
            return blocks[-1].end if blocks else span.begin

        for known in self._within(span):
            # A file may begin inside a record. Its blocks count from one that adjoins ours.
            if reach(known.begin) == known.begin:
                blocks.append(known)
        reach(span.end)
        return blocks

    def refine(self, journal: str, blocks: Sequence[BlockSummary]) -> None:
        """Scan these again, so that `finest` has a run for each of their messages."""
        spans = [JournalSpan(journal, block.begin, block.end) for block in blocks]
        scans = [
            Scan(self._broker, *span, self.covering(span), self.framing, singly=True)
            for span in spans
        ]
        for span, summary in zip(spans, self._run(scans), strict=True):
            if isinstance(summary, NewsreelError):
                raise refusal_of(summary) if isinstance(summary, GapError) else summary
            self._refined[span] = [replace(block, singly=True) for block in summary.blocks]

    def finest(self, journal: str, block: BlockSummary) -> list[BlockSummary]:
        return self._refined.get(JournalSpan(journal, block.begin, block.end), [block])

    def mark(self, journal: str, offset: int) -> Mark:
        if (journal, offset) not in self._marks:
            self._marks[journal, offset] = mark_at(self.client, journal, offset=offset)
        return self._marks[journal, offset]

    def fetch(self, span: JournalSpan) -> bytes:
        [data] = self._run([RangeRead(self._broker, *span, self.covering(span))])
        if isinstance(data, NewsreelError):
            raise data
        return bytes(data)

    def seal(self, span: JournalSpan) -> Seal:
        """That of the span's bytes, which a summary has if the span ends where a block does."""
        self._files.update((f, self._load(f)) for f in self.covering(span)[-1:] if f.stored)
        for block in self._known(span):
            if (block.end - block.seal.length, block.end) == (span.begin, span.end):
                return block.seal
        return Seal.of(self.fetch(span))

    def _known(self, span: JournalSpan) -> list[BlockSummary]:
        summaries = filter(None, map(self._files.get, self.covering(span)))
        return [block for summary in summaries for block in summary.blocks]

    def _within(self, span: JournalSpan) -> list[BlockSummary]:
        return [b for b in self._known(span) if span.begin <= b.begin and b.end <= span.end]

    def _scan(self, spans: Iterable[JournalSpan]) -> None:
        new = [span for span in spans if span.begin < span.end and span not in self._scanned]
        scans = [Scan(self._broker, *span, self.covering(span), self.framing) for span in new]
        self._scanned.update(zip(new, self._run(scans), strict=True))

    def _takes_a_job(self, calls: Iterable[RangeRead]) -> bool:
        return sum(map(_cost, calls)) > self._allowance

    def _run(self, calls: Sequence[RangeRead]) -> list[Any]:
        costs = list(map(_cost, calls))
        if self._run_job is not None and self._takes_a_job(calls):
            return self._run_job(in_groups(calls, costs))
        self._allowance -= sum(costs)
        return _in_threads(lambda call: call(), calls)


def _cost(call: RangeRead) -> int:
    """A stored file is read whole for any part of it, since it has one checksum."""
    cost = call.end - call.begin
    for file in call.fragments:
        if file.stored:
            cost += OPENING_BYTES + max(0, call.begin - file.begin) + max(0, file.end - call.end)
    return cost


def _in_threads(work: Callable[[T], Any], items: Sequence[T]) -> list[Any]:
    if len(items) < 2:
        return list(map(work, items))
    with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(work, items))
