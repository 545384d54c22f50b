"""Checks the tokens of a broker's native connections, for as long as those stay open."""

import asyncio
import logging
from typing import Protocol

from newsreel.broker.scheduling import in_turns
from newsreel.model.environment import SYSTEM, Environment
from newsreel.wire.auth.scopes import narrowed
from newsreel.wire.auth.tokens import UNCHECKED, Claims, Keys
from newsreel.wire.auth.watched import Watched

log = logging.getLogger(__name__)

_ROUND_SECONDS = 0.5
_REPORT_AGAIN_SECONDS = 10.0


class Guest(Protocol):
    def inspect(self, now: float) -> None:
        """Check the token again, and the time spent idle."""

    def respecified(self, journals: set[str]) -> None:
        """These journals' labels may have left the token's selector."""


class Gate:
    """With no `keys`, it admits all."""

    def __init__(self, keys: Watched[Keys] | None = None, env: Environment = SYSTEM) -> None:
        self.guests: dict[Guest, None] = {}
        self._keys = keys
        self._env = env
        self._respecified: set[str] = set()
        self._reported_at = float("-inf")

    def verify(self, token: str) -> Claims:
        return UNCHECKED if self._keys is None else self._keys.get().verify(token)

    def narrow(self, token: str, wanted: Claims) -> str:
        """A token for what is `wanted` of this one's rights; "" for a caller who needs none."""
        claims = self.verify(token)
        if self._keys is None or not token:
            return ""
        return self._keys.get().sign(narrowed(claims, wanted), like=token)

    def on_spec_change(self, journal: str) -> None:
        if self._keys is not None:
            if not self._respecified:
                asyncio.get_running_loop().call_soon(self._announce_specs)
            self._respecified.add(journal)

    def report(self, error: Exception) -> None:
        """Anyone can cause these, so they must not be able to fill the log."""
        if self._env.monotonic() - self._reported_at > _REPORT_AGAIN_SECONDS:
            self._reported_at = self._env.monotonic()
            log.warning("Closing a connection: %.300s", error)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_ROUND_SECONDS)
            async for guest in in_turns(list(self.guests)):
                if guest in self.guests:
                    guest.inspect(self._env.monotonic())

    def _announce_specs(self) -> None:
        journals, self._respecified = self._respecified, set()
        for guest in list(self.guests):
            guest.respecified(journals)
