"""The heads of all open journals, asked of every broker, and the rates at which they move."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from newsreel.broker.broker import Broker
from newsreel.broker.replication.core.takeover import RESET_MARGIN_BYTES
from newsreel.broker.server.activity import Led, report_activity
from newsreel.model.errors import NewsreelError
from newsreel.wire import messages as wire

# However many people watch, the brokers are asked this often at most.
_FRESH_SECONDS = 0.9
_TIMEOUT_SECONDS = 1.5
# An average over a longer time than this is not the rate of now.
_LONGEST_RATE_SECONDS = 20.0


@dataclass(frozen=True)
class Heads:
    """`rates` are in bytes a second, and None until there are two polls to compare."""

    at: float = float("-inf")
    journals: dict[str, Led] = field(default_factory=dict)
    rates: dict[str, float] | None = None
    silent: frozenset[str] = frozenset()
    stall_of: Callable[[str], str] = lambda name: ""


class HeadsPoller:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._latest = Heads()
        self._asking = asyncio.Lock()
        self._answered_at = float("-inf")

    async def read(self) -> Heads:
        """It covers every journal: show of it only what the viewer's token covers."""
        async with self._asking:
            if time.monotonic() - self._answered_at > _FRESH_SECONDS:
                self._latest = await self._ask_all()
                self._answered_at = time.monotonic()
            return self._latest

    async def _ask_all(self) -> Heads:
        members, now = list(self._broker.context.members), time.monotonic()
        answers = dict(zip(members, await asyncio.gather(*map(self._ask, members)), strict=True))
        journals: dict[str, Led] = {}
        for answer in answers.values():
            for led in answer or ():
                # A primary that was replaced may not know it yet.
                rival = journals.get(led.name)
                if rival is None or rival.head is None or rival.head < (led.head or 0):
                    journals[led.name] = led
        silent = frozenset(member for member, answer in answers.items() if answer is None)
        rates = rates_since(self._latest, now, journals)
        return Heads(now, journals, rates, silent, self._broker.stalls.reason)

    async def _ask(self, member: str) -> list[Led] | None:
        context = self._broker.context
        if member == context.id:
            return report_activity(self._broker)
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                return await (await context.peers.link_to(member)).call(
                    wire.ReportActivity(0), list[Led]
                )
        except (NewsreelError, TimeoutError):
            return None


def rates_since(earlier: Heads, now: float, journals: dict[str, Led]) -> dict[str, float] | None:
    seconds = now - earlier.at
    if seconds > _LONGEST_RATE_SECONDS:
        return None
    rates = {}
    for name, led in journals.items():
        before = earlier.journals.get(name)
        if before is None or before.head is None or led.head is None:
            continue
        # `reset-head` moves a head without any append.
        if 0 < (growth := led.head - before.head) < RESET_MARGIN_BYTES:
            rates[name] = growth / seconds
    return rates
