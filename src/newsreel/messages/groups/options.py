"""The options of a subscription that is a group's member."""

import dataclasses

from newsreel.model.errors import InvalidInputError
from newsreel.model.groups import (
    LEASE_SECONDS,
    MAX_IDLE_SECONDS,
    MAX_LEASE_SECONDS,
    MIN_LEASE_SECONDS,
    check_group_name,
)


@dataclasses.dataclass(frozen=True)
class GroupOptions:
    name: str
    auto_commit: bool = True
    lease_seconds: float = LEASE_SECONDS
    max_idle_seconds: float = MAX_IDLE_SECONDS

    def __post_init__(self) -> None:
        check_group_name(self.name)
        if not isinstance(self.auto_commit, bool):
            raise InvalidInputError(f"auto_commit is {self.auto_commit!r}. Give True or False.")
        lease, idle = self.lease_seconds, self.max_idle_seconds
        if not (isinstance(lease, int | float) and MIN_LEASE_SECONDS <= lease <= MAX_LEASE_SECONDS):
            raise InvalidInputError(
                f"lease_seconds is {lease!r}. Give {MIN_LEASE_SECONDS:g} to {MAX_LEASE_SECONDS:g}."
            )
        if not (isinstance(idle, int | float) and idle > 0):
            raise InvalidInputError(f"max_idle_seconds is {idle!r}. Give more than 0.")


def group_options(
    group: str | None, auto_commit: bool, lease_seconds: float, max_idle_seconds: float
) -> GroupOptions | None:
    if group is not None:
        return GroupOptions(group, auto_commit, lease_seconds, max_idle_seconds)
    if (auto_commit, lease_seconds, max_idle_seconds) != (True, LEASE_SECONDS, MAX_IDLE_SECONDS):
        raise InvalidInputError(
            "auto_commit, lease_seconds and max_idle_seconds are for groups. Name one with `group`."
        )
    return None


def not_in_a_group() -> InvalidInputError:
    return InvalidInputError(
        "only a group has progress to commit. Subscribe with `group`, or save position() yourself."
    )
