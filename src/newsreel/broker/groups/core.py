"""The decisions about groups: who is a member, who reads what, and which commits count.

Events come with their time, and decisions leave as entries, which must be in the log before anyone
is answered. A grant's id fences its holder: only the present one can commit or release.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Mapping

from msgspec.structs import replace

from newsreel.broker.groups import state
from newsreel.broker.groups.assignment import assign
from newsreel.broker.groups.state import AnyEntry, Group, Groups, Member
from newsreel.model.errors import ConflictError, LimitExceededError
from newsreel.model.groups import (
    MAX_MEMBERS,
    MAX_PARTITION_NAME_BYTES,
    MAX_PARTITIONS,
    MAX_SELECTOR_BYTES,
    Grant,
    Heartbeat,
    Interest,
    Outline,
    Progress,
    Report,
    Standing,
    no_group,
)

# Members, partitions, and partitions again for each member that would read them.
MAX_SIZE = 250_000

Reach = Callable[[str], bool]


@dataclasses.dataclass
class _Plan:
    """What follows from a group's members and their interests. It is not logged."""

    targets: dict[str, str]
    shares: Mapping[str, list[str]]
    unstarted: Mapping[str, list[str]]
    cuts: dict[str, int] | None = None


class Core:
    """It takes over `groups` at the time `now`. `record` applies an entry to them, and logs it."""

    def __init__(self, groups: Groups, record: Callable[[AnyEntry], object], now: float) -> None:
        self._groups = groups
        self._decide = record
        self._plans: dict[str, _Plan] = {}
        # The last coordinator may have renewed any lease a moment ago.
        for group in groups.groups.values():
            for member in group.members.values():
                member.expires = now + member.lease

    def tick(self, now: float) -> None:
        for group in list(self._groups.groups.values()):
            self._expire(group, now)

    def heartbeat(self, name: str, beat: Heartbeat, now: float) -> Standing:
        self._expire(self._groups.get(name), now)
        group = self._groups.get(name)
        known = group.members.get(beat.member)
        if beat.leave:
            if known is not None:
                self._remove(group, beat.member)
            return Standing()
        if beat.interest and beat.interest.version > (known.interest.version if known else 0):
            self._check_room(group, beat.member, beat.interest)
            self._change(state.Joined(name, beat.member, beat.name, beat.lease, beat.interest))
            group = self._groups.get(name)
        elif known is None:
            return Standing()
        member = group.members[beat.member]
        member.expires = now + member.lease
        if member.is_stalled != beat.is_stalled:
            member.is_stalled = beat.is_stalled
            self._plans.pop(name, None)
        self._take_reports(group, beat.member, beat.reports)
        self._start(group, member, beat.starts)
        return self._standing(group, beat)

    def rewind(self, name: str, request: str, places: Mapping[str, Progress], reach: Reach) -> None:
        """Owners keep their partitions, under new grants, so none is ever read by two."""
        group = self._groups.get(name)
        if not any(map(reach, group.partitions)):
            raise no_group(name)
        if group.last_rewind == request:
            return
        self._check_partitions(group, places)
        self._change(state.Progressed(name, dict(places)))
        self._decide(state.Rewound(name, request))
        owned = collections.defaultdict(list)
        for journal in places:
            if owner := group.partitions[journal].owner:
                owned[owner].append(journal)
        for owner, journals in owned.items():
            self._grant(group, journals, owner)

    def delete(self, name: str, reach: Reach) -> None:
        """Forget the progress that is within reach."""
        group = self._groups.get(name)
        journals = list(filter(reach, group.partitions))
        if readers := _readers(group, journals):
            raise ConflictError(
                f"group {name!r} has {len(readers)} live member(s), such as {readers[0]}. Stop "
                "them first. One that was killed counts as live until its lease ends."
            )
        if journals:
            self._change(state.Deleted(name, journals))

    def forget(self, name: str, is_gone: Reach) -> None:
        """Drop the progress in journals that are gone for good, or it would fill the group."""
        group = self._groups.get(name)
        needed = set(group.selectors.values())
        free = (key for key, one in group.partitions.items() if not one.owner and key not in needed)
        if journals := list(filter(is_gone, free)):
            self._change(state.Deleted(name, journals))

    def outline(self, name: str, reach: Reach) -> Outline | None:
        """As much of a group as is about the journals within reach."""
        group = self._groups.get(name)
        partitions = {journal: one for journal, one in group.partitions.items() if reach(journal)}
        if not partitions:
            return None
        return Outline(
            name,
            _readers(group, partitions),
            {journal: one.progress for journal, one in partitions.items()},
            {key: group.members[one.owner].name for key, one in partitions.items() if one.owner},
        )

    def _change(self, entry: AnyEntry) -> None:
        """For what may change who should read what."""
        self._plans.pop(entry.group, None)
        self._decide(entry)

    def _expire(self, group: Group, now: float) -> None:
        for id in [id for id, member in group.members.items() if member.expires < now]:
            self._remove(group, id)

    def _remove(self, group: Group, id: str) -> None:
        self._change(state.Left(group.name, id))

    def _grant(self, group: Group, journals: list[str], id: str) -> None:
        if journals:
            self._decide(
                state.Granted(group.name, journals, id, self._groups.generation + 1 if id else 0)
            )
            self._forget_cuts(group)

    def _forget_cuts(self, group: Group) -> None:
        if plan := self._plans.get(group.name):
            plan.cuts = None

    def _holds(self, group: Group, id: str, journal: str, grant: int) -> bool:
        partition = group.partitions.get(journal)
        return partition is not None and (partition.owner, partition.grant) == (id, grant)

    def _take_reports(self, group: Group, id: str, reports: Mapping[str, Report]) -> None:
        commits, released = {}, []
        for journal, report in reports.items():
            if not self._holds(group, id, journal, report.grant):
                continue
            partition = group.partitions[journal]
            old = partition.progress
            partition.seen = max(partition.seen, report.seen)
            if report.cut > max(partition.cut, old.cut):
                partition.cut = report.cut
                self._forget_cuts(group)
            cut = report.cut if report.done >= report.seen else 0
            if report.done > old.number or cut > old.cut:
                commits[journal] = replace(
                    old, number=max(report.done, old.number), cut=max(cut, old.cut)
                )
            if report.release:
                released.append(journal)
        if commits:
            self._decide(state.Progressed(group.name, commits))
        self._grant(group, released, "")

    def _start(self, group: Group, member: Member, starts: Mapping[str, Progress]) -> None:
        """The first to say where a journal starts decides.

        A journal's numbers go on when its table is made again, and if it still has records that
        were done, they are the same ones. So progress never falls here either.
        """
        fixed = {}
        for journal, start in starts.items():
            if member.interest.journals.get(journal) != start.table:
                continue
            if (known := group.partitions.get(journal)) is None:
                fixed[journal] = start
            elif known.progress.table != start.table and not known.owner:
                number = max(start.number, known.progress.number)
                fixed[journal] = replace(start, number=number)
        if fixed:
            self._check_partitions(group, fixed)
            self._change(state.Progressed(group.name, fixed))

    def _standing(self, group: Group, beat: Heartbeat) -> Standing:
        id, partitions, plan = beat.member, group.partitions, self._plan(group)
        member, share = group.members[id], plan.shares.get(id, [])
        interest, unstarted = member.interest, plan.unstarted.get(id, [])
        # Only a member that asks is given any, so a dead one is given nothing to sit on.
        self._grant(group, [journal for journal in share if not partitions[journal].owner], id)
        if not unstarted and interest.journals and interest.selector not in group.selectors:
            self._decide(state.Started(group.name, interest.selector, min(interest.journals)))
        held = ((journal, partitions[journal]) for journal in member.held)
        grants = {
            journal: Grant(one.grant, one.progress, plan.targets.get(journal) != id)
            for journal, one in held
        }
        own, cuts = _least_cuts(group, grants), self._cuts(group, plan)
        watched = interest.journals.keys() - set(unstarted) if beat.watch else ()
        return Standing(
            version=interest.version,
            grants=grants,
            unstarted=unstarted,
            cuts={table: cuts[table] for table in own if table in cuts},
            seen={
                journal: max(partitions[journal].seen, partitions[journal].progress.number)
                for journal in sorted(watched)
            },
            is_settling=any(journal not in grants for journal in share)
            or any(cut > cuts.get(table, cut) for table, cut in own.items()),
        )

    def _plan(self, group: Group) -> _Plan:
        if (plan := self._plans.get(group.name)) is not None:
            return plan
        ready: dict[str, list[str]] = collections.defaultdict(list)
        stalled, unstarted, shares = ready.copy(), ready.copy(), ready.copy()
        for id, member in group.members.items():
            for journal, table in member.interest.journals.items():
                known = group.partitions.get(journal)
                if known is None or known.progress.table != table:
                    unstarted[id].append(journal)
                else:
                    (stalled if member.is_stalled else ready)[journal].append(id)
        owners = {journal: one.owner for journal, one in group.partitions.items()}
        targets = assign(stalled | ready, owners)
        for journal, id in targets.items():
            shares[id].append(journal)
        plan = self._plans[group.name] = _Plan(targets, shares, unstarted)
        return plan

    def _cuts(self, group: Group, plan: _Plan) -> dict[str, int]:
        """A partition that no member would read holds up nobody."""
        if plan.cuts is None:
            plan.cuts = _least_cuts(group, plan.targets)
        return plan.cuts

    def _check_room(self, group: Group, id: str, interest: Interest) -> None:
        if id not in group.members and len(group.members) >= MAX_MEMBERS:
            raise LimitExceededError(
                f"group {group.name!r} has {MAX_MEMBERS:,} members, which is the most. Run fewer."
            )
        if len(interest.selector) > MAX_SELECTOR_BYTES:
            raise LimitExceededError(
                f"a group's selector takes at most {MAX_SELECTOR_BYTES >> 20} MiB. Choose the "
                "journals by a label or a prefix that they share."
            )
        self._check_partitions(group, interest.journals, group.growth(id, interest))

    def _check_partitions(self, group: Group, journals: Iterable[str], growth: int = 0) -> None:
        names = {*group.partitions, *journals}
        if len(names) > MAX_PARTITIONS or len("".join(names).encode()) > MAX_PARTITION_NAME_BYTES:
            raise LimitExceededError(
                f"group {group.name!r} would have more than {MAX_PARTITIONS:,} partitions, or more "
                f"than {MAX_PARTITION_NAME_BYTES >> 20} MiB of their names. Select fewer, and give "
                "the others a group of their own."
            )
        added = len(names) - len(group.partitions)
        if added + growth > 0 and self._groups.size + added + growth > MAX_SIZE:
            raise LimitExceededError(
                f"the coordinator of group {group.name!r} is full. Delete the groups that are no "
                "longer used, or give the members of large ones narrower selectors."
            )


def _least_cuts(group: Group, journals: Iterable[str]) -> dict[str, int]:
    """By table's id, the last cut that all these have reached."""
    cuts: dict[str, int] = {}
    for partition in map(group.partitions.__getitem__, journals):
        table, cut = partition.progress.table, max(partition.cut, partition.progress.cut)
        cuts[table] = min(cut, cuts.get(table, cut))
    return cuts


def _readers(group: Group, journals: Iterable[str]) -> list[str]:
    chosen = set(journals)
    return sorted(
        member.name
        for member in group.members.values()
        if not (chosen.isdisjoint(member.interest.journals) and chosen.isdisjoint(member.held))
    )
