"""The option `bad_records`, which every reader takes: stop at a bad record, or skip it."""

import logging
from typing import Literal, TypeAlias

from newsreel.formats.errors import BadRecordError, OnBad
from newsreel.model.errors import InvalidInputError

log = logging.getLogger(__name__)

BadRecords: TypeAlias = Literal["stop", "skip"]


def skips(bad_records: str | None, **takers: object) -> bool:
    """`takers` are the options that say where bad records go. Setting one implies skipping."""
    if bad_records not in (None, "stop", "skip"):
        raise InvalidInputError(f"bad_records is stop or skip, not {bad_records!r:.80}.")
    taker = next((name for name, value in takers.items() if value not in (None, "")), None)
    if taker and bad_records == "stop":
        raise InvalidInputError(f"bad_records is stop, so {taker} would get none. Leave one out.")
    return bad_records == "skip" or taker is not None


def log_skipped(journal: str, offset: int, reason: str) -> None:
    log.warning("skipped the record at offset %d of %r: %s.", offset, journal, reason)


class Skipper:
    """Counts the bad records that it is called with, and gives each to `on_bad` or to the log."""

    def __init__(self, on_bad: OnBad = None) -> None:
        self.count = 0
        self._on_bad = on_bad

    def __call__(self, error: BadRecordError) -> None:
        if self._on_bad is None:
            log_skipped(error.journal, error.offset, error.reason)
        else:
            self._on_bad(error)
        self.count += 1
