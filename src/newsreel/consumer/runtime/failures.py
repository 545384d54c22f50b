"""What a failure is shown as, and how long its shard then waits."""

import time
import traceback
from pathlib import Path

from newsreel.consumer.coordination.records import Failure
from newsreel.model.errors import NewsreelError

MAX_ERROR_CHARACTERS = 500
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
    """One shard's latest failure in this process. It outlasts the replicas that meet it."""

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
        self.failure, self.until = failure, now + self._pause
        self.count += 1
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)

    def hurry(self) -> None:
        self.until, self._pause = time.monotonic(), _FIRST_PAUSE_SECONDS
