"""A member's heartbeats, which run on the client's loop however slow the user's code is."""

import asyncio
import contextlib
import logging
import math
import threading
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from typing import Any

from newsreel.client.groups import brokers_of
from newsreel.client.journals import JournalClient
from newsreel.client.router import Attempts
from newsreel.messages.groups.holdings import Holdings
from newsreel.messages.groups.options import GroupOptions
from newsreel.model.coordination import log_for
from newsreel.model.errors import (
    ClosedError,
    JournalNotFoundError,
    NewsreelError,
    PartitionsLostError,
    UnavailableError,
)
from newsreel.model.groups import KIND, MAX_ID_LENGTH, Heartbeat, Interest, Progress, Standing
from newsreel.wire import messages as wire

log = logging.getLogger(__name__)

_BEAT_SECONDS = 0.5
_BEATS_PER_LEASE = 6
_SETTLING_SECONDS = 0.1
_CATCH_UP_SECONDS = 0.25
# A coordinator that is slower than this may be cut off, so another broker is asked.
_LONGEST_CALL_SECONDS = 4.0
_CLOSED = "the subscription was closed, so its last messages will come again. Commit before that."

# Given journals that have no progress, and those of them that are new: where they start.
Starter = Callable[[Sequence[str], Sequence[str]], Awaitable[dict[str, Progress]]]


