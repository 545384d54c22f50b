"""A group's subscription for ordinary Python code."""

import contextlib
import signal
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Iterator
from typing import Any

from newsreel.client.blocking import BlockingJournalClient, inner
from newsreel.messages.blocking import Subscription
from newsreel.messages.groups.member import Member, no_position
from newsreel.messages.groups.options import GroupOptions
from newsreel.messages.options import SubscribeOptions
from newsreel.messages.position import Position
from newsreel.messages.subscribe.blocks import Message
from newsreel.messages.subscribe.feed import Ports
from newsreel.messages.subscribe.poller import END
from newsreel.messages.subscribe.reader import WAIT
from newsreel.model.errors import ClosedError


class GroupSubscription(Subscription):
    def __init__(
        self,
        client: BlockingJournalClient,
        selector: str,
        options: SubscribeOptions,
        group: GroupOptions,
    ) -> None:
        self._client = client
        self._thread = thread = inner(client).thread
        self._arrived = threading.Event()
        ports = Ports(inner(client).aio, thread.call_soon, self._arrived.set, options.skip_gaps)
        self._member = Member(ports, selector, options, group)
        self._poller = self._member.poller
        self._taker = threading.current_thread()
        weakref.finalize(self, self._member.abandon)
        thread.wait(self._member.open)

    def __exit__(self, *exception: object) -> None:
        if exception[0] is None:
            self._close_unless_in_use(is_clean=True)
        else:
            self._close(is_clean=False)

    def __iter__(self) -> Iterator[Message]:
        return self

    def __next__(self) -> Message:
        self._taker = threading.current_thread()
        message: Message = self._member.next_at_hand() or self._next_batch(singly=True)
        if message is END:
            raise StopIteration
        return message

    def commit(self) -> None:
        self._member.finish()
        self._thread.wait(self._member.commit)

    def position(self) -> Position:
        raise no_position()

    def close(self) -> None:
        self._close_unless_in_use(is_clean=sys.exception() is None)

    def _close_unless_in_use(self, is_clean: bool) -> None:
        """Only the thread that has a message can say that it is done. Its next ask then closes."""
        self._member.stop()
        taker = self._taker
        # Nothing says whether an exception ended a thread. At exit, the main one has ended too.
        if not (taker.is_alive() and self._member.has_one_in_hand):
            self._close(is_clean=False)
        elif taker is threading.current_thread() and not _is_handling_a_signal():
            self._close(is_clean)

    def _close(self, is_clean: bool) -> None:
        self._member.stop()
        if is_clean:
            self._member.finish(only_if_automatic=True)
        # A client leaves its groups as it closes.
        with contextlib.suppress(ClosedError):
            self._thread.wait(self._member.leave)

    def _next_batch(
        self, arrow: bool = False, deadline: float | None = None, singly: bool = False
    ) -> Any:
        member, self._taker = self._member, threading.current_thread()
        try:
            while (batch := member.poll(arrow, singly)) is WAIT:
                if not self._arrived.wait(deadline and deadline - time.monotonic()):
                    break
                self._arrived.clear()
        finally:
            member.rest()
        if batch is END and member.is_spent:
            self._close(is_clean=False)
        return batch


def _is_handling_a_signal() -> bool:
    """A handler runs on the main thread, in the midst of whatever that was doing."""
    handlers = {getattr(signal.getsignal(one), "__code__", None) for one in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_stack(sys._getframe()))
