"""The primary's decisions in one epoch: order, conditions, repeats and the watermark. No I/O."""

import collections
from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

from newsreel.broker.replication.core.append_state import (
    JOINED_MISFIT,
    MISFIT,
    REGISTER_MISMATCH,
    REGISTERS_FULL,
    TABLE_CHANGED,
    WRONG_OFFSET,
    Decision,
)
from newsreel.broker.replication.core.records import HEADER, Kind, Record
from newsreel.broker.replication.core.replica import Replica
from newsreel.formats.errors import RecordError
from newsreel.model.epoch import FilePlan
from newsreel.model.errors import NewsreelError, UnavailableError, WrongOffsetError
from newsreel.model.registers import MAX_REGISTER_BYTES, mismatch, register_bytes, registers_full
from newsreel.model.table import TableRecord, table_changed
from newsreel.wire.errors import ForgottenError, JoinedError, OutOfOrderError
from newsreel.wire.messages import Append, Appended, Verdict

# Whatever tells the caller whom to answer.
Ticket = TypeVar("Ticket")
Answer = Appended | NewsreelError


class CommitState(Generic[Ticket]):
    """Makes records for the caller to give to every member, the primary's own spool included.

    It is made once the keyspace records the epoch, which is what commits the handed-over tail.
    """

    def __init__(self, journal: str, replica: Replica, members: Iterable[str]) -> None:
        self.journal = journal
        self.replica = replica
        replica.learn(replica.end)
        # As of the watermark, where the replica's own append state runs ahead.
        self.position = replica.append_state.position
        self.registers = replica.append_state.registers
        self.in_flight_bytes = 0
        self.table: TableRecord | None = None
        # The same, or what stands in for it while the journal's table has no record.
        self.checked_by: TableRecord | None = None
        self._held = dict.fromkeys(members, 0)
        self._known = dict.fromkeys(self._held, 0)
        self._pending: collections.deque[_Pending[Ticket]] = collections.deque()

    @property
    def settled(self) -> int:
        """Every member knows that this much is committed, so no takeover will start below it.

        Only then may a fragment be uploaded: the next epoch's files would overlap it otherwise.
        """
        return min(self._known.values())

    @property
    def lagging(self) -> list[str]:
        """The members that the oldest uncommitted record waits for."""
        everywhere = min(self._held.values())
        return [member for member, index in self._held.items() if index == everywhere]

    def sequence(
        self, requests: Sequence[tuple[Ticket, Append]], plan: FilePlan, now: int = 0
    ) -> Record:
        """Decide requests in order. Any parts sent before belong to the first of them.

        They get the time `now`, unless an earlier append had a later one.
        """
        replica, append_state = self.replica, self.replica.append_state
        head, written = replica.end, replica.written
        decisions, contents, answers = [], [], []
        now = max(now, append_state.time)
        for ticket, request in requests:
            decision = self._decide(request, head, written + len(request.data))
            if isinstance(decision, Decision):
                decision.time = now
                append_state.apply(decision)
                decisions.append(decision)
                if decision.begin >= 0:
                    contents.append(request.data)
                    head = written = decision.end
                decision = self._answer(
                    request, decision.begin, decision.end, append_state.position
                )
            answers.append((ticket, request.id, decision))
        assert head == written, "parts were sent for an append that is refused"
        return self._emit(Kind.WHOLE, b"".join(contents), decisions, plan, answers)

    def would_append(self, request: Append) -> bool:
        """Whether a staged append is worth sending in parts."""
        decision = self._decide(request, self.replica.end, self.replica.end)
        return isinstance(decision, Decision) and decision.begin >= 0

    def part(self, data: bytes, plan: FilePlan) -> Record:
        return self._emit(Kind.PART, data, [], plan, [])

    def roll(self) -> Record:
        return self._emit(Kind.ROLL, b"", [], None, [])

    def held(self, member: str, index: int, known: int) -> list[tuple[Ticket, int, Answer]]:
        """A member has records up to `index`. Returns the answers now due, with their call ids."""
        if index > self._held[member]:
            self._held[member] = index
        if known > self._known[member]:
            self._known[member] = known
        everywhere = min(self._held.values())
        answers: list[tuple[Ticket, int, Answer]] = []
        while self._pending and self._pending[0].index <= everywhere:
            done = self._pending.popleft()
            self.in_flight_bytes -= done.size
            self.position, self.registers = done.position, done.registers
            self.replica.learn(done.end)
            answers += done.answers
        return answers

    def abandon(self) -> list[tuple[Ticket, int]]:
        """The requests that this epoch will never answer. The next one may yet commit them."""
        waiting = [(ticket, call) for one in self._pending for ticket, call, _ in one.answers]
        self._pending.clear()
        return waiting

    def _emit(
        self,
        kind: Kind,
        data: bytes,
        decisions: list[Decision],
        plan: FilePlan | None,
        answers: list[tuple[Ticket, int, Answer]],
    ) -> Record:
        replica = self.replica
        assert not replica.fenced
        if replica.plan is not None or not data:
            plan = None
        record = Record(kind, replica.index + 1, replica.written, data, decisions, plan)
        replica.extend(record)
        size = HEADER.size + len(data)
        self.in_flight_bytes += size
        # Repeats and refusals wait here too: what they rest on may not be committed yet.
        self._pending.append(_Pending(replica, size, answers))
        return record

    def _decide(self, request: Append, head: int, end: int) -> Decision | Answer:
        append_state = self.replica.append_state
        outcomes = append_state.outcomes(request.writer)
        last = outcomes[-1][0] if outcomes else 0
        if request.sequence <= last:
            for sequence, begin, was_end in outcomes:
                if sequence == request.sequence:
                    return self._answer(request, begin, was_end, request.since)
            return self._forgotten()
        if not outcomes and request.since < append_state.forgotten:
            return self._forgotten()
        if request.after and (request.after != last or outcomes[-1][1] == JOINED_MISFIT):
            return OutOfOrderError("an earlier append of this client must be sent again first.")
        decision = Decision(request.writer, request.sequence, not request.after, head, end)
        if self.checked_by is not None and request.is_raw:
            verdict = request.verdict
            if verdict is None or not self.checked_by.accepts(verdict.table):
                # No decision, so its client sends it again, and it is checked anew.
                return UnavailableError(f"table {self.checked_by.name!r} has just changed.")
            if verdict.misfit:
                decision.begin, decision.end = JOINED_MISFIT if request.parts else MISFIT, head
                return decision
        conditions = request.conditions
        if conditions is None:
            return decision
        if conditions.table and self.table and not self.table.accepts(conditions.table):
            decision.begin, decision.end = TABLE_CHANGED, head
        elif not conditions.accepts(append_state.registers):
            decision.begin, decision.end = REGISTER_MISMATCH, head
        elif conditions.offset not in (None, head):
            decision.begin, decision.end = WRONG_OFFSET, head
        elif conditions.changes_registers:
            registers = conditions.applied_to(append_state.registers)
            if register_bytes(registers) > MAX_REGISTER_BYTES:
                decision.begin, decision.end = REGISTERS_FULL, head
            else:
                decision.registers = registers
        return decision

    def _answer(self, request: Append, begin: int, end: int, position: int) -> Answer:
        if begin >= 0:
            return Appended(request.id, begin, end, position)
        if begin == WRONG_OFFSET:
            expected = request.conditions.offset if request.conditions else None
            return WrongOffsetError(
                f"cannot append to {self.journal!r} at offset {expected}: it ends at {end}. "
                "Read what changed and try again at that end, or give no offset.",
                journal=self.journal,
                head=end,
            )
        if begin == TABLE_CHANGED:
            return table_changed(self.journal)
        if begin == JOINED_MISFIT:
            return JoinedError(f"an append to {self.journal!r} does not fit its table.")
        if begin == MISFIT:
            return self._misfit(request.verdict)
        if begin == REGISTERS_FULL:
            return registers_full(self.journal)
        return mismatch(self.journal, self.replica.append_state.registers)

    def _misfit(self, verdict: Verdict | None) -> RecordError:
        if verdict is not None and verdict.misfit:
            return RecordError(verdict.misfit, journal=self.journal, number=verdict.number)
        return RecordError(
            f"this append to {self.journal!r} did not fit its table, which has changed since. "
            "Nothing was appended. Send it again.",
            journal=self.journal,
            number=0,
        )

    def _forgotten(self) -> ForgottenError:
        return ForgottenError(
            f"{self.journal!r} no longer remembers this client, because its head was reset "
            "or too many other clients wrote to it since."
        )


class _Pending(Generic[Ticket]):
    """A record that not every member holds yet, and the state that it commits."""

    __slots__ = ("answers", "end", "index", "position", "registers", "size")

    def __init__(self, after: Replica, size: int, answers: list[tuple[Ticket, int, Answer]]):
        self.index = after.index
        self.end = after.end
        self.position = after.append_state.position
        self.registers = after.append_state.registers
        self.size = size
        self.answers = answers
