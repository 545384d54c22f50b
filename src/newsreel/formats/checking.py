"""Whether bytes are whole records that fit a table, in the partition that their keys choose."""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from newsreel.formats import uuids
from newsreel.formats.csv.rows import field_count, has_envelope
from newsreel.formats.digits import may_be_beyond_double
from newsreel.formats.errors import RecordError
from newsreel.formats.evolved import EvolvedFraming, table_framing
from newsreel.formats.framing import AVRO, CSV, JSON_LINES, MAX_RECORD_BYTES, NOTHING, PROTOBUF
from newsreel.formats.json.spelling import check_line, spelling_check
from newsreel.formats.keys.table_key import TableKey
from newsreel.formats.values import as_fields
from newsreel.model.errors import InvalidInputError, MissingExtraError
from newsreel.model.table import TableRecord
from newsreel.wire.messages import Verdict

# Gives so many bytes from a position.
Read: TypeAlias = Callable[[int, int], bytes]

# What making a check raises if the framing cannot be loaded.
NO_FRAMING = (InvalidInputError, MissingExtraError)
_PIECE_BYTES = 16 << 10
_LONG_BYTES = 128 << 10
_RECORDS_PER_STEP = 64
_MAX_REASON = 500
_UTF16_MARKS = (b"\xff\xfe", b"\xfe\xff")


