"""Runs a broker's checks of appends against their tables."""

import functools
from collections.abc import Sequence

import msgspec

from newsreel.broker.scheduling import TINY_BYTES, Threads
from newsreel.formats.checking import NO_FRAMING, Read, TableCheck, verdict
from newsreel.formats.errors import RecordError
from newsreel.model.table import Stamp, TableRecord
from newsreel.wire.errors import UncheckedError
from newsreel.wire.messages import Verdict

_MAX_KEPT_CHECKS = 1024


class Checker:
    def __init__(self, threads: Threads) -> None:
        self._threads = threads
        self._checks: dict[Stamp, TableCheck] = {}

    async def verdict_on(
        self, table: TableRecord, journal: str, read: Read, sizes: Sequence[int]
    ) -> Verdict:
        """Raises UncheckedError if this process lacks the table's framing."""
        steps = (await self._check_for(table)).steps(journal, read, sizes)
        try:
            await self._threads.run(steps, is_tiny=len(sizes) + sum(sizes) <= TINY_BYTES)
        except RecordError as error:
            return verdict(table, error)
        return verdict(table, None)

    async def _check_for(self, table: TableRecord) -> TableCheck:
        stamp = (table.id, table.version)
        if (check := self._checks.pop(stamp, None)) is None:
            try:
                check = await self._threads.call(functools.partial(TableCheck, table))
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
