"""Makes this broker the coordinator of each internal journal that it is the primary of."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar, cast

from newsreel.broker.catalog.continuing import restore_log
from newsreel.broker.context import NEVER_OPENED, Context
from newsreel.broker.coordination.log import DUTIES
from newsreel.broker.coordination.machine import Machine
from newsreel.broker.coordination.term import Term
from newsreel.broker.hosted_journal import HostedJournal
from newsreel.broker.scheduling import Chore
from newsreel.client.journals import JournalClient
from newsreel.cluster.keyspace.base import Put
from newsreel.model import envelope
from newsreel.model.coordination import log_for, logs_of
from newsreel.model.environment import Environment
from newsreel.model.errors import NewsreelError, UnavailableError
from newsreel.wire.auth.credentials import Credentials
from newsreel.wire.errors import MovedError

MAX_UNCOMMITTED_BYTES = 64 << 20
_CLIENT_SECONDS = 10.0
# A caller is told to ask again after this long, in case another broker knows better.
_LONGEST_WAIT_SECONDS = 2.0
# A duty that cannot be done must not keep a broker from starting or stopping.
_SETTLE_SECONDS = 3.0
_SETTLE_POLL_SECONDS = 0.01


class Coordinator(Protocol):
    """Made when a term has replayed its log, and dropped when that ends."""

    def tick(self) -> None:
        """Called once a second."""


C = TypeVar("C", bound=Coordinator)


@dataclass(frozen=True)
class Kind(Generic[C]):
    """`entry` is the type of its log's entries: a struct, or a union of tagged ones."""

    name: str
    entry: Any
    machine: Callable[[], Machine]
    coordinator: Callable[[Term[Any]], C]


class _Client(JournalClient):
    def __init__(self, env: Environment, url: str, credentials: Credentials) -> None:
        self._env = env
        super().__init__(url, timeout=_CLIENT_SECONDS, credentials=credentials)


