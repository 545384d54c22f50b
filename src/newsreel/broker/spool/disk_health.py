"""Tells the cluster while a broker's disk is full, failing or stuck, so that its journals move."""

import asyncio
import contextlib
import logging

from newsreel.broker.spool.disk import Disk
from newsreel.broker.spool.group_commit import GroupCommit
from newsreel.cluster.membership import Member, Membership
from newsreel.model.errors import DiskError, NewsreelError, UnavailableError

log = logging.getLogger(__name__)

# A disk that cannot take this much is full. A larger append that does not fit is only refused.
PROBE_BYTES = 8 << 20
_PROBE_NAME = "probe"
_TICK_SECONDS = 0.5
_LONGEST_SYNC_SECONDS = 30.0
_SLOWEST_BYTES_PER_SECOND = 2 << 20
# Moving its journals away frees a disk, and they would only fill it again. So each relapse
# doubles the time for which the broker stays out.
_SHORTEST_REST_SECONDS = 1.0
_LONGEST_REST_SECONDS = 60.0


class DiskHealth:
    def __init__(self, membership: Membership, commits: GroupCommit, lease_seconds: float) -> None:
        self._membership = membership
        self._commits = commits
        self._env = commits.log.env
        self._longest_sync_seconds = min(lease_seconds, _LONGEST_SYNC_SECONDS)
        self._rest_seconds = _SHORTEST_REST_SECONDS
        self._failed_at = self._recovered_at = float("-inf")

    def failed(self, error: OSError, size: int = 0) -> NewsreelError:
        """The error for a caller, who wanted `size` bytes of room if that is known."""
        cause = self._explain(error.strerror or str(error))
        if size > PROBE_BYTES:
            return DiskError(cause)
        self._fall_sick(cause)
        if any(not one.fault for one in self._others()):
            return UnavailableError(f"{cause} Its journals are moving to other brokers.")
        return DiskError(cause)

    async def run(self) -> None:
        commits, ticks, last_round = self._commits, 0, 0
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            # Ticks, not seconds: a stall of our own loop must not count against the disk.
            size = commits.busy_bytes
            ticks = ticks + 1 if size is not None and commits.round == last_round else 0
            last_round = commits.round
            allowed = self._longest_sync_seconds + (size or 0) // _SLOWEST_BYTES_PER_SECOND
            if ticks * _TICK_SECONDS < allowed:
                if self._membership.member.fault:
                    await self._recover()
            # With one out already, load is the likelier cause, and more moves would add to it.
            elif self._membership.member.fault or not any(one.fault for one in self._others()):
                self._fall_sick(self._explain("a sync does not end"))

    def _others(self) -> list[Member]:
        members, me = self._membership.members.values(), self._membership.member
        return [row.value for row in members if row.value.disk_id != me.disk_id]

    def _explain(self, cause: str) -> str:
        return (
            f"broker {self._membership.member.id!r} cannot write to its data folder: {cause}. "
            "Free space on that disk, or repair it; appends then resume by themselves."
        )

    def _fall_sick(self, cause: str) -> None:
        self._failed_at = now = self._env.monotonic()
        if not self._membership.member.fault:
            log.error("%s", cause)
            relapsed = now - self._recovered_at < _LONGEST_REST_SECONDS
            doubled = min(2 * self._rest_seconds, _LONGEST_REST_SECONDS)
            self._rest_seconds = doubled if relapsed else _SHORTEST_REST_SECONDS
            self._membership.update(fault=cause)

    async def _recover(self) -> None:
        failed_at = self._failed_at
        if self._env.monotonic() - failed_at < self._rest_seconds:
            return
        try:
            await asyncio.get_running_loop().run_in_executor(None, _probe, self._commits.log.disk)
        except OSError:
            self._commits.give_back_room()
            return
        if self._failed_at == failed_at:
            log.info("The data folder takes writes again.")
            self._recovered_at = self._env.monotonic()
            self._membership.update(fault="")


def _probe(disk: Disk) -> None:
    try:
        with contextlib.closing(disk.open(_PROBE_NAME)) as file:
            file.resize(PROBE_BYTES)
            file.write(0, b"probe")
            file.sync()
    finally:
        disk.remove(_PROBE_NAME)
