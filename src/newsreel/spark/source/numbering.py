"""Records' numbers, and the frames whose times they have. No I/O.

A plan counts runs to find where each block and each transaction begins. A task counts from there.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from newsreel.formats.arrow.buffers import Numbers
from newsreel.formats.arrow.codec import Rows
from newsreel.formats.uuids import ACK_TXN, CONTINUE_TXN
from newsreel.spark.source.sequencing import (
    NO_CLOCKS,
    Clocks,
    MessageRun,
    Transaction,
    are_alone,
)
from newsreel.spark.source.summaries import BlockSummary


class BlockNumbers(NamedTuple):
    """`first` is the number of the next record to commit where the block begins.

    `runs` has, for a transaction's run, its first row's number, and for an ACK how many it commits.
    """

    first: int
    runs: list[int]


class Numberer:
    """Takes blocks in order. It knows no `next` number where brokers cannot count the journal.

    `number_at` gives that of the next record to commit at an offset.
    """

    def __init__(
        self,
        commits: Sequence[tuple[MessageRun, Transaction]],
        delivered: Mapping[int, Clocks],
        number_at: Callable[[int], int | None],
    ) -> None:
        self.next: int | None = None
        self._commits = {ack.offset: transaction for ack, transaction in commits}
        self._delivered = delivered
        self._number_at = number_at
        self._firsts: dict[int, int] = {}
        self._runs: dict[int, int] = {}
        self._is_lost = False

    def add(self, block: BlockSummary) -> None:
        if (number := self.next) is None:
            self._is_lost = True
            return
        self._firsts[block.begin] = number
        for ack in block.runs:
            if (transaction := self._commits.get(ack.offset)) is None:
                # `can_count` has seen to it that a repeat is a run of one message.
                number -= _is_alone(ack) and ack.offset not in self._delivered
                continue
            first = last = number + ack.alone
            if not transaction.is_hidden:
                for run, _ in transaction.runs:
                    self._runs[run.offset] = last
                    last += run.count_of(self._delivered[run.offset]) or 0
            elif (after := self._number_at(ack.end)) is None:
                self._is_lost = True
                return
            else:
                last = after
            self._runs[ack.offset] = last - first
            number += last - first
        self.next = number + block.alone

    def of(self, block: BlockSummary) -> BlockNumbers | None:
        if self._is_lost:
            return None
        runs = [self._runs.get(run.offset, 0) for run in block.runs]
        return BlockNumbers(self._firsts.get(block.begin, 0), runs)


def can_count(block: BlockSummary, delivered: Mapping[int, Clocks], is_earlier: bool) -> bool:
    """Whether its runs tell how many rows commit before each of its ACKs, and in each run."""
    for run in block.runs:
        count = run.count_of(delivered.get(run.offset, NO_CLOCKS))
        if count is None or (not count and not is_earlier and _is_alone(run)):
            return block.singly
    return True


def _is_alone(run: MessageRun) -> bool:
    return run.flags not in (CONTINUE_TXN, ACK_TXN)


def numbers_of(rows: Rows, places: Numbers, mask: Numbers, known: BlockNumbers) -> Numbers:
    """They are right for the records in `mask`, which are all that the block delivers."""
    alone, of_run = are_alone(rows), np.array([*known.runs, 0], np.int64)[places]
    committed = np.where(alone, mask, np.where(rows.flags == ACK_TXN, of_run, 0))
    numbers = known.first + np.cumsum(committed) - committed
    held = np.flatnonzero(mask & ~alone)
    held = held[np.argsort(places[held], kind="stable")]
    ranks = np.arange(len(held)) - np.searchsorted(places[held], places[held])
    numbers[held] = of_run[held] + ranks
    return np.asarray(numbers)


def commit_ends(rows: Rows, places: Numbers, ack_ends: Sequence[int]) -> Numbers:
    """Where the frame that commits each record ends, given that of each run's ACK."""
    return np.where(are_alone(rows), rows.ends, np.array([*ack_ends, 0], np.int64)[places])
