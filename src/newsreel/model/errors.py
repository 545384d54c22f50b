"""Typed errors. Programs read the class and its fields; people read the message."""

import difflib
import heapq
import os
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

_LONGEST_MISSPELLING = 512
_COMPARED_CHARACTERS = 20_000
_LONGEST_MESSAGE = 2400


class NewsreelError(Exception):
    """The base of every error that newsreel raises. The message names cause and remedy."""

    _by_name: ClassVar[dict[str, type["NewsreelError"]]] = {}

    def __init__(self, message: str, **fields: Any) -> None:
        super().__init__(message)
        # Fields live in __dict__, so that they survive pickling and the wire.
        self.__dict__.update(fields)

    def __init_subclass__(cls) -> None:
        NewsreelError._by_name.setdefault(cls.__name__, cls)


def rebuild_error(name: str, message: str, fields: dict[str, Any]) -> NewsreelError:
    """The error that a peer raised. One from a later release becomes the base class."""
    return NewsreelError._by_name.get(name, NewsreelError)(message, **fields)


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, with a leading space; or nothing."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    folded = name[: _LONGEST_MISSPELLING + 1].casefold()
    if len(folded) > _LONGEST_MISSPELLING:
        return ""

    def shared_ends(candidate: str) -> int:
        pairs = ([folded, candidate], [folded[::-1], candidate[::-1]])
        return sum(len(os.path.commonprefix(pair)) for pair in pairs)  # noqa: RUF071

    # difflib takes time by the square of a name's length, so it gets only the likeliest.
    count = max(1, _COMPARED_CHARACTERS // (len(folded) + 1) ** 2)
    nearest = difflib.get_close_matches(folded, heapq.nlargest(count, by_folded, shared_ends), n=1)
    return f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""


def shortened(error: Exception) -> str:
    """Its message, less the middle of one that quotes more than a frame or a header can hold."""
    text, half = str(error), _LONGEST_MESSAGE // 2
    return text if len(text) <= _LONGEST_MESSAGE else f"{text[:half]}...{text[-half:]}"


class InvalidInputError(NewsreelError, ValueError):
    """A name, selector, option or file cannot be used as given."""


class InvalidSpecError(InvalidInputError):
    """A spec breaks a rule. `field` is the dotted path of the value at fault."""

    field: str = ""


class LimitExceededError(InvalidInputError):
    """A request is larger than a stated limit."""


class JournalNotFoundError(NewsreelError, LookupError):
    """No journal has this name."""

    journal: str


class TableNotFoundError(NewsreelError, LookupError):
    """No journal carries this table's label, or matches this selector."""


class GroupNotFoundError(NewsreelError, LookupError):
    """No group of this name has progress in a journal that the caller may read."""


class ConflictError(NewsreelError):
    """A spec changed since the revision that the caller expected, or a group is in use."""


class PartitionsLostError(ConflictError):
    """A group's member could not commit in these `journals`, whose messages will come again."""

    journals: Sequence[str] = ()


class TableChangedError(ConflictError):
    """A table is no longer as this writer or reader knew it. Nothing was appended.

    A publisher lists in `records` those that it had taken, and that no longer fit.
    """

    journal: str
    records: Sequence[Any] = ()


class NotAllowedError(NewsreelError):
    """The journal's flags forbid this read or append."""


class UnauthenticatedError(NotAllowedError):
    """The token is missing, expired, or not signed by one of the server's keys."""


class ForbiddenError(NotAllowedError):
    """The token is good, but lacks the capability or the reach for this."""


class WrongOffsetError(NewsreelError):
    """A conditional append found the journal ending at `head`. Nothing was appended."""

    journal: str
    head: int


class RegisterMismatchError(NewsreelError):
    """A conditional append found other `registers`. Nothing was appended."""

    journal: str
    registers: dict[str, Any]


class OffsetNotAvailableError(NewsreelError):
    """A read that does not follow began beyond `head`."""

    journal: str
    head: int


class GapError(NewsreelError):
    """The bytes from `begin` to `end` are gone. `reason` is "pruned" or "lost"."""

    journal: str
    begin: int
    end: int
    reason: str


class HeadUnknownError(NewsreelError):
    """Nothing can prove where the journal ends, so an append might reuse an offset.

    It can still be read up to the offset `known`.
    """

    journal: str
    known: int = 0
    epoch: str = ""


class UnavailableError(NewsreelError):
    """A broker or the keyspace cannot serve this now. Clients retry before they raise it."""


class InsufficientBrokersError(UnavailableError):
    """Fewer brokers are live than the journal's spec asks for."""


class OutcomeUnknownError(NewsreelError):
    """An append was sent and never answered: the journal holds it once, or not at all."""

    journal: str


class StoreError(NewsreelError):
    """A blob store failed or refused. `http_status` is that of its answer, if it gave one.

    `temporary` says that it was reached and failed, so it may well hold what was asked for, and
    give it later. A store that refuses this process, or that it cannot reach, is not such a one.
    """

    http_status: int = 0
    temporary: bool = False


class BlobNotFoundError(StoreError):
    """A store has no file at this path."""


class ArchivedError(StoreError):
    """The file at `path` is in an archive tier, and cannot be read until it is restored."""

    path: str


class DiskError(NewsreelError):
    """A broker's own disk is full, unwritable or failing."""


class DamagedDataError(NewsreelError):
    """Stored bytes do not match their checksum, length or format."""


class NewerFormatError(NewsreelError):
    """A later release wrote this, in format `version`. It is intact, and is left as it is."""

    version: int


class ProtocolError(NewsreelError):
    """The other end sent something that is not this version of the native protocol."""


class MissingExtraError(NewsreelError, ImportError):
    """This needs the libraries of an `extra` that is not installed. The message has the command."""

    extra: str


class ClosedError(NewsreelError):
    """The caller used a client, publisher or reader after closing it."""
