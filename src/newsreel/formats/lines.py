"""Lines as people send and save them, made into those that a table stores."""

import codecs
import contextlib

from newsreel.formats.evolved import stored_lines
from newsreel.formats.framing import CSV, JSON_LINES, PARSE_ERRORS
from newsreel.model.table import TableRecord

# A longer line keeps its keys, so the check refuses it if it has one that is stored as another.
MAX_RENAMED_LINE_BYTES = 1 << 20


class LineMender:
    """Drops a byte-order mark, ends the last line, and gives keys their stored names.

    It judges nothing: what is wrong is passed on, for the check to refuse.
    """

    def __init__(self, record: TableRecord) -> None:
        self._record = record
        live = (column for column in record.columns if not column.dropped_at)
        self.renames = record.content_type != CSV and any(one.name != one.stored for one in live)
        self._held = bytearray()
        self._has_begun = False
        self._is_in_line = False

    def feed(self, piece: bytes) -> bytes:
        self._held += piece
        if not self._has_begun:
            if codecs.BOM_UTF8.startswith(self._held) and self._held != codecs.BOM_UTF8:
                return b""
            self._held, self._has_begun = self._held.removeprefix(codecs.BOM_UTF8), True
        whole = self._held.rfind(b"\n", -len(piece)) + 1
        is_held = self.renames and len(self._held) - whole <= MAX_RENAMED_LINE_BYTES
        return self._release(whole if is_held else len(self._held))

    def finish(self) -> bytes:
        if self._held or self._is_in_line:
            self._held += b"\n"
        return self._release(len(self._held))

    def _release(self, size: int) -> bytes:
        data, self._held = bytes(self._held[:size]), self._held[size:] if size else self._held
        if self.renames:
            lines = data.split(b"\n")
            first = int(self._is_in_line)
            lines[first:-1] = map(self._renamed, lines[first:-1])
            data = b"\n".join(lines)
        if data:
            self._is_in_line = not data.endswith(b"\n")
        return data

    def _renamed(self, line: bytes) -> bytes:
        with contextlib.suppress(TypeError, AttributeError, *PARSE_ERRORS):
            return stored_lines(self._record, line)
        return line


def mender_for(record: TableRecord | None) -> LineMender | None:
    """None unless the table's records are lines."""
    return LineMender(record) if record and record.content_type in (None, JSON_LINES, CSV) else None
