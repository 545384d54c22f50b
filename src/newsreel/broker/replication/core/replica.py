"""One member's state in one epoch of a journal. No I/O."""

from newsreel.broker.replication.core.append_state import AppendState
from newsreel.broker.replication.core.records import Kind, Record
from newsreel.model.epoch import AppendSnapshot, FilePlan, Testimony


class Replica:
    """Offsets ascend: `known` (committed), `end` (of whole appends), `written` (of any part)."""

    def __init__(self, start: int, append_state: AppendSnapshot, index: int = 0) -> None:
        self.known = self.end = self.written = start
        self.index = index
        self.append_state = AppendState(append_state)
        self.fenced = False
        self.fragment_begin = start
        self.plan: FilePlan | None = None

    def accepts(self, record: Record) -> bool:
        """Whether this is the primary's next record, in an epoch that may still go on."""
        return not self.fenced and record.index == self.index + 1 and record.begin == self.written

    def apply(self, record: Record) -> None:
        """Take a record that was accepted, handed over or recovered."""
        for decision in record.decisions:
            self.append_state.apply(decision)
        self.extend(record)

    def extend(self, record: Record) -> None:
        """Take a record whose decisions the append state already has."""
        assert record.begin == self.written
        self.index = record.index
        self.written += len(record.data)
        if record.plan is not None:
            self.plan = record.plan
        if record.kind == Kind.WHOLE:
            self.end = self.written
        elif record.kind == Kind.ROLL:
            assert self.end == self.written, "an append never spans fragments"
            self.fragment_begin, self.plan = self.end, None

    def learn(self, watermark: int) -> None:
        assert watermark <= self.end, "only what every member holds is committed"
        if watermark > self.known:
            self.known = watermark

    def fence(self) -> Testimony:
        """Take no more records, so that the epoch can acknowledge no more than is reported."""
        self.fenced = True
        return Testimony(self.known, self.end, self.append_state.snapshot())
