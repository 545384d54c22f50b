"""What goes wrong with one record."""

from collections.abc import Callable
from typing import TypeAlias

from newsreel.model.errors import InvalidInputError, NewerFormatError

_MAX_REASON = 500


class RecordError(InvalidInputError):
    """A value does not fit its journal's framing or schema. Nothing of it was written.

    For an append of bytes, `number` counts its records from 1 up to the one at fault.
    """

    number: int = 0


class BadRecordError(RecordError):
    """The bytes `data`, at `offset` of `journal`, do not parse or do not fit.

    The record's key and headers are left out of them.
    """

    journal: str
    offset: int
    reason: str
    data: bytes


OnBad: TypeAlias = Callable[[BadRecordError], object] | None


def bad_record(journal: str, offset: int, reason: str, data: bytes) -> BadRecordError:
    reason = reason[:_MAX_REASON].rstrip(".")
    return BadRecordError(
        f"cannot read the record at offset {offset} of {journal!r}: {reason}. "
        "To go on without such records, pass --bad-records skip, or bad_records='skip' in Python, "
        "or give Spark the option badRecords=skip.",
        journal=journal,
        offset=offset,
        reason=reason,
        data=data,
    )


def newer_record(journal: str, error: NewerFormatError) -> NewerFormatError:
    """A framing's refusal, with its journal. It is no bad record, so nothing may skip it."""
    return NewerFormatError(f"cannot read {journal!r}: {error}", version=error.version)
