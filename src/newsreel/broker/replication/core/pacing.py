"""When a journal may take more bytes, and when its fragment is due. No I/O or clock."""

import zlib

from newsreel.model.errors import NewsreelError, StoreError, UnavailableError
from newsreel.model.spec import JournalSpec
from newsreel.model.units import format_size
from newsreel.wire.messages import MAX_INLINE_BYTES

DEFAULT_MAX_UNSTORED_BYTES = 256 << 20
_BURST_SECONDS = 1.0
_PAUSE_WHILE_STORE_FAILS_SECONDS = 0.05
_LONGEST_WAIT_SECONDS = 5.0
_LONGEST_FLUSH_SPREAD_SECONDS = 30.0


class Pacing:
    def __init__(self, spec: JournalSpec, max_unstored: int | None) -> None:
        self._ready_at = float("-inf")
        self._last_batch_at = float("-inf")
        self._blocked_since: float | None = None
        self._max_unstored = max_unstored
        self._spec = spec
        self.configure(spec)

    def configure(self, spec: JournalSpec) -> None:
        if spec.max_append_rate != self._spec.max_append_rate:
            self._ready_at = float("-inf")
        self._spec = spec
        length = spec.fragment.length
        self._limit = self._max_unstored or max(DEFAULT_MAX_UNSTORED_BYTES, 4 * length)
        # An open fragment cannot be uploaded, so it must never use up the whole limit.
        self.fragment_bytes = max(1, min(length, self._limit // 2))
        rate = spec.max_append_rate or MAX_INLINE_BYTES
        self.batch_bytes = min(MAX_INLINE_BYTES, self.fragment_bytes, rate)

    @property
    def unstored_limit(self) -> int:
        return self._limit

    def delay(self, now: float, unstored: int, upload_error: NewsreelError | None) -> float:
        """Seconds until the next batch. Raises if appends must be refused instead."""
        if unstored < self._limit:
            self._blocked_since = None
            ready_at = self._ready_at
            if upload_error is not None and unstored > self._limit // 2:
                ready_at = max(ready_at, self._last_batch_at + _PAUSE_WHILE_STORE_FAILS_SECONDS)
            if ready_at - now > _LONGEST_WAIT_SECONDS:
                raise UnavailableError(
                    f"{self._spec.name!r} is over its max_append_rate for {ready_at - now:.0f} s "
                    "more. Append less, or raise the rate in its spec."
                )
            return ready_at - now
        full = (
            f"{self._spec.name!r} takes no appends while {format_size(unstored)} of it waits to "
            "be stored. They resume by themselves once uploads do"
        )
        if upload_error is not None:
            raise StoreError(f"{full}: {upload_error}")
        if self._blocked_since is None:
            self._blocked_since = now
        left = self._blocked_since + _LONGEST_WAIT_SECONDS - now
        if left <= 0:
            raise StoreError(f"{full}: the store is too slow.", transient=True)
        return left

    def took(self, now: float, size: int) -> None:
        self._last_batch_at = now
        if rate := self._spec.max_append_rate:
            self._ready_at = max(self._ready_at, now - _BURST_SECONDS) + size / rate

    def interval_end(self, first_append_time: float) -> float:
        """Intervals are aligned to the clock, so that a file never spans two hourly folders."""
        interval = self._spec.fragment.flush_interval
        return (first_append_time // interval + 1) * interval

    def flush_spread(self) -> float:
        """How long an idle journal waits past its interval, so that not all upload at once."""
        share = zlib.crc32(self._spec.name.encode()) / 2**32
        return share * min(_LONGEST_FLUSH_SPREAD_SECONDS, self._spec.fragment.flush_interval / 4)