class Coordinators:
    def __init__(
        self,
        context: Context,
        journal: Callable[[str], HostedJournal],
        kinds: Iterable[Kind[Any]],
    ) -> None:
        self.credentials = context.settings.peer_credentials
        self.context = context
        self.journal = journal
        self.kinds = {log: kind for kind in kinds for log in logs_of(kind.name)}
        self._offices: dict[str, _Office] = {}
        self._client: JournalClient | None = None
        self._is_running = False
        self._is_draining = False
        context.epochs.on_change(self._review)
        context.assignments.on_change(self._review)

    @property
    def client(self) -> JournalClient:
        """It has a broker's own rights."""
        if self._client is None:
            url = self.context.membership.member.url
            self._client = _Client(self.context.env, url, self.credentials)
        return self._client

    async def find(self, kind: Kind[C], name: str | bytes) -> C:
        """The coordinator of a name. Raises MovedError if that is another broker."""
        return await self.at(kind, log_for(kind.name, name))

    async def at(self, kind: Kind[C], log: str) -> C:
        """As `find`, given one of `logs_of` the kind."""
        assert self.kinds[log] is kind
        context, office = self.context, self._office(log)
        asked_at = context.env.monotonic()
        while office.term is None or not office.term.is_current:
            await self._make(log)
            journal = self.journal(log)
            await journal.reconciler.find_primary(open_if_closed=True)
            if office.term is not None and office.term.is_current:
                break
            if office.chore.error is not None and office.chore.failed_at > asked_at:
                raise office.chore.error.with_traceback(None)
            if not self._is_running:
                raise UnavailableError(f"broker {context.id!r} is stopping.")
            office.chore.wake()
            left = asked_at + _LONGEST_WAIT_SECONDS - context.env.monotonic()
            if not await journal.changed.wait(left):
                raise UnavailableError(f"the coordinator is still reading its log, {log}.")
        if self._is_draining:
            raise UnavailableError(f"broker {context.id!r} is stopping.")
        if office.term.uncommitted_bytes > MAX_UNCOMMITTED_BYTES:
            raise UnavailableError(f"requests arrive faster than {log} can record them.")
        office.term.keep_open()
        return cast(C, office.coordinator)

    async def is_used(self, log: str) -> bool:
        """Whether it may have any state. To ask does not make it."""
        if log not in self.context.epochs:
            await self.context.catch_up()
        return log in self.context.epochs

    async def give_up_on(self, lost: tuple[str, ...]) -> None:
        """An operator has reset a journal that only these brokers held. Logs go the same way."""
        for log in self.kinds:
            if (members := self.context.record(log).members) and set(members) <= set(lost):
                await self.client.reset_head(log)

    def start(self) -> None:
        self._is_running = True
        self.tick()

    def tick(self) -> None:
        for log in self.kinds:
            self._review(log)
        for office in self._offices.values():
            office.tick()

    def serving(self) -> list[Coordinator]:
        return [one.coordinator for one in self._offices.values() if one.coordinator is not None]

    @property
    def failing(self) -> int:
        """How many logs this broker is to lead, and cannot open or read."""
        return sum(one.chore.error is not None for one in self._offices.values())

    async def settle(self) -> None:
        """Give its coordinators a moment to do their duties."""
        deadline = self.context.env.monotonic() + _SETTLE_SECONDS
        while any(map(self._has_duties, self.kinds)) and self.context.env.monotonic() < deadline:
            await asyncio.sleep(_SETTLE_POLL_SECONDS)

    async def drain(self) -> None:
        """Finish what is decided, since there may be no successor, and log that it is done."""
        self._is_draining = True
        await self.settle()
        for office in list(self._offices.values()):
            if office.term is not None:
                with contextlib.suppress(NewsreelError):
                    await office.term.commit()

    async def close(self) -> None:
        self._is_running = False
        for office in list(self._offices.values()):
            await office.chore.stop()
        if self._client is not None:
            # Its appends under way are a successor's to finish.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0):
                    await self._client.close()

    def is_due(self, log: str) -> bool:
        """Whether this broker should be its coordinator now, though nobody may be asking."""
        context = self.context
        if not self._is_running or context.route(log)[:1] != (context.id,) or context.draining:
            return False
        return self._may_have_duties(log)

    def _has_duties(self, log: str) -> bool:
        office = self._offices.get(log)
        if office is not None and office.term is not None:
            return bool(office.term.machine.has_duties)
        is_ours = self.context.route(log)[:1] in ((), (self.context.id,))
        return is_ours and self._may_have_duties(log) and not (office and office.chore.error)

    def _may_have_duties(self, log: str) -> bool:
        record = self.context.record(log)
        # After a reset, its registers are not known.
        registers = record.append_state.registers
        return bool(record.members) or (bool(registers) and registers.get(DUTIES) != "no")

    def _review(self, log: str) -> None:
        if log in self.kinds and self.is_due(log) and (office := self._office(log)).chore.idle:
            office.chore.wake()

    def _office(self, log: str) -> "_Office":
        if log not in self._offices:
            self._offices[log] = _Office(self, log)
        return self._offices[log]

    async def _make(self, log: str) -> None:
        context = self.context
        context.require_readable(log)
        if await self.is_used(log):
            return
        # It would take an epoch record with no spec for a deleted journal's.
        older = sorted(name for name, row in context.members.items() if not row.value.coordinates)
        if older:
            raise UnavailableError(
                f"broker {older[0]!r} is of release 0.1.0, which has no coordinators for groups "
                "and for transactions across journals. Upgrade every broker first."
            )
        # The keyspace may have been lost, and its journals applied again with no `restore`.
        await restore_log(self.journal(log), context.settings.store)
        await context.writes.put(Put(context.epochs.key(log), envelope.encode(NEVER_OPENED)), 0)
        await context.catch_up()


class _Office:
    """One log's terms at this broker, one after another."""

    def __init__(self, coordinators: Coordinators, log: str) -> None:
        self.term: Term[Any] | None = None
        self.coordinator: Coordinator | None = None
        self._coordinators = coordinators
        self._log = log
        context = coordinators.context
        warn = functools.partial(context.warn, f"coordinate by {log}")
        self.chore = Chore(context.env, warn, self._serve, self._announce, 1.0)

    def tick(self) -> None:
        if self.term is not None and self.coordinator is not None and self.term.is_current:
            self.coordinator.tick()
            self.term.tick()

    def _announce(self) -> None:
        self._coordinators.journal(self._log).changed.fire()

    async def _serve(self) -> None:
        coordinators, kind = self._coordinators, self._coordinators.kinds[self._log]
        journal = coordinators.journal(self._log)
        while journal.primary is not None or coordinators.is_due(self._log):
            try:
                is_closed = not journal.record.members
                primary = await journal.reconciler.find_primary(open_if_closed=is_closed)
            except MovedError:
                return
            if primary is None:
                continue
            term = Term(journal, primary, coordinators.client, kind.machine())
            try:
                await term.replay(kind.entry)
                self.coordinator, self.term = kind.coordinator(term), term
                self.chore.error = None
                self._announce()
                while term.is_current:
                    await journal.changed.wait()
                term.check()
            except NewsreelError:
                # The end of an epoch is no fault.
                if journal.primary is primary:
                    raise
            finally:
                self.term = self.coordinator = None
                term.end(UnavailableError(f"{self._log} is changing brokers."))
