"""How a primary knows that no successor has committed, so that its answers are current.

A claim lasts as long as its lease. So a primary may answer for TRUST_SECONDS after it asked the
keyspace and found that lease alive, and a successor commits nothing until it has had the claim for
longer. The lease's own length would not do, since a keyspace that restarts may drop leases early.
"""

import asyncio
import contextlib
import math
import time
from typing import NamedTuple

from newsreel.cluster.keyspace.base import Keyspace
from newsreel.model.errors import NewsreelError

TRUST_SECONDS = 0.05
# The margin is for clocks that run at different rates.
SUCCESSION_SECONDS = 1.2 * TRUST_SECONDS
_PATIENCE_SECONDS = 0.5


class _Moment(NamedTuple):
    """Neither clock does alone: one stands still while its machine sleeps, and one can be set."""

    steady: float
    wall: float

    @classmethod
    def now(cls) -> "_Moment":
        return cls(time.monotonic(), time.time())

    def since(self, earlier: "_Moment") -> float:
        return max(self.steady - earlier.steady, self.wall - earlier.wall)


class Tenure:
    """All of a process's queries share its reads of its member's `key`. It belongs to the loop."""

    def __init__(self, keys: Keyspace, key: str) -> None:
        self._keys = keys
        self._key = key
        self._lease = 0
        self._found = _Moment(-math.inf, -math.inf)
        self._reading: asyncio.Task[None] | None = None
        self._patient_until = 0.0

    async def lease(self) -> int:
        """The lease that this process is sure to have had a moment ago, or 0."""
        called = _Moment.now()
        while self._found.steady < called.steady and called.since(self._found) >= TRUST_SECONDS:
            if self._reading is None or self._reading.done():
                self._reading = asyncio.create_task(self._read())
                self._patient_until = time.monotonic() + _PATIENCE_SECONDS
            left = max(0.0, self._patient_until - time.monotonic())
            done, _ = await asyncio.wait([self._reading], timeout=left)
            if not done:
                return 0
        return self._lease

    async def _read(self) -> None:
        asked, entry = _Moment.now(), None
        with contextlib.suppress(NewsreelError):
            entry = await self._keys.get(self._key)
        self._found, self._lease = asked, entry.lease if entry else 0