class TableCheck:
    """For one version of a table. Threads may share it."""

    def __init__(self, record: TableRecord) -> None:
        self._record = record
        framing = table_framing(record)
        self._evolved = framing if isinstance(framing, EvolvedFraming) else None
        # It goes by the names and positions that new rows are stored under.
        self._framing = (self._evolved.writer if self._evolved else framing)._strictly()
        self._is_json = framing.content_type == JSON_LINES
        self._rough = self._framing._strictly()
        self._rough.exact = False  # It is faster, and a fraction is no integer's spelling.
        self._may_round = self._framing._row.holds("float", "double")
        self._check_spelling = spelling_check(self._framing._row) if self._is_json else None
        self._live = {one.name: one.stored for one in record.columns if not one.dropped_at}
        self._dropped = [(at, one) for at, one in enumerate(record.columns) if one.dropped_at]

    def steps(self, journal: str, read: Read, sizes: Sequence[int]) -> Iterator[bool]:
        """Check appends that lie end to end, each by itself. Raises RecordError.

        It yields between steps: True if the next is part of a long record, which may take long
        and much memory. Any other step is short.
        """
        key = TableKey(self._record) if self._record.key else None
        key = key if key and key.kind else None
        begin = steps = 0
        for size in sizes:
            number, end, wanted = 1, begin + size, _PIECE_BYTES
            while begin < end:
                piece, done = read(begin, min(wanted, end - begin)), 0
                try:
                    for stop in map(int, self._framing.split(piece)):
                        self._check(piece[done:stop], journal, key)
                        number, done, steps = number + 1, stop, steps + 1
                        if wanted > _PIECE_BYTES:
                            break
                        if not steps % _RECORDS_PER_STEP:
                            yield False
                    if not done and (wanted >= end - begin or wanted == MAX_RECORD_BYTES):
                        raise ValueError(self._unfinished(piece))
                except Exception as error:  # A framing of the user's own may raise anything.
                    raise self._refusal(journal, number, piece[done:], error) from None
                del piece  # Not to hold a long record while others are checked.
                begin += done
                wanted = _PIECE_BYTES if done else min(2 * wanted, MAX_RECORD_BYTES)
                if begin < end:
                    yield wanted > _LONG_BYTES

    def _check(self, frame: bytes, journal: str, key: TableKey | None) -> None:
        is_rough = self._is_json and not (self._may_round and may_be_beyond_double(frame))
        value, uuid = (self._rough if is_rough else self._framing).decode(frame)
        if value is NOTHING:
            return
        if self._is_json:
            check_line(frame, value)
        if uuid is not None:
            flags = uuids.parse(uuid)[2]
            if flags > uuids.ACK_TXN:
                raise ValueError(f"{uuids.to_text(uuid)} is not the UUID of a transaction")
            # Gazette's ACKs are blank messages, with a blank key, in every partition.
            if uuids.is_acknowledgement(uuid):
                return
        if self._framing.schema:
            self._check_row(frame, value, uuid)
        if key is not None:
            if self._evolved is not None:
                value = {key.column: (as_fields(value) or {}).get(self._live[key.column])}
            if (right := key.partitions[key.partition_of(value)]) != journal:
                raise ValueError(
                    f"by its {key.column!r} it belongs in {right!r}. Append it there, or publish "
                    "to the table, which chooses each row's partition"
                )

    def _check_row(self, frame: bytes, row: Any, uuid: bytes | None) -> None:
        if self._evolved is not None and (fields := as_fields(row)) is not None:
            if self._is_json:
                self._check_names(fields)
            else:
                self._check_places(frame, fields, uuid)
        is_enclosed = self._framing.content_type == CSV and has_envelope(frame)
        if is_enclosed and field_count(frame) - bool(uuid) < len(self._record.columns):
            raise ValueError(
                "its key and headers lie in the place of a column. Give all "
                f"{len(self._record.columns)} fields before them, even if some are empty"
            )
        try:
            if self._check_spelling is not None:
                self._framing._fit_to_write(row)
                self._check_spelling(row)
            # The other built-in framings fit each value as they decode it.
            elif (
                self._framing.content_type not in (CSV, PROTOBUF, AVRO)
                and as_fields(row) is not None
            ):
                self._framing._fit_to_write(row)
        except RecordError as error:
            if self._evolved is None or str(error).startswith("the schema has no"):
                raise
            raise ValueError(self._evolved.reworded(str(error))) from None

    def _check_names(self, row: Any) -> None:
        for name in row.keys() - (self._framing.schema or ()):
            if name in self._live:
                raise ValueError(
                    f"an earlier column was named {name!r}, so today's is stored as "
                    f"{self._live[name]!r}. Write that key, or use a publisher, HTTP or "
                    "`newsreel journals append`, which do"
                )
            for column in self._record.columns:
                if name in column.stored_names:
                    fate = "dropped" if column.dropped_at else f"renamed to {column.name!r}"
                    raise ValueError(f"the column {name!r} has been {fate}")

    def _check_places(self, frame: bytes, row: Any, uuid: bytes | None) -> None:
        """A dropped column keeps its place, so a row without that would fill the wrong ones."""
        width = field_count(frame) - bool(uuid) if self._framing.content_type == CSV else 0
        for place, column in self._dropped:
            if row.get(column.stored) is not None or place < width <= len(self._live):
                raise ValueError(
                    f"the column {column.name!r} has been dropped, and keeps its place as number "
                    f"{place + 1} of {len(self._record.columns)}. Leave that one empty"
                )

    def _unfinished(self, tail: bytes) -> str:
        if len(tail) == MAX_RECORD_BYTES:
            return f"it is over the limit of {MAX_RECORD_BYTES >> 20} MiB"
        reason = self._framing._unfinished(tail) or "it is cut short"
        return f"{reason}. An append to a table must end where a record does"

    def _refusal(self, journal: str, number: int, start: bytes, error: Exception) -> RecordError:
        reason = (str(error) or repr(error))[:_MAX_REASON]
        if self._framing.content_type in (JSON_LINES, CSV) and start.startswith(_UTF16_MARKS):
            reason = "it is UTF-16. Save it as UTF-8"
        stop = "" if reason.endswith((".", "?")) else "."
        # With neither, the label `table` may be all that its owner meant by a table.
        is_plain = number == 1 and not (self._record.columns or self._record.key)
        hint = " For raw bytes, take the label `table` off the journal." * is_plain
        return RecordError(
            f"record {number:,} of this append to {journal!r} does not fit the table "
            f"{self._record.name!r}: {reason}{stop}{hint} Nothing was appended.",
            journal=journal,
            number=number,
        )


def verdict_on(record: TableRecord, journal: str, read: Read, sizes: Sequence[int]) -> Verdict:
    """A client's check, all at once, for a broker that lacks the table's framing."""
    try:
        check = TableCheck(record)
    except NO_FRAMING as error:
        return verdict(record, no_framing(journal, error))
    try:
        collections.deque(check.steps(journal, read, sizes), maxlen=0)
    except RecordError as error:
        return verdict(record, error)
    return verdict(record, None)


def verdict(record: TableRecord, refusal: RecordError | None) -> Verdict:
    stamp = (record.id, record.version)
    return Verdict(stamp, str(refusal), refusal.number) if refusal else Verdict(stamp)


def no_framing(journal: str, cause: Exception) -> RecordError:
    return RecordError(
        f"nothing was appended to {journal!r}, since neither its broker nor this client can check "
        f"its records. Install the framing for either of them. For raw bytes, take the label "
        f"`table` off the journal. The cause: {cause}",
        journal=journal,
        number=0,
    )


def bytes_reader(data: bytes) -> Read:
    return functools.partial(_slice, data)


def _slice(data: bytes, position: int, size: int) -> bytes:
    return data[position : position + size]
