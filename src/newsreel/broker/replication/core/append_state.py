"""A journal's registers and its memory of writers. Every replica applies the same decisions."""

import msgspec
from msgspec.structs import replace

from newsreel.model.epoch import AppendSnapshot, Outcome
from newsreel.model.labels import Labels
from newsreel.wire.messages import WRITER_WINDOW

MAX_WRITERS = 4096
# A closed epoch's append state lives in the keyspace, which is no place for thousands of writers.
MAX_WRITERS_WHEN_CLOSED = 64

# In place of an outcome's begin, when a condition failed.
WRONG_OFFSET = -1
REGISTER_MISMATCH = -2
REGISTERS_FULL = -3
TABLE_CHANGED = -4
MISFIT = -5
# It joined several appends, of which one did not fit. No append may follow this outcome.
JOINED_MISFIT = -6


class Decision(msgspec.Struct, array_like=True, gc=False):
    """One decided request. Refusals are decisions too, or a late copy could still be accepted.

    `first` says that the writer awaits no earlier answer. `registers` are the new ones, if any.
    `time` is in microseconds, and is 0 from a primary of release 0.1.0.
    """

    writer: int
    sequence: int
    first: bool
    begin: int
    end: int
    registers: Labels | None = None
    time: int = 0


class AppendState:
    def __init__(self, state: AppendSnapshot) -> None:
        self.position = state.position
        self.forgotten = state.forgotten
        self.registers = state.registers
        self.time = state.time
        self._writers = {writer: (at, outcomes) for writer, at, outcomes in state.writers}

    def outcomes(self, writer: int) -> tuple[Outcome, ...]:
        """Those that the writer may still ask for, oldest first."""
        known = self._writers.get(writer)
        return () if known is None else known[1]

    def apply(self, decision: Decision) -> None:
        self.position += 1
        self.time = decision.time or self.time
        if decision.registers is not None:
            self.registers = decision.registers
        known = self._writers.pop(decision.writer, None)
        outcomes: tuple[Outcome, ...] = ((decision.sequence, decision.begin, decision.end),)
        if known is not None and not decision.first:
            outcomes = known[1][1 - WRITER_WINDOW :] + outcomes
        self._writers[decision.writer] = (self.position, outcomes)
        if len(self._writers) > MAX_WRITERS:
            self.forgotten = self._writers.pop(next(iter(self._writers)))[0]

    def snapshot(self) -> AppendSnapshot:
        writers = tuple((writer, *known) for writer, known in self._writers.items())
        return AppendSnapshot(self.position, self.forgotten, self.registers, writers, self.time)


def shrink_for_keyspace(state: AppendSnapshot) -> AppendSnapshot:
    dropped = state.writers[:-MAX_WRITERS_WHEN_CLOSED]
    forgotten = dropped[-1][1] if dropped else state.forgotten
    return replace(state, forgotten=forgotten, writers=state.writers[len(dropped) :])
