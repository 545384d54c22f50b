"""Planning the read of one journal, from one position to the next."""

import contextlib
import logging
from collections.abc import Mapping

import msgspec

from newsreel.client.blocking import BlockingJournalClient
from newsreel.formats.arrow.codec import decode_batch
from newsreel.formats.undecoded import MAX_FRAME_BYTES, unfinished_error
from newsreel.model.errors import GapError, InvalidInputError, suggestion
from newsreel.spark.options import HEAD, SourceOptions
from newsreel.spark.source.block_index import BlockIndex, JournalSpan
from newsreel.spark.source.journal_bytes import refusal_of
from newsreel.spark.source.offsets import JournalOffset
from newsreel.spark.source.sequencing import NO_CLOCKS, MessageRun, ProducerClocks, RunSequencer
from newsreel.spark.source.summaries import BlockSummary
from newsreel.spark.source.tasks import Step

# Every micro-batch writes its positions to the checkpoint, and every sink task is a new producer.
MAX_IDLE_PRODUCERS = 500
MAX_OPEN_PRODUCERS = 10_000
_LAST_CLOCK = (1 << 64) - 1

log = logging.getLogger(__name__)


def first_positions(
    client: BlockingJournalClient, options: SourceOptions, heads: dict[str, int]
) -> dict[str, JournalOffset]:
    start = options.start
    given = heads if start == HEAD else start if isinstance(start, dict) else {}
    if isinstance(start, float):
        given = {name: min(client.offset_at(name, start), head) for name, head in heads.items()}
    for name, offset in given.items():
        if name not in heads:
            raise InvalidInputError(
                f"the option start names {name!r}, which is not among the journals of "
                f"{options.selector!r}.{suggestion(name, heads)}"
            )
        if offset > heads[name]:
            raise InvalidInputError(
                f"the option start asks for offset {offset} of {name!r}, "
                f"which ends at {heads[name]}."
            )
    return {name: first_position(client, name, given.get(name)) for name in heads}


def first_position(
    client: BlockingJournalClient, journal: str, given: int | None = None
) -> JournalOffset:
    offset = client.journal(journal).first if given is None else given
    return JournalOffset(offset, first=offset)


class JournalPlanner:
    """Plans from `start` on."""

    def __init__(
        self, index: BlockIndex, journal: str, start: JournalOffset, *, skip_gaps: bool
    ) -> None:
        self._index = index
        self._journal = journal
        self._start = start
        self._skip_gaps = skip_gaps

    def plan(self, end: int) -> tuple[list[Step], JournalOffset]:
        """What commits up to the last record that is whole at `end`, and the position there."""
        start = self._start
        blocks, reached, skipped = self._blocks(start.offset, end)
        runs = [run for block in blocks for run in block.runs]
        sequencer = RunSequencer(self._recalled(runs) | start.producers)
        sequencer.add(runs)
        earlier: list[BlockSummary] = []
        if sequencer.resumed_from is not None:
            earlier = self._blocks(sequencer.resumed_from, start.offset)[0]
            sequencer.add_earlier(run for block in earlier for run in block.runs)
        steps = [self._step(block, sequencer, False) for block in earlier]
        steps += [self._step(block, sequencer, block.unstamped) for block in blocks]
        if reached == start.offset:
            return [], start
        seal = blocks[-1].seal if blocks and blocks[-1].end == reached else None
        producers, forgotten = _forget(sequencer.producers)
        position = msgspec.structs.replace(
            start,
            offset=reached,
            skipped=start.skipped + skipped,
            seal=seal,
            producers=producers,
            forgotten=max(start.forgotten, forgotten),
        )
        return [step for step in steps if step], position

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

    def _recalled(self, runs: list[MessageRun]) -> dict[int, ProducerClocks]:
        """The forgotten producers that these runs may repeat or commit, from the summaries."""
        start, sequencer = self._start, RunSequencer()
        wanted = {run.producer for run in runs if run.first_clock <= start.forgotten}
        if wanted := wanted - start.producers.keys():
            # What has been read may have been pruned since.
            past = JournalPlanner(self._index, self._journal, start, skip_gaps=True)
            blocks = past._blocks(start.first, start.offset)[0]
            sequencer.add(run for block in blocks for run in block.runs if run.producer in wanted)
        return sequencer.producers

    def _blocks(self, begin: int, end: int) -> tuple[list[BlockSummary], int, int]:
        """The blocks of a range, the offset that they reach, and the number of bytes skipped."""
        blocks: list[BlockSummary] = []
        skipped = 0
        while True:
            try:
                last = self._index.blocks(JournalSpan(self._journal, begin, end))
            except GapError as gap:
                if not self._skip_gaps:
                    raise refusal_of(gap) from None
                log.warning("skipping a gap: %s", gap)
                blocks += self._index.blocks(JournalSpan(self._journal, begin, gap.begin))
                skipped += gap.end - gap.begin
                begin = gap.end
            else:
                return blocks + last, last[-1].end if last else begin, skipped

    def _step(self, block: BlockSummary, sequencer: RunSequencer, unstamped: bool) -> Step | None:
        delivered = [sequencer.delivered.get(run.offset, NO_CLOCKS) for run in block.runs]
        if not unstamped and not any(above < up_to for above, up_to in delivered):
            return None
        span = JournalSpan(self._journal, block.begin, block.end)
        step = Step(*span, delivered, unstamped, block.crc, self._index.covering(span))
        return step.as_oversized() if block.oversized else step


def committed_steps(index: BlockIndex, span: JournalSpan, skip_gaps: bool) -> list[Step]:
    """For a batch read, which ends where the span does."""
    planner = JournalPlanner(index, span.journal, JournalOffset(span.begin), skip_gaps=skip_gaps)
    steps, end = planner.plan(span.end)
    if end.offset < span.end:
        # Half a record, which its task reports as it does any bad one.
        rest = span._replace(begin=end.offset)
        step = Step(*rest, [], True, None, index.covering(rest))
        steps.append(step.as_oversized() if rest.end - rest.begin > MAX_FRAME_BYTES else step)
    return steps


def _forget(producers: Mapping[int, ProducerClocks]) -> tuple[dict[int, ProducerClocks], int]:
    """Those that an offset has room for, and the clock up to which the others matter."""
    idle = [id for id, state in producers.items() if state.open_at is None][:-MAX_IDLE_PRODUCERS]
    waiting = [id for id, state in producers.items() if state.open_at is not None]
    waiting = waiting[:-MAX_OPEN_PRODUCERS]
    # The ACK of an open transaction may have any later clock.
    clock = _LAST_CLOCK if waiting else max((producers[id].high for id in idle), default=0)
    forgotten = {*idle, *waiting}
    return {id: state for id, state in producers.items() if id not in forgotten}, clock
