"""Planning the read of one journal, from one position to the next."""

import contextlib
import logging
from collections.abc import Collection, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from newsreel.formats.arrow.codec import decode_batch
from newsreel.formats.keys.row_keys import key_spans
from newsreel.formats.undecoded import MAX_FRAME_BYTES, unfinished_error
from newsreel.model.errors import GapError
from newsreel.spark.schemas import KEY_COLUMN, NUMBER_COLUMN, TIME_COLUMNS
from newsreel.spark.source.block_index import BlockIndex, JournalSpan
from newsreel.spark.source.journal_bytes import refusal_of
from newsreel.spark.source.numbering import Numberer, can_count
from newsreel.spark.source.offsets import JournalOffset, with_producers
from newsreel.spark.source.sequencing import (
    NO_CLOCKS,
    MessageRun,
    ProducerClocks,
    RunSequencer,
    clocks_of,
)
from newsreel.spark.source.summaries import BlockSummary
from newsreel.spark.source.tasks import Step

log = logging.getLogger(__name__)


class Plan(NamedTuple):
    """`acks` are those of the transactions that it commits."""

    steps: list[Step]
    end: JournalOffset
    acks: list[MessageRun]


class _Stretch(NamedTuple):
    """Blocks that adjoin. All stretches of a range but the first begin where a gap ends."""

    begin: int
    blocks: list[BlockSummary]


