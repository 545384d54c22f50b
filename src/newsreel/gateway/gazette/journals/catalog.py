"""The Journal service's calls on specs: List and Apply."""

import asyncio
import collections
from typing import Any

from newsreel.broker.scheduling import in_turns
from newsreel.client.watcher import Watcher
from newsreel.gateway.client import DoorClient
from newsreel.gateway.doors import Caller, Doors
from newsreel.gateway.gazette.journals.specs import spec_from, spec_message
from newsreel.gateway.gazette.messages import Message, enum_name, protocol
from newsreel.gateway.gazette.routes import ProcessId, make_route
from newsreel.gateway.gazette.transport.calls import Call, converted, first_request
from newsreel.gateway.gazette.values import header_message, route_message, selector_from
from newsreel.model.errors import (
    ConflictError,
    ForbiddenError,
    InvalidInputError,
    UnauthenticatedError,
)
from newsreel.model.selector import Selector, Term
from newsreel.model.spec import Change
from newsreel.model.values import ClusterView, Journal
from newsreel.wire.auth.tokens import Capability

ANY_REVISION = -1

_JOURNALS_PER_FRAME = 25
_LOOKUPS_AT_ONCE = 64
# Changes come in bursts, and each snapshot is a whole listing.
_SETTLE_SECONDS = 0.03
_APPLY_TRIES = 16


async def list_journals(doors: Doors, me: ProcessId, call: Call) -> None:
    watching = False
    try:
        async with doors.enter(call.authorization, Capability.LIST) as caller:
            request = await first_request(call)
            watching = request.watch
            await _list(caller.client, me, request, call)
    except UnauthenticatedError:
        # A watch ends cleanly with its token, and the client opens it again.
        if not watching:
            raise


def _journal_selector(message: Message) -> Selector:
    """In a listing, the label `prefix` stands for the start of the name."""

    def resolved(terms: tuple[Term, ...]) -> tuple[Term, ...]:
        return tuple(Term("name", t.value, True) if t.name == "prefix" else t for t in terms)

    selector = selector_from(message)
    return Selector(resolved(selector.include), resolved(selector.exclude))


async def _list(client: DoorClient, me: ProcessId, request: Message, call: Call) -> None:
    selector = await converted(request.ByteSize(), _journal_selector, request.selector)
    # The client insists that each snapshot's revision is above the last that it has seen.
    seen, shown = request.watch_resume.etcd.revision, None
    watcher = Watcher(client)
    view = await watcher.wait(0)
    while True:
        if view is not None and view.revision > seen:
            journals = await client.selected(selector)
            # A table's record changes its partitions' labels, and leaves their revisions.
            state = [(one.name, one.revision, one.suspended, one.spec.labels) for one in journals]
            if state != shown:
                seen, shown = view.revision, state
                await _send_snapshot(me, view, journals, call)
                if not request.watch:
                    return
                await call.send(protocol.ListResponse())
        view = await watcher.wait(_SETTLE_SECONDS)


async def _send_snapshot(
    me: ProcessId, view: ClusterView, journals: list[Journal], call: Call
) -> None:
    brokers = {broker.id: broker for broker in view.brokers}
    frame = protocol.ListResponse(header=header_message(me, view.revision))
    async for journal in in_turns(journals):
        if len(frame.journals) == _JOURNALS_PER_FRAME:
            await call.send(frame)
            frame = protocol.ListResponse()
        live = [brokers[id] for id in journal.route if id in brokers]
        frame.journals.add(
            spec=spec_message(journal),
            mod_revision=journal.revision,
            route=route_message(make_route(live, next(iter(journal.route), ""))),
            create_revision=journal.created_revision,
        )
    await call.send(frame)


async def apply(doors: Doors, me: ProcessId, call: Call) -> None:
    async with doors.enter(call.authorization, Capability.APPLY) as caller:
        request = await first_request(call)
        names = await converted(request.ByteSize(), changed_names, request, "name")
        status = "ETCD_TRANSACTION_FAILED"
        # Each change is made against the spec just read, so even an unchecked one can conflict.
        for _ in range(_APPLY_TRIES):
            changes = await _plan(caller, request, names)
            if changes is None:
                break
            try:
                await caller.client.apply(*changes)
            except ConflictError:
                continue
            status = "OK"
            break
        header = header_message(me, await caller.client.revision())
        await call.send(protocol.ApplyResponse(status=status, header=header))


def changed_names(request: Message, key: str) -> list[str]:
    """The journals or shards of an ApplyRequest, whose form it checks. `key` is a spec's name."""
    names = []
    for change in request.changes:
        if change.HasField("upsert") == bool(change.delete):
            raise InvalidInputError("a change has either `upsert` or `delete`. Give one of them.")
        name = change.delete or getattr(change.upsert, key)
        expected = change.expect_mod_revision
        if expected < ANY_REVISION or (change.delete and not expected):
            raise InvalidInputError(
                f"{name[:512]!r} cannot be expected at revision {expected}. Give the listed one, "
                "-1 for any, or 0 to create it."
            )
        names.append(name)
    for name, count in collections.Counter(names).items():
        if count > 1:
            raise InvalidInputError(f"{name[:512]!r} is changed {count} times. Keep one change.")
    return names


async def _plan(caller: Caller, request: Message, names: list[str]) -> list[Change] | None:
    """None if a journal is not at the revision that its change expects."""
    found: list[Journal | None] = []
    for first in range(0, len(names), _LOOKUPS_AT_ONCE):
        part = names[first : first + _LOOKUPS_AT_ONCE]
        found += await asyncio.gather(*map(caller.client.find, part))
    changes, as_expected = [], True
    async for name, asked, current in in_turns(zip(names, request.changes, found, strict=True)):
        spec = None
        if not asked.delete:
            spec = await converted(asked.ByteSize(), spec_from, asked.upsert, current)
        labels: dict[str, Any] = spec.labels if spec else current.spec.labels if current else {}
        if not caller.claims.covers(labels | {"name": name}):
            raise ForbiddenError(f"{name!r} is beyond the token's selector. Use a wider token.")
        revision = current.revision if current else 0
        as_expected &= asked.expect_mod_revision in (ANY_REVISION, revision)
        if spec or current:
            suspend = asked.upsert.suspend
            emptied = enum_name(suspend, "level") == "FULL"
            changes.append(Change(name, spec, revision, suspend.offset, emptied))
    return changes if as_expected else None
