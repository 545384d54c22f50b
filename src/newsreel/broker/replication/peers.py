"""A broker's links to the others. It tells the cluster which of them it cannot reach."""

import asyncio
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from newsreel.broker.scheduling import Signal
from newsreel.cluster.membership import Member, Membership
from newsreel.model.errors import (
    InvalidInputError,
    NewsreelError,
    NotAllowedError,
    UnavailableError,
)
from newsreel.wire import messages as wire
from newsreel.wire.auth.credentials import Credentials
from newsreel.wire.errors import InDoubtError
from newsreel.wire.link import Link, LinkPool

log = logging.getLogger(__name__)

_LONGEST_TICK_SECONDS = 0.5
# A peer that hangs up has most likely died. Its lease should end first, or all would move twice.
_GRACE_TICKS = 2


@dataclass
class _Peer:
    member: Member
    link: Link | None = None
    # Why the last try to connect failed.
    error: UnavailableError | None = None
    # Why the last link ended, until there is another.
    loss: UnavailableError | None = None
    connecting: asyncio.Task[None] | None = None
    tried: Signal = field(default_factory=Signal)
    # Ticks, not seconds: a stall of our own loop must not count against the peer.
    silent_ticks: int = 0
    answered_ticks: int = 0
    unreachable: bool = False


class Peers:
    """A peer is unreachable after a lease of silence, until it has answered for a lease."""

    def __init__(
        self,
        membership: Membership,
        lease_seconds: float,
        credentials: Credentials,
        on_notice: Callable[[Link, Any], None],
    ) -> None:
        self.on_return: Callable[[], None] = lambda: None
        self._membership = membership
        self._pool = LinkPool(credentials, self._on_notice)
        self._pass_on = on_notice
        self._tick_seconds = min(lease_seconds / 6, _LONGEST_TICK_SECONDS)
        self._lease_ticks = math.ceil(lease_seconds / self._tick_seconds)
        self._peers: dict[str, _Peer] = {}
        membership.members.on_change(self._on_member_change)
        for name in membership.members:
            self._on_member_change(name)

    def failure(self, member: str) -> UnavailableError | None:
        """Why it is no use to call this member now. `on_return` is called when that may be over."""
        peer = self._peers.get(member)
        return None if peer is None else peer.error or peer.loss

    async def link_to(self, member: str) -> Link:
        peer = self._peers.get(member)
        if peer is None:
            cause = self._membership.members.unreadable.get(member) or "it has left the cluster."
            raise UnavailableError(f"cannot reach broker {member!r}: {cause}")
        if peer.error is None and (peer.link is None or peer.link.error is not None):
            # The try may hang for seconds after the peer is found unreachable.
            self._reconnect(peer, at_once=True)
            await peer.tried.wait()
        if peer.error is not None:
            raise peer.error.with_traceback(None)
        assert peer.link is not None
        try:
            await peer.link.refresh()
        except NewsreelError as error:
            raise self._explain(peer, error) from None
        return peer.link

    async def run(self) -> None:
        while True:
            await asyncio.sleep(self._tick_seconds)
            for peer in list(self._peers.values()):
                self._probe(peer)
            self._report()

    def _report(self) -> None:
        # Peers that fell silent together may be counted out a tick apart. Named alone, the first
        # would be blamed for what is this broker's own fault.
        if not any(peer.silent_ticks == self._lease_ticks - 1 for peer in self._peers.values()):
            lost = sorted(name for name, peer in self._peers.items() if peer.unreachable)
            self._membership.update(cannot_reach=tuple(lost))

    async def close(self) -> None:
        await self._pool.close()

    async def _connect(self, peer: _Peer) -> None:
        try:
            peer.link = await self._pool.get(peer.member.url)
        except NewsreelError as error:
            peer.error = self._explain(peer, error)
        else:
            if peer.error or peer.loss:
                peer.error = peer.loss = None
                self.on_return()
        peer.tried.fire()

    def _explain(self, peer: _Peer, error: NewsreelError) -> UnavailableError:
        if not isinstance(error, NotAllowedError | InvalidInputError):
            return UnavailableError(str(error))
        # As it is, it would tell a client that its own token is at fault.
        return UnavailableError(
            f"broker {self._membership.member.id!r} is refused by broker {peer.member.id!r}. "
            "Give all brokers the same keys, and certificates that the others trust. "
            f"The cause: {error}"
        )

    def _probe(self, peer: _Peer) -> None:
        link = peer.link if peer.link is not None and peer.link.error is None else None
        if peer.connecting is not None and peer.connecting.done():
            peer.connecting = None
        if link is None:
            self._reconnect(peer)
        if link is not None and link.was_heard():
            peer.silent_ticks, peer.answered_ticks = 0, peer.answered_ticks + 1
            peer.unreachable &= peer.answered_ticks < self._lease_ticks
        else:
            peer.silent_ticks, peer.answered_ticks = peer.silent_ticks + 1, 0
        if peer.silent_ticks == self._lease_ticks:
            silence = f"broker {peer.member.id!r} at {peer.member.url} has stopped answering."
            peer.unreachable, peer.error = True, peer.error or UnavailableError(silence)
            log.warning("%s", peer.error)
            peer.tried.fire()
            if link is not None:
                link.close(InDoubtError(silence))
        elif link is not None:
            link.send(wire.Ping())

    def _reconnect(self, peer: _Peer, *, at_once: bool = False) -> None:
        """Otherwise at most once a tick."""
        if peer.connecting is None or (at_once and peer.connecting.done()):
            peer.connecting = asyncio.create_task(self._connect(peer))

    def _on_notice(self, link: Link, notice: Any) -> None:
        if isinstance(notice, NewsreelError):
            for peer in self._peers.values():
                if peer.link is link:
                    # One try tells whether it is back, in place of one for each journal.
                    peer.loss = UnavailableError(str(notice))
                    self._reconnect(peer)
                    if peer.silent_ticks < _GRACE_TICKS:
                        peer.silent_ticks = -_GRACE_TICKS
        self._pass_on(link, notice)

    def _on_member_change(self, name: str) -> None:
        row, peer = self._membership.members.get(name), self._peers.get(name)
        if row is None or name == self._membership.member.id:
            self._peers.pop(name, None)
        elif peer is None or peer.member.process != row.value.process:
            self._peers[name] = _Peer(row.value)
