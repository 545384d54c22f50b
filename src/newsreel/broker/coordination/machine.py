"""What a coordinator's state machine is, and how its log reads. No I/O.

A log is lines of JSON. A snapshot is the entries that rebuild the state, between two marks. Each
term begins with a mark too, which voids a snapshot that the last one did not finish.
"""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Literal, Protocol

import msgspec

from newsreel.model import envelope
from newsreel.model.errors import LimitExceededError
from newsreel.model.formats import COORDINATOR_LOG

MAX_ENTRY_BYTES = 4 << 20


class Machine(Protocol):
    """It has no I/O, clock or chance: entries bring whatever it needs of those."""

    def apply(self, entry: Any) -> object:
        """Take any entry in any state, since those before it may have been lost."""

    def snapshot(self) -> Iterable[Any]:
        """Entries that bring a new machine to this state."""

    @property
    def has_duties(self) -> bool:
        """Whether a successor would have work to do that nobody will ask it for."""


class Line(msgspec.Struct, omit_defaults=True, gc=False):
    _format: ClassVar = COORDINATOR_LOG
    _record_version: ClassVar = COORDINATOR_LOG.version

    entry: msgspec.Raw = msgspec.Raw(b"")
    mark: Literal["", "term", "snapshot", "snapshot ends"] = ""


def _encode(line: Line) -> bytes:
    return envelope.encode(line) + b"\n"


TERM_LINE = _encode(Line(mark="term"))


def entry_line(entry: object) -> bytes:
    line = _encode(Line(msgspec.Raw(msgspec.json.encode(entry))))
    if len(line) > MAX_ENTRY_BYTES:
        raise LimitExceededError(
            f"a coordinator records at most {MAX_ENTRY_BYTES} bytes for one request, and this "
            f"needs {len(line)}. Split it."
        )
    return line


def snapshot_lines(machine: Machine) -> Iterator[bytes]:
    yield _encode(Line(mark="snapshot"))
    yield from map(entry_line, machine.snapshot())
    yield _encode(Line(mark="snapshot ends"))


class Replay:
    """Takes a log's lines, and keeps the entries from its last whole snapshot on."""

    def __init__(self, journal: str) -> None:
        self.entries: list[msgspec.Raw] = []
        self._journal = journal
        self._snapshot: list[msgspec.Raw] | None = None

    def add(self, data: bytes) -> None:
        line = envelope.decode(data, Line, f"a line of {self._journal}")
        if not line.mark:
            (self.entries if self._snapshot is None else self._snapshot).append(line.entry)
            return
        if line.mark == "snapshot ends" and self._snapshot is not None:
            self.entries = self._snapshot
        self._snapshot = [] if line.mark == "snapshot" else None

    def skip_gap(self) -> None:
        """A snapshot that lacks some entries must not replace the state before it."""
        self.entries += self._snapshot or ()
        self._snapshot = None
