"""Takes groups' calls to the core, within the caller's rights, and answers once they are logged."""

import functools
from collections.abc import Iterable, Mapping

import msgspec
from msgspec.structs import replace

from newsreel.broker.context import Context
from newsreel.broker.coordination.coordinators import Coordinators, Kind
from newsreel.broker.coordination.term import Term
from newsreel.broker.groups.choices import choice_of, chosen
from newsreel.broker.groups.core import Core, Reach
from newsreel.broker.groups.state import AnyEntry, Groups
from newsreel.broker.scheduling import in_turns
from newsreel.broker.server.rights import Rights
from newsreel.model.coordination import log_for, logs_of
from newsreel.model.errors import ConflictError, GroupNotFoundError, TableChangedError
from newsreel.model.gaps import may_have_bytes
from newsreel.model.groups import (
    KIND,
    MAX_PARTITIONS,
    Heartbeat,
    Outline,
    Progress,
    Report,
    Standing,
    check_group_name,
    no_group,
)
from newsreel.wire import messages as wire

_PAGE_BYTES = 1 << 20


class GroupCoordinator:
    def __init__(self, term: Term[Groups]) -> None:
        self.term = term
        self.core = Core(term.machine, term.record, term.env.monotonic())

    def tick(self) -> None:
        self.core.tick(self.term.env.monotonic())


GROUPS = Kind(KIND, AnyEntry, Groups, GroupCoordinator)


async def answer_for_groups(
    coordinators: Coordinators,
    rights: Rights,
    call: wire.GroupHeartbeat | wire.ListGroups | wire.RewindGroup | wire.DeleteGroup,
) -> object:
    """To a caller, a group is only as much of it as is about journals that it may read."""
    context = coordinators.context

    def reach(journal: str) -> bool:
        if journal in context.specs:
            return rights.reaches(journal, wire.Read)
        return rights.reaches_deleted(journal)

    if isinstance(call, wire.ListGroups):
        return await _page(coordinators, reach, call)
    check_group_name(call.group)
    if isinstance(call, wire.GroupHeartbeat):
        beat = await _within(context, rights, reach, call.beat)
        return await _heartbeat(coordinators, call.group, beat)
    await _change(coordinators, rights, reach, call)
    return None


async def _heartbeat(coordinators: Coordinators, name: str, beat: Heartbeat) -> Standing:
    context = coordinators.context
    if beat.starts:
        await context.catch_up()
    coordinator = await coordinators.find(GROUPS, name)
    core, term = coordinator.core, coordinator.term
    if beat.starts:
        core.forget(name, functools.partial(_is_erased, context))
    standing = core.heartbeat(name, beat, term.env.monotonic())
    if standing.unstarted:
        new = await chosen(context, term.machine.get(name).selectors, standing.unstarted)
        standing = replace(standing, new=sorted(new))
    # A lease that a deposed coordinator renewed could outlast the one that its successor knows.
    await term.confirm()
    return standing


async def _change(
    coordinators: Coordinators,
    rights: Rights,
    reach: Reach,
    call: wire.RewindGroup | wire.DeleteGroup,
) -> None:
    context = coordinators.context
    if not await coordinators.is_used(log_for(KIND, call.group)):
        raise no_group(call.group)
    if isinstance(call, wire.RewindGroup):
        await _check_places(context, rights, call.places)
    coordinator = await coordinators.find(GROUPS, call.group)
    core, term = coordinator.core, coordinator.term
    try:
        if isinstance(call, wire.RewindGroup):
            core.rewind(call.group, call.request, call.places, reach)
        else:
            for journal in filter(reach, term.machine.get(call.group).partitions):
                if journal in context.specs and not rights.reaches(journal, wire.DeleteGroup):
                    raise rights.refusal(journal)
            coordinator.tick()
            core.delete(call.group, reach)
    except (ConflictError, GroupNotFoundError):
        await term.confirm()
        raise
    await term.confirm()


async def _page(
    coordinators: Coordinators, reach: Reach, call: wire.ListGroups
) -> tuple[list[Outline], bool]:
    context, log = coordinators.context, logs_of(KIND)[call.log]
    if not await coordinators.is_used(log):
        return [], False
    await context.catch_up_if_possible()
    coordinator = await coordinators.at(GROUPS, log)
    coordinator.tick()
    groups, journals = coordinator.term.machine, list(context.specs)
    names = [call.group] if call.group else sorted(one for one in groups.groups if one > call.after)
    # Many groups have the same selectors.
    matches: dict[tuple[str, ...], set[str]] = {}
    page: list[Outline] = []
    size = 0
    async for name in in_turns(names):
        if outline := coordinator.core.outline(name, reach):
            if (choices := tuple(groups.get(name).selectors)) not in matches:
                matches[choices] = await chosen(context, choices, journals)
            new = sorted(filter(reach, matches[choices] - outline.progress.keys()))
            page.append(replace(outline, new=new[: MAX_PARTITIONS - len(outline.progress)]))
            if (size := size + len(msgspec.msgpack.encode(page[-1]))) > _PAGE_BYTES:
                break
    await coordinator.term.confirm()
    return page, size > _PAGE_BYTES and not call.group


async def _within(context: Context, rights: Rights, reach: Reach, beat: Heartbeat) -> Heartbeat:
    """A journal that is out of reach is left out, as one that was deleted a moment ago must be."""
    interest = beat.interest
    if interest is not None:
        await _catch_up_with(context, interest.journals.items())
        wanted = {journal: table for journal, table in interest.journals.items() if reach(journal)}
        interest = replace(interest, selector=choice_of(interest.selector, rights), journals=wanted)
    await _catch_up_with(context, ((journal, one.table) for journal, one in beat.starts.items()))
    starts = {
        journal: start
        for journal, start in beat.starts.items()
        if reach(journal) and _is_current(context, journal, start.table)
    }
    reports = {
        journal: Report(report.grant, 0, 0, release=True)
        if journal in context.specs and not reach(journal)
        else report
        for journal, report in beat.reports.items()
    }
    return replace(beat, interest=interest, starts=starts, reports=reports)


async def _check_places(context: Context, rights: Rights, places: Mapping[str, Progress]) -> None:
    await _catch_up_with(context, ((journal, one.table) for journal, one in places.items()))
    for journal, place in places.items():
        await rights.find(journal, wire.RewindGroup)
        if not _is_current(context, journal, place.table):
            raise TableChangedError(
                f"{journal!r} was deleted, or has changed tables, just now. Rewind again.",
                journal=journal,
            )


async def _catch_up_with(context: Context, journals: Iterable[tuple[str, str]]) -> None:
    if not all(_is_current(context, journal, table) for journal, table in journals):
        await context.catch_up_if_possible()


def _is_current(context: Context, journal: str, table: str) -> bool:
    record = context.tables.of(journal)
    return journal in context.specs and table == (record.id if record else "")


def _is_erased(context: Context, journal: str) -> bool:
    is_deleted = journal not in context.specs and context.is_readable(journal)
    return is_deleted and not may_have_bytes(context.record(journal))
