"""The console's first page: brokers, tables and journals, as far as a token may see them."""

import heapq
from collections.abc import Callable
from typing import Any

import msgspec

from newsreel.broker.context import Context
from newsreel.broker.scheduling import in_turns
from newsreel.broker.server.rights import Rights
from newsreel.gateway.console.heads import Heads
from newsreel.model.epoch import LOST
from newsreel.model.errors import InvalidInputError
from newsreel.model.labels import TABLE, Labels, values_of
from newsreel.model.selector import Selector, parse_selector
from newsreel.model.spec import Flags, JournalSpec
from newsreel.wire.auth.tokens import Capability, Claims

JOURNALS_PER_PAGE = 25
MAX_TABLES = 100
_TROUBLED = ("stalled", "failing", "unavailable")


class JournalRow(msgspec.Struct, gc=False):
    """`state` is active, idle, suspended or one of `_TROUBLED`. None is a figure not known."""

    name: str
    labels: Labels
    route: tuple[str, ...]
    state: str
    problem: str
    head: int | None = None
    written: int | None = None
    unstored: int | None = None
    rate: float | None = None


class Totals(msgspec.Struct):
    name: str = ""
    journals: int = 0
    troubled: int = 0
    written: int = 0
    unstored: int = 0
    rate: float = 0.0

    def add(self, row: JournalRow) -> None:
        self.journals += 1
        self.troubled += row.state in _TROUBLED
        self.written += row.written or 0
        self.unstored += row.unstored or 0
        self.rate += row.rate or 0


class BrokerRow(msgspec.Struct):
    """Its figures count only the journals that were chosen."""

    id: str
    zone: str
    host: str
    url: str
    state: str
    problem: str
    primaries: int = 0
    replicas: int = 0
    rate: float = 0.0


ORDERS: dict[str, Callable[[JournalRow], Any]] = {
    "name": lambda row: row.name,
    "state": lambda row: (row.state not in _TROUBLED, row.state, row.name),
    "written": lambda row: (-(row.written or 0), row.name),
    "unstored": lambda row: (-(row.unstored or 0), row.name),
    "rate": lambda row: (-(row.rate or 0), row.name),
}


def may_see_offsets(claims: Claims) -> bool:
    """The same rule as for asking a journal's head."""
    return claims.allows(Capability.READ | Capability.APPEND | Capability.APPLY)


def journal_row(context: Context, spec: JournalSpec, heads: Heads, offsets: bool) -> JournalRow:
    name, record = spec.name, context.record(spec.name)
    led = heads.journals.get(name)
    head: int | None = None
    if led is not None:
        state, head = "failing" if led.problem else "active", led.head
    elif record.members:
        state = "unavailable"
    else:
        state = "suspended" if record.suspended else "idle"
        mounted = spec.flags == Flags.O_RDONLY and context.is_mounted(name)
        head = None if mounted else record.start
    problem = led.problem if led else ""
    if stall := heads.stall_of(name):
        state, problem = "stalled", stall
    row = JournalRow(name, spec.labels, context.route(name), state, problem)
    if offsets and head is not None:
        row.head, row.written, row.unstored = head, head, led.unstored if led else 0
        if record.gaps:
            # Few of the offsets that `reset-head` skips were ever used.
            row.written = head - sum(g.end - g.begin for g in record.gaps if g.reason == LOST)
        row.rate = None if heads.rates is None else heads.rates.get(name, 0.0)
    return row


async def overview(
    context: Context, heads: Heads, claims: Claims, wanted: str, order: str, page: int
) -> dict[str, Any]:
    """`wanted` is a selector, or part of the name of a table or a journal."""
    offsets = may_see_offsets(claims)
    brokers = _brokers(context, heads)
    visible = Rights(context, claims).within(Selector())
    selector, refusal = _as_selector(wanted)
    part = wanted.casefold()
    rows: list[JournalRow] = []
    totals = Totals()
    tables: dict[str, Totals] = {}
    async for name in in_turns(list(context.specs)):
        if (spec := context.spec(name)) is None:
            continue
        if wanted and not (_is_named(spec, part) or (selector and selector.selects(spec))):
            continue
        if not (claims.unrestricted or visible.selects(spec)):
            continue
        row = journal_row(context, spec, heads, offsets)
        rows.append(row)
        totals.add(row)
        for table in values_of(row.labels, TABLE):
            if table not in tables:
                tables[table] = Totals(table)
            tables[table].add(row)
        _count_on_brokers(row, brokers)
    if refusal and not rows:
        raise refusal
    page = min(page, max(0, len(rows) - 1) // JOURNALS_PER_PAGE)
    first = page * JOURNALS_PER_PAGE
    return {
        "offsets": offsets,
        "rated": offsets and heads.rates is not None,
        "brokers": list(brokers.values()),
        "totals": totals,
        "tables": [tables[name] for name in heapq.nsmallest(MAX_TABLES, tables) if name],
        "table_count": len(tables.keys() - {""}),
        "journals": heapq.nsmallest(first + JOURNALS_PER_PAGE, rows, ORDERS[order])[first:],
        "page": page,
        "per_page": JOURNALS_PER_PAGE,
    }


def _as_selector(text: str) -> tuple[Selector | None, InvalidInputError | None]:
    try:
        return parse_selector(text), None
    except InvalidInputError as error:
        return None, error


def _is_named(spec: JournalSpec, part: str) -> bool:
    return any(part in name.casefold() for name in (spec.name, *values_of(spec.labels, TABLE)))


def _brokers(context: Context, heads: Heads) -> dict[str, BrokerRow]:
    found = {}
    for name in sorted(context.members):
        one = context.members[name].value
        state = "silent" if name in heads.silent else "draining" if one.draining else "serving"
        sick = context.sickness(name)
        found[name] = BrokerRow(name, one.zone, one.host, one.url, "sick" if sick else state, sick)
    return found


def _count_on_brokers(row: JournalRow, brokers: dict[str, BrokerRow]) -> None:
    for place, member in enumerate(row.route):
        if (broker := brokers.get(member)) is not None:
            broker.replicas += 1
            if place == 0:
                broker.primaries += 1
                broker.rate += row.rate or 0
