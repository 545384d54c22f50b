"""What the clients of one journal did and were told."""

import enum
import hashlib
import re
import zlib
from dataclasses import dataclass, field

from tests.harness.numbering import Numbering

HEADER = re.compile(rb"<([\w-]+) (\d+) (\d+)>")
# Chunks are merged into spans of about this size, so that a long run fits in memory.
_SPAN_BYTES = 64 << 10


def content_of(writer, number, padding):
    """An append names itself, and every one of its bytes follows from that name."""
    header = f"<{writer} {number} {padding}>".encode()
    return header + hashlib.shake_128(header).digest(padding)


class Outcome(enum.StrEnum):
    ACKNOWLEDGED = "acknowledged"
    REFUSED = "refused"
    IN_DOUBT = "in doubt"


@dataclass(slots=True)
class Append:
    """A writer numbers its appends in the order of its calls.

    `floor` is the highest offset that any client knew to be committed when it was submitted.
    A failed condition leaves the head or the registers that the broker said it found.
    """

    writer: str
    number: int
    padding: int
    floor: int
    offset: int | None = None
    check_registers: dict[str, str] | None = None
    set_registers: dict[str, str] | None = None
    outcome: Outcome = Outcome.IN_DOUBT
    span: tuple[int, int] | None = None
    found_head: int | None = None
    found_registers: dict[str, str] | None = None

    def __str__(self):
        return f"append {self.number} of {self.writer} ({self.outcome})"

    @property
    def content(self):
        return content_of(self.writer, self.number, self.padding)


@dataclass(frozen=True, slots=True)
class HeadAnswer:
    floor: int
    offset: int
    registers: dict[str, str]


@dataclass(slots=True)
class Span:
    begin: int
    end: int
    crc: int


@dataclass
class Reading:
    """All that one reader was given, from offset 0 on."""

    spans: list[Span] = field(default_factory=list)

    @property
    def end(self):
        return self.spans[-1].end if self.spans else 0

    def add(self, offset, data):
        if not self.spans or offset != self.end or offset - self.spans[-1].begin > _SPAN_BYTES:
            self.spans.append(Span(offset, offset, 0))
        span = self.spans[-1]
        span.end += len(data)
        span.crc = zlib.crc32(data, span.crc)


@dataclass
class History:
    journal: str
    floor: int = 0
    appends: list[Append] = field(default_factory=list)
    heads: list[HeadAnswer] = field(default_factory=list)
    readings: dict[str, Reading] = field(default_factory=dict)
    numbering: Numbering = field(default_factory=Numbering)
    # The ranges that the last listing called lost or pruned.
    gaps: list[tuple[int, int]] = field(default_factory=list)

    def saw_committed(self, end):
        self.floor = max(self.floor, end)
