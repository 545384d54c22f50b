"""A recovery log: its journal, and its hint and pins in the keyspace."""

import asyncio
import contextlib
import dataclasses
import logging
import secrets
import time
from collections.abc import AsyncIterator, Callable

import msgspec

from newsreel.client.journals import JournalClient
from newsreel.cluster.keyspace.base import Delete, Keyspace, Put
from newsreel.consumer.coordination.records import decode
from newsreel.consumer.recovery.errors import RecoveryError
from newsreel.model import envelope
from newsreel.model.errors import ConflictError, DiskError, JournalNotFoundError, UnavailableError
from newsreel.model.fragment import Codec
from newsreel.model.labels import values_of
from newsreel.model.spec import Change, FragmentSpec, JournalSpec
from newsreel.model.values import Head

logger = logging.getLogger(__name__)

LABEL = "newsreel/recovery-log"
# The kind of every state store that is not embedded, so that such a class may be renamed.
EXTERNAL = "external"
AUTHOR, BASE = "author", "base"
REBUILD = "`newsreel shards retry --rebuild` discards the state and reads all input again"

# Only whole files can be pruned, so they are small.
FRAGMENT_BYTES = 4 << 20
_PIN_LEASE_SECONDS = 15.0
_PIN_REFRESH_SECONDS = 1.0


class Hint(msgspec.Struct, frozen=True):
    """State of this `kind` has committed. If it is embedded, `base` to `end` held it."""

    kind: str
    base: int = 0
    end: int = 0


def base_of(head: Head) -> int:
    """Where a recovery may begin, by the journal's own register; 0 if it has none."""
    return max((int(one) for one in values_of(head.registers, BASE) if one.isdecimal()), default=0)


def new_log_spec(name: str) -> JournalSpec:
    fragment = FragmentSpec(length=FRAGMENT_BYTES, compression_codec=Codec.ZSTANDARD)
    return JournalSpec(name, labels={LABEL: "true"}, fragment=fragment)


@dataclasses.dataclass(frozen=True)
class RecoveryLog:
    client: JournalClient
    keyspace: Keyspace
    name: str

    @property
    def timers_name(self) -> str:
        """The journal of timers that the store has no table for. No shard's id has a `=`."""
        return f"{self.name}=timers"

    async def create(self) -> None:
        """Make the journal, unless it exists."""
        try:
            spec = (await self.client.journal(self.name)).spec
        except JournalNotFoundError:
            spec = new_log_spec(self.name)
            with contextlib.suppress(ConflictError):
                await self.client.apply(Change(self.name, spec, 0))
        if spec.fragment.retention:
            raise RecoveryError(
                f"the recovery log {self.name!r} has a retention, which would delete live state. "
                "Remove it from the journal's spec: the log prunes itself.",
                journal=self.name,
            )

    async def hint(self) -> Hint | None:
        entry = await self.keyspace.get(self._hint_key)
        return None if entry is None else decode(entry, Hint)

    async def advance_hint(self, hint: Hint) -> None:
        """Store a hint, unless a later primary has stored a later one."""
        while True:
            entry = await self.keyspace.get(self._hint_key)
            if entry is not None and decode(entry, Hint).end >= hint.end:
                return
            expect = {self._hint_key: entry.revision if entry else 0}
            if await self.keyspace.transact(expect, [Put(self._hint_key, envelope.encode(hint))]):
                return

    async def drop_hint(self) -> None:
        await self.keyspace.transact({}, [Delete(self._hint_key)])

    def check_kind(self, found: str, wanted: str) -> None:
        if found != wanted:
            raise RecoveryError(
                f"the shard with the log {self.name!r} has its state in another kind of store, "
                f"{found}, than the application now names. Change that back; or {REBUILD}.",
                journal=self.name,
            )

    async def prunable(self) -> int:
        """The offset before which no hint, standby or recovery needs the log."""
        # The hint is read before the pins, and a player pins before it reads the hint. So either
        # its pin is seen here, or it starts from this hint or a later one.
        hint = await self.hint()
        if hint is None:
            return 0
        pins = (await self.keyspace.range(self._pins)).changed
        own = (pin for pin in pins if "/" not in pin.key.removeprefix(self._pins))
        return min([hint.base, *(decode(pin, int) for pin in own)])

    @contextlib.asynccontextmanager
    async def pinned(self, position: Callable[[], int]) -> AsyncIterator[None]:
        """Keep the log from `position()` on. A pin outlives its process by a short lease."""
        key = self._pins + secrets.token_hex(8)
        lease = await self.keyspace.grant(_PIN_LEASE_SECONDS)

        async def pin(offset: int) -> int:
            await self.keyspace.transact({}, [Put(key, envelope.encode(offset), lease)])
            return offset

        async def keep(offset: int) -> None:
            nonlocal lease
            renewed = time.monotonic()
            while True:
                await asyncio.sleep(_PIN_REFRESH_SECONDS)
                try:
                    if time.monotonic() - renewed > _PIN_LEASE_SECONDS / 4:
                        if not await self.keyspace.renew(lease):
                            lease, offset = await self.keyspace.grant(_PIN_LEASE_SECONDS), -1
                        renewed = time.monotonic()
                    if offset < 0 or abs(position() - offset) >= FRAGMENT_BYTES // 4:
                        offset = await pin(position())
                except (UnavailableError, DiskError) as error:
                    logger.debug("cannot refresh the pin on %s: %s", self.name, error)

        keeper = asyncio.create_task(keep(await pin(position())))
        try:
            yield
        finally:
            keeper.cancel()
            with contextlib.suppress(UnavailableError, TimeoutError):
                await asyncio.wait_for(self.keyspace.revoke(lease), _PIN_REFRESH_SECONDS)

    @property
    def _hint_key(self) -> str:
        return f"hints/{self.name}"

    @property
    def _pins(self) -> str:
        return f"pins/{self.name}/"
