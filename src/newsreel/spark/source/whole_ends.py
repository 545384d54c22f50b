"""Moving the ends of a read so that it has no transaction's rows in only some of its journals.

The rule is that of `messages/subscribe/whole.py`. It is applied to summaries, because a limited
batch may end far before the heads, and because a read with no transaction is to need no seek.
"""

import functools
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from newsreel.messages.subscribe.whole import (
    LATEST_ACK_SECONDS,
    Ends,
    acknowledged,
    decided,
    overdue_time,
)
from newsreel.model.errors import GapError
from newsreel.spark.source.block_index import BlockIndex, JournalSpan
from newsreel.spark.source.journal_plan import Plan
from newsreel.spark.source.seeks import head_beyond, mark_at, times_at
from newsreel.spark.source.sequencing import states_of

# So much is looked through sooner than a broker is asked how far to look.
_NEAR_BYTES = 256 << 10


class LateAcks(NamedTuple):
    """Those of these producers lie between a cut and `end`."""

    end: int
    producers: set[int]


def make_whole(
    index: BlockIndex,
    plans: dict[str, Plan],
    plan_to: Callable[[str, int], Plan],
    cuts: Mapping[str, int] = {},
) -> dict[str, LateAcks]:
    """Extend `plans` past the ACKs of what any of them commits. Returns those beyond `cuts`."""
    late: dict[str, LateAcks] = {}

    @functools.cache
    def overdue() -> dict[int, int]:
        marks = (mark_at(index.client, name, time=overdue_time()) for name in plans)
        return acknowledged(mark.producers for mark in marks)

    # To pass one ACK may be to pass another transaction's first.
    deadline = time.monotonic() + LATEST_ACK_SECONDS
    moved = set(plans) if len(plans) > 1 else set()
    while ahead := {name: plans[name].acks for name in moved if plans[name].acks}:
        highest = (
            (clock, producer, name)
            for name, acks in ahead.items()
            for producer, clock in {ack.producer: ack.last_clock for ack in acks}.items()
        )
        ranked = sorted(highest)
        moved = set()
        for name, plan in plans.items():
            last_acks = {other: acks[-1].end for other, acks in ahead.items() if other != name}
            if last_acks:
                clocks = {producer: clock for clock, producer, other in ranked if other != name}
                ends = Ends(plan.end.offset, states_of(plan.end.producers), clocks)
                _look_ahead(index, name, ends, last_acks, deadline, overdue)
                if (end := min(ends.end, cuts.get(name, ends.end))) > plan.end.offset:
                    plans[name] = plan_to(name, end)
                    if plans[name].end.offset > plan.end.offset:
                        moved.add(name)
                if ends.end > (reached := plans[name].end).offset:
                    known = late.get(name, LateAcks(0, set()))
                    more = {one.producer for one in decided(states_of(reached.producers), clocks)}
                    late[name] = LateAcks(max(known.end, ends.end), known.producers | more)
    return late


def _look_ahead(
    index: BlockIndex,
    journal: str,
    ends: Ends,
    last_acks: Mapping[str, int],
    deadline: float,
    overdue: Callable[[], Mapping[int, int]],
) -> None:
    # A transaction's rows are all written before its first ACK, so a head found now is past them.
    stop = limit = index.client.head(journal).offset
    if limit - ends.read > _NEAR_BYTES:
        stop = _end_of_file(index, journal, _written_by(index, journal, last_acks), limit)
    reached, size = ends.read, _NEAR_BYTES
    while True:
        if reached < stop:
            _add(index, JournalSpan(journal, ends.read, stop), ends)
            reached = stop
        if not ends.awaited:
            return
        seconds = deadline - time.monotonic()
        if reached >= limit and seconds > 0 and ends.expects(overdue()):
            limit = head_beyond(index.client, journal, limit, seconds)
        if reached >= limit:
            return
        size *= 4
        stop = _end_of_file(index, journal, reached + size, limit)


def _written_by(index: BlockIndex, journal: str, last_acks: Mapping[str, int]) -> int:
    """And a little more, since brokers' clocks differ."""
    client = index.client
    times = (times_at(client, name, np.array([end - 1]))[0] for name, end in last_acks.items())
    return mark_at(client, journal, time=int(max(times)) + 1).offset + _NEAR_BYTES


def _end_of_file(index: BlockIndex, journal: str, offset: int, limit: int) -> int:
    """A stored file is summarised whole, and one of release 0.1.0 has but one time."""
    files = index.covering(JournalSpan(journal, offset, min(offset + 1, limit)))
    return min(limit, max((file.end for file in files if file.stored), default=offset))


def _add(index: BlockIndex, span: JournalSpan, ends: Ends) -> None:
    try:
        blocks = index.blocks(span)
    except GapError as gap:  # The read that gets there reports it.
        _add(index, span._replace(end=max(span.begin, gap.begin)), ends)
        ends.awaited.clear()
        return
    for run in (run for block in blocks for run in block.runs):
        fields = (run.producer, run.first_clock, run.flags, run.offset, run.end - run.offset)
        ends.add(*zip(fields))
    ends.read = blocks[-1].end if blocks else span.begin
