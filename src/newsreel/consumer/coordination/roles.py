"""What one process should do for one shard. Pure: every process draws the same conclusions.

The allocator says where a shard should be. It gets there only when the member there has a copy
that is up to date, so a move costs a moment, however large the state.
"""

import enum
import hashlib
from collections.abc import Collection, Sequence


class Duty(enum.Enum):
    NONE = enum.auto()
    STAND_BY = enum.auto()
    LEAD = enum.auto()


def duty(
    me: str,
    assigned: Sequence[str],
    holder: str | None,
    ready: Collection[str],
    leading: bool = False,
    stand_in: str | None = None,
) -> Duty:
    """`holder` has the claim. `ready` are the healthy standbys that have caught up.

    `leading` is whether this process is at work as the primary, with or without the claim. A
    `stand_in` leads in place of the assigned members, until the first of them is ready.
    """
    if holder is None and leading:
        holder = me
    if holder is None:
        # Whoever is up to date beats whoever was assigned, and need not wait for the allocator.
        heirs = [*(member for member in assigned if member in ready), *sorted(ready)]
        heirs += [stand_in] if stand_in else assigned
        if heirs and heirs[0] == me:
            return Duty.LEAD
        return Duty.STAND_BY if me in assigned or me in ready else Duty.NONE
    if holder == me and not (assigned and assigned[0] != me and assigned[0] in ready):
        return Duty.LEAD
    if me in assigned:
        return Duty.STAND_BY
    relieved = all(member == holder or member in ready for member in assigned)
    return Duty.STAND_BY if me in ready and not relieved else Duty.NONE


def choose_stand_in(
    shard: str, assigned: Sequence[str], giving_way: Collection[str], members: Collection[str]
) -> str | None:
    """Who should try a shard that all its assigned members fail at. Shards spread by their ids."""
    if not assigned or any(member not in giving_way for member in assigned):
        return None
    others = (member for member in members if member not in assigned)
    return min(
        others, key=lambda one: hashlib.sha256(f"{shard} {one}".encode()).digest(), default=None
    )
