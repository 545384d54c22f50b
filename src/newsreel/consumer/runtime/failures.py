"""What a failure is shown as, which message caused it, and how long its shard then waits."""

import time
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from newsreel.consumer.coordination.records import Failure
from newsreel.model.errors import NewsreelError

MAX_ERROR_CHARACTERS = 500
# A failure that names no message counts as over when the shard has run for so long.
HEALED_SECONDS = 1.0
_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 60.0
_FAILURES_UNTIL_STUCK = 4
_MAX_TRACE_FRAMES = 30
_OUR_FOLDER = str(Path(__file__).parents[1])


def describe(error: BaseException) -> str:
    """One short line that any terminal and keyspace can take, however huge the error."""
    try:
        text = str(error)[: 4 * MAX_ERROR_CHARACTERS]
    except Exception:
        text = ""
    if not isinstance(error, NewsreelError):
        text = f"{type(error).__name__}: {text}" if text else type(error).__name__
    text = " ".join(text.encode(errors="backslashreplace").decode().split())
    return text if len(text) <= MAX_ERROR_CHARACTERS else text[: MAX_ERROR_CHARACTERS - 1] + "…"


def trace(error: BaseException) -> str:
    """Where it was raised, for the log. Python's own report would repeat the whole message."""
    frames = traceback.extract_tb(error.__traceback__, -_MAX_TRACE_FRAMES)
    theirs = [frame for frame in frames if not frame.filename.startswith(_OUR_FOLDER)]
    return "".join(traceback.format_list(theirs or frames)).rstrip()


class BackOff:
    """One shard's latest failure in this process. It outlasts each `LocalShard` that meets it."""

    def __init__(self) -> None:
        self.failure: Failure | None = None
        self.count = 0
        self.until = 0.0
        self._pause = _FIRST_PAUSE_SECONDS

    @property
    def is_stuck(self) -> bool:
        """Whether it has failed too often in a row for a passing cause."""
        lasting = self._pause >= _FIRST_PAUSE_SECONDS * 2**_FAILURES_UNTIL_STUCK
        return lasting and self.failure is not None

    @property
    def seconds_left(self) -> float:
        return max(0.0, self.until - time.monotonic())

    def fail(self, failure: Failure | None) -> None:
        now = time.monotonic()
        # A shard that fails just after each recovery must not start from the shortest pause.
        if now > self.until + _LONGEST_PAUSE_SECONDS:
            self._pause = _FIRST_PAUSE_SECONDS
        if failure is not None:
            last = self.failure
            failure = last if last and failure.repeats(last) else replace(failure, time=time.time())
        self.failure, self.until = failure, now + self._pause
        self.count += 1
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)

    def hurry(self) -> None:
        self.until, self._pause = time.monotonic(), _FIRST_PAUSE_SECONDS


class Poison(NamedTuple):
    """A message that raised when it was consumed alone. Only some kinds of error blame it."""

    reason: str
    is_to_blame: bool


class PoisonSearch:
    """Finds the message that made a batch raise, by having it consumed one message at a time.

    What is learnt stays until a commit has passed it, so every failure narrows the search.
    """

    def __init__(self) -> None:
        # Whether the open transaction has set a poison message aside.
        self.passed = False
        self._by_journal: dict[str, dict[int, Poison | None]] = {}

    def suspect(self, journal: str, offsets: Sequence[int], poison: Poison | None = None) -> None:
        self._by_journal.setdefault(journal, {}).update(dict.fromkeys(offsets, poison))
        self.passed = False

    def retry(self, journal: str, offset: int) -> None:
        """Let the application try this message again."""
        if offset in self._by_journal.get(journal, ()):
            self._by_journal[journal][offset] = None

    def is_in(self, journal: str) -> bool:
        return journal in self._by_journal

    def poison(self, journal: str, offset: int) -> Poison | None:
        return self._by_journal[journal].get(offset)

    def batch_size(self, journal: str, offsets: Sequence[int]) -> int:
        """How many of these next messages may go together."""
        suspected = self._by_journal[journal]
        return next((at or 1 for at, one in enumerate(offsets) if one in suspected), len(offsets))

    def committed(self, read_through: Mapping[str, int]) -> None:
        self.passed = False
        for journal, suspected in list(self._by_journal.items()):
            # A message before this offset is consumed, unless its own transaction is still open.
            # Then it is merely suspected again.
            for offset in [one for one in suspected if one < read_through.get(journal, 0)]:
                del suspected[offset]
            if not suspected:
                del self._by_journal[journal]