class JournalPlanner:
    """Plans from `start` on. Rows are numbered and timed only if `columns` ask for that."""

    def __init__(
        self,
        index: BlockIndex,
        journal: str,
        start: JournalOffset,
        skip_gaps: bool,
        columns: Collection[str] = (),
    ) -> None:
        self._index = index
        self._journal = journal
        self._start = start
        self._skip_gaps = skip_gaps
        self._columns = columns
        added = set(columns).difference(index.framing.schema or ())
        self._numbered = NUMBER_COLUMN in added or bool(start.first_number)
        self._key_spans = key_spans(index.journals[journal]) if KEY_COLUMN in added else []
        self._timed = not added.isdisjoint(TIME_COLUMNS)

    def plan(self, end: int, only: Collection[int] | None = None) -> Plan:
        """What commits up to the last record that is whole at `end`, and the position there.

        Or `only` the transactions that some producers have open at the start, and their ACKs.
        """
        start = self._start
        stretches, skipped = self._stretches(start.offset, end)
        last = stretches[-1]
        if (reached := last.blocks[-1].end if last.blocks else last.begin) == start.offset:
            return Plan([], start, [])
        while True:
            stretches = [_Stretch(begin, self._finest(blocks)) for begin, blocks in stretches]
            blocks = [block for stretch in stretches for block in stretch.blocks]
            sequencer, unsure = self._sequence(stretches)
            if not unsure:
                earlier = self._look_back(sequencer, blocks)
                delivered = sequencer.delivered()
                for block in [*earlier, *blocks] if self._numbered else ():
                    if not can_count(block, delivered, block.begin < start.offset):
                        unsure.append(block)
            if not unsure:
                break
            self._index.refine(self._journal, unsure)

        numberer = Numberer(sequencer.commits, delivered, self._number_at)
        for stretch in stretches if self._numbered else ():
            numberer.next = self._number_at(stretch.begin)
            for block in stretch.blocks:
                numberer.add(block)
        shown = [(ack, one) for ack, one in sequencer.commits if not one.is_hidden]
        acks = sequencer.acks
        if only is not None:
            shown = [
                (ack, one)
                for ack, one in shown
                if ack.producer in only and any(run.offset < start.offset for run, _ in one.runs)
            ]
            acks = [ack for ack, _ in shown]
            delivered = {
                run.offset: delivered[run.offset] for _, one in shown for run, _ in one.runs
            }
        ack_ends = {run.offset: ack.end for ack, one in shown if self._timed for run, _ in one.runs}
        steps = []
        for block in [*earlier, *blocks]:
            clocks = [delivered.get(run.offset, NO_CLOCKS) for run in block.runs]
            unstamped = block.unstamped and block.begin >= start.offset and only is None
            if not unstamped and not any(above < up_to for above, up_to in clocks):
                continue
            span = JournalSpan(self._journal, block.begin, block.end)
            step = Step(
                *(*span, clocks, unstamped, block.crc, self._index.covering(span)),
                singly=block.singly,
                numbers=numberer.of(block) if self._numbered else None,
                ack_ends=[ack_ends.get(r.offset, 0) for r in block.runs] if self._timed else None,
                first_number=start.first_number,
                key_spans=self._key_spans,
            )
            steps.append(step.as_oversized() if block.oversized else step)
        position = replace(
            with_producers(start, sequencer.producers, sequencer.forgotten),
            offset=reached,
            skipped=start.skipped + skipped,
            seal=blocks[-1].seal if blocks and blocks[-1].end == reached else None,
            hidden=sequencer.hidden,
            since=0,
            first_number=start.first_number if (numberer.next or 0) < start.first_number else 0,
        )
        return Plan(steps, position, acks)

    def ahead(self, plan: Plan, end: int, producers: Collection[int]) -> Plan:
        """With the transactions that these have open at its end, if they commit before `end`.

        Its position then hides them from the next plan.
        """
        at = plan.end
        later = JournalPlanner(self._index, self._journal, at, self._skip_gaps, self._columns)
        steps, _, acks = later.plan(end, only=producers)
        # Runs know only roughly where a transaction begins, and it is hidden by that.
        states = self._producers_at(at.offset)
        given = {id: states.get(id) or at.producers[id] for id in {ack.producer for ack in acks}}
        hidden = at.hidden | {id: state.open_at or 0 for id, state in given.items()}
        position = replace(at, producers=at.producers | given, hidden=hidden, ahead=end)
        return Plan([*plan.steps, *steps], position, plan.acks)

    def plan_all(self, end: int) -> Plan:
        """For a batch read, which ends there."""
        plan = self.plan(end)
        if plan.end.offset < end:
            # Half a record, which its task reports as it does any bad one.
            rest = JournalSpan(self._journal, plan.end.offset, end)
            step = Step(*rest, [], True, None, self._index.covering(rest))
            plan.steps.append(step.as_oversized() if end - rest.begin > MAX_FRAME_BYTES else step)
        return plan

    def check_finished(self, begin: int, end: int) -> None:
        """Name the record, if the bytes from `begin` to the head at `end` are half of one."""
        if end - begin > MAX_FRAME_BYTES:
            raise unfinished_error(self._journal, begin, b"")
        data = self._index.fetch(JournalSpan(self._journal, begin, end))
        framing = self._index.framing
        decode_batch(framing, data, journal=self._journal, offset=begin, columns=()).kept()

    def has_same_history(self) -> bool:
        """Whether the bytes before the start, if they are still there, are those once read."""
        offset, seal = self._start.offset, self._start.seal
        with contextlib.suppress(GapError):
            if seal is not None:
                return seal == self._index.seal(
                    JournalSpan(self._journal, offset - seal.length, offset)
                )
        return True

    def _sequence(self, stretches: list[_Stretch]) -> tuple[RunSequencer, list[BlockSummary]]:
        """With the blocks that have to be taken a message at a time before it is sure."""
        start, unsure = self._start, []
        runs = (run for stretch in stretches for block in stretch.blocks for run in block.runs)
        newest = max((run.last_clock for run in runs), default=0)
        state = (start.producers, start.hidden, start.forgotten)
        sequencer = RunSequencer(start.offset, *state, newest, self._numbered or self._timed)
        for place, (begin, blocks) in enumerate(stretches):
            if place:
                producers = self._producers_at(begin)
                opened = ((id, state.open_at) for id, state in producers.items())
                sequencer.hidden = {id: at for id, at in opened if at is not None}
                sequencer.adopt(begin, producers)
            elif self._numbered and blocks and self._number_at(begin) is not None:
                # Release 0.1.0 knew nothing of the transactions that were open where it started.
                sequencer.adopt(begin, self._producers_at(begin))
            for block in blocks:
                if block.singly:
                    sequencer.adopt(block.begin, self._producers_at(block.begin))
                    sequencer.add_exactly(block.runs)
                elif not sequencer.add(block.runs):
                    unsure.append(block)
        return sequencer, unsure

    def _look_back(self, sequencer: RunSequencer, blocks: list[BlockSummary]) -> list[BlockSummary]:
        """Complete the transactions that were carried in. Returns the earlier blocks for that."""
        if not (resumed := sequencer.resumed()):
            return []
        first = min(begin for _, begin, _ in resumed)
        *broken, last = self._stretches(min(first, self._start.offset), self._start.offset)[0]
        for _, begin, transaction in resumed if broken else ():
            transaction.is_hidden = begin < last.begin
        earlier = self._finest(last.blocks)
        sequencer.add_earlier(run for block in [*earlier, *blocks] for run in block.runs)
        return earlier

    def _producers_at(self, offset: int) -> dict[int, ProducerClocks]:
        if not offset:
            return {}
        if (mark := self._index.mark(self._journal, offset)).number is not None:
            return clocks_of(mark.producers)
        # Brokers lack the framing. Of what has been read, some may have been pruned since.
        past = JournalPlanner(self._index, self._journal, self._start, skip_gaps=True)
        sequencer = RunSequencer(offset, {}, {}, 0, 0)
        for block in past._stretches(self._start.first, offset)[0][-1].blocks:
            sequencer.add(block.runs)
        return sequencer.producers

    def _number_at(self, offset: int) -> int | None:
        return self._index.mark(self._journal, offset).number if offset else 0

    def _finest(self, blocks: Iterable[BlockSummary]) -> list[BlockSummary]:
        return [part for block in blocks for part in self._index.finest(self._journal, block)]

    def _stretches(self, begin: int, end: int) -> tuple[list[_Stretch], int]:
        """Those of a range, and the number of bytes skipped."""
        stretches: list[_Stretch] = []
        skipped = 0
        while True:
            try:
                blocks = self._index.blocks(JournalSpan(self._journal, begin, end))
            except GapError as gap:
                if not self._skip_gaps:
                    raise refusal_of(gap) from None
                log.warning("skipping a gap: %s", gap)
                blocks = self._index.blocks(JournalSpan(self._journal, begin, gap.begin))
                stretches.append(_Stretch(begin, blocks))
                skipped += gap.end - gap.begin
                begin = gap.end
            else:
                return [*stretches, _Stretch(begin, blocks)], skipped
