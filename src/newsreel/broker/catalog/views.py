"""Answers from this broker's copy of the keyspace: journals, brokers, routes and revisions."""

import bisect
import collections
import itertools
from collections.abc import Callable, Iterable, Sequence

from msgspec.msgpack import encode

from newsreel.broker.context import Context
from newsreel.broker.replication.stalls import Stalls
from newsreel.broker.scheduling import Signal, in_turns, turns
from newsreel.cluster.keyspace.mirror import Versioned
from newsreel.model.gaps import may_have_bytes
from newsreel.model.labels import TABLE
from newsreel.model.names import is_internal
from newsreel.model.selector import Selector, Term
from newsreel.model.spec import Flags, JournalSpec
from newsreel.model.table import TableRecord, tables_named
from newsreel.model.values import Broker, ClusterView, DeletedJournal, Journal, Location, Peer
from newsreel.wire.messages import LONG_POLL_SECONDS

# Less than a client's timeout, so that silence means a broker that is stuck.
_PAGE_BYTES = 1 << 20
_DELETED_PER_PAGE = 1000
_CLOSING_SECONDS = 2.0


class Views:
    """`names` is the catalog's own list, which that keeps current."""

    def __init__(self, context: Context, names: Sequence[str], stalls: Stalls) -> None:
        self._stalls = stalls
        self._context = context
        self._names = names
        self._specs_revision = 0
        self._specs_changed = Signal()
        self._epochs_changed = Signal()
        self._suspended: set[str] = set()
        context.specs.on_change(self._on_spec_change)
        context.epochs.on_change(self._on_epoch_change)

    async def page(self, selector: Selector, after: str) -> tuple[list[Journal], bool]:
        """One page, and whether more may follow."""
        specs, tables = self._context.specs, self._context.tables
        await self._context.catch_up_if_possible()
        page: list[Journal] = []
        size = 0
        await turns().wait()
        # As of one moment, so that the page shows all of an apply or none.
        rows, entries = specs.snapshot(), specs.entries.copy()
        records = tables.records.snapshot()
        by_name, by_table = _only(selector, "name"), _only(selector, "name", TABLE)
        lists_tables = Term(TABLE) in selector.include
        owners = _owners(row.value for row in records.values()) if specs.unreadable else {}
        shown: set[str] = set()
        async for name in in_turns(self._names[bisect.bisect_right(self._names, after) :]):
            row = rows.get(name)
            if (error := specs.unreadable.get(name)) is not None:
                known = JournalSpec(name, {TABLE: owners[name]} if name in owners else {})
                if (by_table if known.labels else by_name).selects(known):
                    # Left out, it would be a partition that a reader of its table never misses.
                    if not (lists_tables and known.labels):
                        raise error.with_traceback(None)
                    page.append(Journal(known, 0, problem=str(error)))
            if row is None:
                continue
            table = next((records[t].value for t in tables_named(row.value) if t in records), None)
            spec = row.value if table is None else tables.derive(row.value, table)
            if selector.selects(spec):
                if size > _PAGE_BYTES:
                    return page, True
                if lists_tables and (error := self._context.why_unreadable(name)) is not None:
                    page.append(Journal(spec, row.revision, problem=str(error)))
                    size += len(encode(page[-1]))
                    continue
                is_first = table is not None and table.name not in shown
                page.append(self._describe(row, spec, table if is_first else None))
                # What its table decides may be much more than its own key holds.
                size += len(entries[name].value) if spec is row.value else len(encode(spec))
                if table is not None and is_first:
                    shown.add(table.name)
                    size += len(encode(table))
        return page, False

    async def deleted(
        self, prefix: str, after: str, in_reach: Callable[[str], bool]
    ) -> tuple[list[DeletedJournal], bool]:
        """One page of those that were ever appended to, and whether more may follow."""
        context = self._context
        await context.catch_up()
        first = max(bisect.bisect_left(self._names, prefix), bisect.bisect(self._names, after))
        under = itertools.takewhile(lambda name: name.startswith(prefix), self._names[first:])
        names = [name async for name in in_turns(under) if name not in context.specs]
        await self.wait_until_closed(names)
        page: list[DeletedJournal] = []
        async for name in in_turns(names):
            if not in_reach(name):
                continue
            if len(page) == _DELETED_PER_PAGE:
                return page, True
            context.require_readable(name)
            record = context.record(name)
            if record.number:
                page.append(DeletedJournal(name, may_have_bytes(record), record.stores))
        return page, False

    async def wait_until_closed(self, deleted: Iterable[str]) -> None:
        """A deleted journal's end is recorded only when its epoch has closed, a moment later."""
        context = self._context
        deadline = context.env.monotonic() + _CLOSING_SECONDS
        async for name in in_turns(deleted):
            while context.record(name).members and (left := deadline - context.env.monotonic()) > 0:
                await self._epochs_changed.wait(left)

    async def describe(self, name: str, missing_ok: bool = False) -> Journal | None:
        context = self._context
        await (context.catch_up() if missing_ok else context.catch_up_if_possible())
        context.require_readable(name)
        if missing_ok and name not in context.specs:
            return None
        spec = await context.find_spec(name)
        return self._describe(context.specs[name], spec, context.tables.of(name))

    async def brokers(self) -> Sequence[Broker]:
        context = self._context
        await context.catch_up_if_possible()
        await turns().wait()
        routes = [context.route(name) for name in context.assignments if not is_internal(name)]
        primaries = collections.Counter(route[0] for route in routes if route)
        replicas = collections.Counter(member for route in routes for member in route)
        members = sorted((row.value for row in context.members.values()), key=lambda m: m.id)
        return [
            Broker(
                *(m.id, m.zone, m.host, m.url, m.draining),
                *(primaries[m.id], replicas[m.id], context.sickness(m.id)),
            )
            for m in members
        ]

    async def cluster(self, after: int | None) -> ClusterView:
        context = self._context
        if after is None or after > context.mirror.revision:
            await context.catch_up_if_possible()
        if after is not None and self._specs_revision <= after <= context.mirror.revision:
            await self._specs_changed.wait(LONG_POLL_SECONDS)
        revision = context.mirror.revision
        specs_revision = min(self._specs_revision, revision)
        return ClusterView(revision, specs_revision, self._peers(context.members))

    async def locate(self, name: str, revision: int) -> Location:
        context = self._context
        if revision > context.mirror.revision:
            await context.catch_up()
        spec = await context.find_spec(name)
        route = context.route(name)
        disks = {row.value.disk_id for row in context.members.values()}
        return Location(
            context.mirror.revision,
            self._peers(route),
            route[0] if route else "",
            spec.fragment.compression_codec,
            context.record(name).suspended,
            spec.flags != Flags.O_WRONLY,
            len(disks) >= context.size.fewest_replicas(spec),
        )

    def _describe(
        self, row: Versioned[JournalSpec], spec: JournalSpec, table: TableRecord | None
    ) -> Journal:
        context, name = self._context, spec.name
        context.require_readable(name)
        record = context.record(name)
        return Journal(
            spec,
            row.revision,
            context.route(name),
            context.resolve(spec.fragment.stores),
            record.suspended,
            record.gaps,
            row.create_revision,
            record.start if record.suspended else 0,
            self._stalls.reason(name),
            table,
        )

    def _peers(self, ids: Iterable[str]) -> tuple[Peer, ...]:
        rows = (self._context.members.get(one) for one in ids)
        return tuple(Peer(row.value.id, row.value.zone, row.value.url) for row in rows if row)

    def _on_spec_change(self, _: str) -> None:
        self._specs_revision = self._context.mirror.revision
        self._specs_changed.fire()

    def _on_epoch_change(self, name: str) -> None:
        self._epochs_changed.fire()
        if self._context.record(name).suspended != (name in self._suspended):
            self._suspended ^= {name}
            self._on_spec_change(name)


def _only(selector: Selector, *labels: str) -> Selector:
    """It matches the journals that `selector` could select, whatever their other labels."""
    include = tuple(term for term in selector.include if term.name in labels)
    exclude = tuple(term for term in selector.exclude if term.name in labels)
    return Selector(include, exclude)


def _owners(records: Iterable[TableRecord]) -> dict[str, str]:
    return {journal: record.name for record in records for journal in record.partitions}