class Membership:
    """Any thread may use `holdings` and `idle_since`, under `lock`. `wake` follows each answer.

    `idle_since` is None while the user waits for a message. `error` is for good, and `outage`
    lasts until the coordinator answers.
    """

    def __init__(
        self,
        client: JournalClient,
        name: str,
        selector: str,
        options: GroupOptions,
        starter: Starter,
        wake: Callable[[], object],
        *,
        watch: bool = False,
    ) -> None:
        self._router = router = brokers_of(client)
        self.now = router.env.monotonic
        self.holdings = Holdings(options.lease_seconds, options.auto_commit)
        # A signal's handler may close the subscription that its thread is inside.
        self.lock = threading.RLock()
        self.idle_since: float | None = self.now()
        self.standing = Standing()
        self.error: Exception | None = None
        self.outage: Exception | None = None
        self._options = options
        self._pause = min(_BEAT_SECONDS, options.lease_seconds / _BEATS_PER_LEASE)
        self._late_at = math.inf
        self._starter = starter
        self._wake = wake
        self._watch = watch
        self._id = router.env.token_hex(16)
        self._name = f"{name}-{router.env.token_hex(2)}"[-MAX_ID_LENGTH:]
        self._interest = Interest(0, selector, {})
        self._starts: dict[str, Progress] = {}
        self._joining = asyncio.Lock()
        self._was_answered = self._has_left = False
        self._due = asyncio.Event()
        self._answered = asyncio.Event()
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def want(self, journals: Mapping[str, str]) -> None:
        """Say which it would read, each with its table's id."""
        old = self._interest
        self._interest = Interest(old.version + 1, old.selector, dict(journals))
        self.hurry()

    def hurry(self) -> None:
        self._due.set()

    @property
    def is_late(self) -> bool:
        """Whether a heartbeat is overdue, as when its loop gets no turn."""
        return self.now() > self._late_at and self.error is None

    async def catch_up(self) -> None:
        """Leave the loop to a heartbeat, which needs many turns, but not for a whole outage."""
        self.hurry()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CATCH_UP_SECONDS):
                await self._answered.wait()
        self._late_at = self.now() + 2 * self._pause

    async def join(self) -> None:
        """Return once the group has progress in what it wants. Heartbeats go on until `leave`."""
        async with self._joining:
            if self._has_left:
                return
            await self._beat()
            if unstarted := self.standing.unstarted:
                self._starts = await self._starter(unstarted, self.standing.new)
                await self._beat()
            self.spawn("heartbeats", self._keep_beating())

    def spawn(self, name: str, work: Coroutine[Any, Any, None]) -> None:
        """Its failure is the member's."""
        if self._has_left:
            work.close()
            return
        self._tasks[name] = task = asyncio.create_task(work)
        task.add_done_callback(self._on_task_end)

    async def commit(self) -> None:
        """Return once all that `holdings` has as done is committed, or raise."""
        with self.lock:
            is_owed = any(one.handed > one.committed for one in self.holdings.held.values())
            if self._has_left and (is_owed or self.holdings.lost):
                raise ClosedError(_CLOSED)
            due = [(name, one, one.done) for name, one in self.holdings.held.items()]
        held, outage = self.holdings.held, self.outage
        while any(held.get(name) is one and one.committed < done for name, one, done in due):
            if self.error is not None:
                raise self.error
            if self.outage not in (None, outage):
                raise UnavailableError(
                    f"cannot commit for group {self._options.name!r}: {self.outage}"
                )
            self.hurry()
            await self._answered.wait()
        with self.lock:
            lost, self.holdings.lost = sorted(self.holdings.lost), set()
        if lost:
            raise PartitionsLostError(
                f"cannot commit. {self._loss(lost)}. Messages since the last commit there will "
                "come again. Its other partitions are committed, and the subscription can go on.",
                journals=lost,
            )

    async def leave(self) -> None:
        """Commit what is done, and give all up. Without brokers, that is left to the lease."""
        async with self._joining:
            self._has_left = True
        with self.lock:
            held = self.holdings.held.values()
            for holding in held:
                holding.is_active = False
            is_due = any(one.done > one.committed for one in held)
        self.error = self.error or ClosedError(_CLOSED)
        tasks = list(self._tasks.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._tell()
        if not self._was_answered:
            return
        try:
            async with asyncio.timeout(max(self._options.lease_seconds, _LONGEST_CALL_SECONDS)):
                if is_due:
                    await self._beat()
                    is_due = False
                await self._call(lambda: self._heartbeat(leave=True))
        except (NewsreelError, TimeoutError) as error:
            if is_due:
                log.warning(
                    "The last commit for group %r failed, so some messages will come again: %s",
                    self._options.name,
                    str(error) or "its coordinator did not answer.",
                )

    async def _keep_beating(self) -> None:
        while True:
            starting = self._tasks.get("starts")
            if self.standing.unstarted and not self._starts and (not starting or starting.done()):
                self.spawn("starts", self._find_starts(self.standing))
            is_behind = self.standing.version != self._interest.version
            if not (self.holdings.has_news or is_behind) or self.outage:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(
                        _SETTLING_SECONDS if self.standing.is_settling else self._pause
                    ):
                        await self._due.wait()
            try:
                await self._beat()
            except UnavailableError as error:
                self.outage = error
                self._tell()

    async def _find_starts(self, standing: Standing) -> None:
        # If it is still wanted, the next answer asks for it again.
        with contextlib.suppress(UnavailableError, JournalNotFoundError):
            self._starts = await self._starter(standing.unstarted, standing.new)

    async def _beat(self) -> None:
        sent_at, beat, standing = await self._call(self._heartbeat)
        with self.lock:
            if beat.starts is self._starts:
                self._starts = {}
            self.standing, self.outage, self._was_answered = standing, None, True
            self._late_at = sent_at + 2 * self._pause
            known = set(self.holdings.lost)
            self.holdings.answered(sent_at, standing)
            self.holdings.give_up(self._interest.journals, self._is_stalled())
            lost = sorted(self.holdings.lost - known)
        if lost and not self._has_left:
            log.warning("%s. Some messages will come again.", self._loss(lost))
        self._tell()

    def _loss(self, lost: Sequence[str]) -> str:
        where = repr(lost[0]) + (f" and {len(lost) - 1} more" if len(lost) > 1 else "")
        return (
            f"This member of group {self._options.name!r} has lost {where}: it was not heard from "
            "for lease_seconds, or asked for nothing for max_idle_seconds, or the group was rewound"
        )

    def _heartbeat(self, leave: bool = False) -> Heartbeat:
        self._due.clear()
        lease = float(self._options.lease_seconds)
        if leave:
            return Heartbeat(member=self._id, lease=lease, leave=True)
        is_known = self.standing.version == self._interest.version
        with self.lock:
            return Heartbeat(
                member=self._id,
                name=self._name,
                lease=lease,
                interest=None if is_known else self._interest,
                starts=self._starts,
                reports=self.holdings.reports(),
                is_stalled=self._is_stalled(),
                watch=self._watch,
            )

    async def _call(self, make: Callable[[], Heartbeat]) -> tuple[float, Heartbeat, Standing]:
        """Each try says what is so by then, and the lease counts from the one that is answered."""
        group = self._options.name
        attempts = Attempts(self._router, log_for(KIND, group))
        while True:
            try:
                async with asyncio.timeout(_LONGEST_CALL_SECONDS):
                    link = await attempts.link()
                    sent_at, beat = self.now(), make()
                    return (
                        sent_at,
                        beat,
                        await link.call(wire.GroupHeartbeat(0, group, beat), Standing),
                    )
            except TimeoutError:
                await attempts.failed(UnavailableError(f"the coordinator of {group!r} is silent."))
            except NewsreelError as error:
                await attempts.failed(error)

    def _is_stalled(self) -> bool:
        since = self.idle_since
        return since is not None and self.now() - since > self._options.max_idle_seconds

    def _tell(self) -> None:
        self._answered.set()
        self._answered = asyncio.Event()
        self._wake()

    def _on_task_end(self, task: asyncio.Task[None]) -> None:
        if task.cancelled():
            self.error = self.error or ClosedError("the client was closed. Connect again to go on.")
        elif isinstance(error := task.exception(), Exception):
            self.error = self.error or error
        self._tell()
