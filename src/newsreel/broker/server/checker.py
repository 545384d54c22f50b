"""Runs a broker's checks of appends against their tables, so that they delay little else.

A thread that computes holds the GIL, and the loop waits for it after every system call. So one
thread at a time works, for one turn's length, and the loop has a turn before the next does.
"""

import asyncio
from collections.abc import Iterator, Sequence

import msgspec

from newsreel.broker.scheduling import TURN_SECONDS, turns
from newsreel.formats.checking import NO_FRAMING, Read, TableCheck, verdict
from newsreel.formats.errors import RecordError
from newsreel.model.environment import Environment
from newsreel.model.table import Stamp, TableRecord
from newsreel.wire.errors import UncheckedError
from newsreel.wire.messages import Verdict

_MAX_KEPT_CHECKS = 1024
# Up to here, handing an append to a thread would cost the loop more than checking it.
_SMALL_BYTES = 2 << 10


class Checker:
    def __init__(self, env: Environment) -> None:
        self._env = env
        self._checks: dict[Stamp, TableCheck] = {}
        self._short_steps = asyncio.Lock()
        # A long record cannot be checked in pieces. One at a time is in memory.
        self._long_record = asyncio.Lock()

    async def verdict_on(
        self, table: TableRecord, journal: str, read: Read, sizes: Sequence[int]
    ) -> Verdict:
        """Raises UncheckedError if this process lacks the table's framing."""
        steps = (await self._check_for(table)).steps(journal, read, sizes)
        try:
            if len(sizes) + sum(sizes) <= _SMALL_BYTES:
                await turns().wait()
                for _ in steps:
                    await turns().wait()
            else:
                await self._on_threads(steps)
        except RecordError as error:
            return verdict(table, error)
        return verdict(table, None)

    async def _check_for(self, table: TableRecord) -> TableCheck:
        stamp = (table.id, table.version)
        if (check := self._checks.pop(stamp, None)) is None:
            try:
                async with self._short_steps:
                    check = await asyncio.to_thread(TableCheck, table)
            except NO_FRAMING as error:
                raise UncheckedError(
                    f"the broker cannot check records. Upgrade this client, which then does, or "
                    f"install the framing for the brokers. The cause: {error}",
                    table=msgspec.msgpack.encode(table),
                ) from None
            if len(self._checks) >= _MAX_KEPT_CHECKS:
                del self._checks[next(iter(self._checks))]
        self._checks[stamp] = check
        return check

    async def _on_threads(self, steps: Iterator[bool]) -> None:
        is_long: bool | None = False
        while is_long is not None:
            async with self._long_record if is_long else self._short_steps:
                is_long = await asyncio.to_thread(self._work, steps)

    def _work(self, steps: Iterator[bool]) -> bool | None:
        """Whether the next step is a long one; None after the last."""
        until = self._env.monotonic() + TURN_SECONDS
        for is_long in steps:
            if is_long or self._env.monotonic() >= until:
                return is_long
        return None
