"""When thousands of journals move at once, takeovers go first, and old spools are stored after."""

import asyncio
import collections

from newsreel.model.environment import Environment

# Enough to fill a few transactions of the keyspace.
_TAKEOVERS_AT_ONCE = 512
_SETTLING_AT_ONCE = 32
# More takeovers than this, with no calm between them, are a rush.
_RUSH_TAKEOVERS = 256
_CALM_SECONDS = 1.0
_LONGEST_RUSH_SECONDS = 30.0


class Backlog:
    def __init__(self, env: Environment) -> None:
        self._env = env
        self.takeovers = asyncio.Semaphore(_TAKEOVERS_AT_ONCE)
        self._settling = collections.defaultdict[str, asyncio.Semaphore](
            lambda: asyncio.Semaphore(_SETTLING_AT_ONCE)
        )
        self._count = 0
        self._first_at = self._last_at = float("-inf")

    def settling(self, store: str) -> asyncio.Semaphore:
        """Held to store an old spool. Each store has its own, since any one may hang."""
        return self._settling[store]

    def count_takeover(self) -> None:
        now = self._env.monotonic()
        if now - self._last_at > _CALM_SECONDS:
            self._count, self._first_at = 0, now
        self._count, self._last_at = self._count + 1, now

    def is_rush(self) -> bool:
        ends_at = min(self._last_at + _CALM_SECONDS, self._first_at + _LONGEST_RUSH_SECONDS)
        return self._count > _RUSH_TAKEOVERS and self._env.monotonic() < ends_at
