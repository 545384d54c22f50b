"""A journal's registers and its memory of writers. Every replica applies the same entries."""

import msgspec

from newsreel.model.epoch import LedgerState, Outcome
from newsreel.model.labels import Labels
from newsreel.wire.messages import WRITER_WINDOW

MAX_WRITERS = 4096
# A closed epoch's ledger lives in the keyspace, which is no place for thousands of writers.
MAX_WRITERS_WHEN_CLOSED = 64

# In place of an outcome's begin, when a condition failed.
WRONG_OFFSET = -1
REGISTER_MISMATCH = -2
REGISTERS_FULL = -3


class Entry(msgspec.Struct, array_like=True, gc=False):
    """One decided request. Refusals are entries too, or a late copy could still be accepted.

    `first` says that the writer awaits no earlier answer. `registers` are the new ones, if any.
    """

    writer: int
    sequence: int
    first: bool
    begin: int
    end: int
    registers: Labels | None = None


class Ledger:
    def __init__(self, state: LedgerState) -> None:
        self.position = state.position
        self.forgotten = state.forgotten
        self.registers = state.registers
        self._writers = {writer: (at, outcomes) for writer, at, outcomes in state.writers}

    def outcomes(self, writer: int) -> tuple[Outcome, ...]:
        """Those that the writer may still ask for, oldest first."""
        known = self._writers.get(writer)
        return () if known is None else known[1]

    def apply(self, entry: Entry) -> None:
        self.position += 1
        if entry.registers is not None:
            self.registers = entry.registers
        known = self._writers.pop(entry.writer, None)
        outcomes: tuple[Outcome, ...] = ((entry.sequence, entry.begin, entry.end),)
        if known is not None and not entry.first:
            outcomes = known[1][1 - WRITER_WINDOW :] + outcomes
        self._writers[entry.writer] = (self.position, outcomes)
        if len(self._writers) > MAX_WRITERS:
            self.forgotten = self._writers.pop(next(iter(self._writers)))[0]

    def state(self) -> LedgerState:
        writers = tuple((writer, *known) for writer, known in self._writers.items())
        return LedgerState(self.position, self.forgotten, self.registers, writers)


def shrink_for_keyspace(state: LedgerState) -> LedgerState:
    dropped = state.writers[:-MAX_WRITERS_WHEN_CLOSED]
    forgotten = dropped[-1][1] if dropped else state.forgotten
    return LedgerState(state.position, forgotten, state.registers, state.writers[len(dropped) :])
