"""Runs a journal's primary: makes records of queued appends, replicates them, and answers."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from newsreel.broker.journal import JournalState
from newsreel.broker.replication.append_queue import AppendQueue, Requester
from newsreel.broker.replication.core import records
from newsreel.broker.replication.core.commit_state import CommitState
from newsreel.broker.replication.core.pacing import Pacing
from newsreel.broker.replication.core.records import Record
from newsreel.broker.server.check_queue import CheckQueue
from newsreel.broker.server.staging import StagedAppend
from newsreel.broker.spool.epoch import Spool
from newsreel.formats.framing import CSV, JSON_LINES
from newsreel.model.errors import (
    NewsreelError,
    NotAllowedError,
    UnavailableError,
)
from newsreel.model.registers import MAX_REGISTER_BYTES
from newsreel.model.spec import Flags, JournalSpec
from newsreel.model.table import TableRecord
from newsreel.model.table_changes import awaits_keys
from newsreel.model.times import MICROS
from newsreel.model.values import Head
from newsreel.wire import messages as wire
from newsreel.wire.errors import InDoubtError
from newsreel.wire.frames import encode_frame
from newsreel.wire.link import Link

log = logging.getLogger(__name__)

MAX_IN_FLIGHT_BYTES = 8 << 20
_PLAN_BYTES = 4096
# A busy journal's next record carries the watermark sooner than this.
_ANNOUNCE_SECONDS = 0.05
# Appends that are larger together gain nothing from being copied into one record.
_JOINED_BYTES = 256 << 10
_CONFIRM_SECONDS = 0.25
_NO_RECORD = memoryview(b"")


def _changes_anything(request: wire.Append) -> bool:
    conditions = request.conditions
    return bool(request.data) or (conditions is not None and conditions.changes_registers)


def _must_wait(table: TableRecord, request: wire.Append) -> bool:
    """Also for a writer that has heard of a change before this broker."""
    stamp = request.conditions.table if request.conditions else None
    return table.paused or (stamp is not None and stamp[0] == table.id and stamp[1] > table.version)


def _would_be_misread(table: TableRecord, request: wire.Append) -> bool:
    """In a journal that has left this table. It may have to end a line before it can return."""
    ends_line = request.data == b"\n" and table.content_type in (None, JSON_LINES, CSV)
    return not (table.is_stored_as_named or ends_line)


class Primary:
    def __init__(
        self,
        journal: JournalState,
        spool: Spool,
        spec: JournalSpec,
        followers: dict[str, Link],
        on_stop: Callable[[], None],
    ) -> None:
        self._env = journal.context.env
        self.spool = spool
        self.followers = followers
        spool.alone = not followers
        self.members = (journal.context.id, *followers)
        self.state: CommitState[Requester] = CommitState(journal.name, spool.replica, self.members)
        self.pacing = Pacing(spec, journal.context.settings.max_unstored)
        self.last_append_at = self._env.monotonic()
        self.refusal: NewsreelError | None = None
        # One batch at a time is timed: where it ends, or 0 for none, and when it was sequenced.
        self.timed_end = 0
        self.timed_since = 0.0
        self._journal = journal
        self._context = journal.context
        self._loop = asyncio.get_running_loop()
        self._acknowledger = journal.acknowledgers[spool.epoch]
        self._acknowledger.on_acked, self._acknowledger.on_fenced = self._acked, self.stop
        self._queue = AppendQueue(self._context)
        self.checks = CheckQueue(self._context, journal.name, self.submit)
        self._on_stop = on_stop
        self._stopped = False
        self._read_only = False
        self._older_bytes = 0
        self._roll_below = 0
        self._interval_end = float("inf")
        self._announced = -1
        self._watchers: set[str] = set()
        self._scheduled = False
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._counters = self._context.counters
        self._counters.epochs_led += 1
        self.reconsider()
        if spool.replica.known > spool.files[0].begin:
            self._set_timer("announce", 0)

    def reconsider(self) -> None:
        """Take in a change of the spec, or of what waits to be stored."""
        try:
            spec = self._context.require_spec(self._journal.name)
            self.pacing.configure(spec)
            self._read_only = spec.flags == Flags.O_RDONLY
            self.refusal = self._context.size.shortage(spec, len(self.members))
        except NewsreelError as error:
            self.refusal = error.with_traceback(None)
        if (table := self._context.tables.of(self._journal.name)) and table.cuts:
            # Readers of the store can take no row beyond a cut until it has all those before.
            cut = table.cuts[-1].offsets.get(self._journal.name, 0)
            self._roll_below = max(self._roll_below, cut)
        spools = self._journal.spools.values()
        self._older_bytes = sum(one.size for one in spools if one is not self.spool and one.intact)
        self._watch_interval()
        self._cancel_timer("pump")
        if self._queue or self._roll_is_due():
            self._schedule()

    def submit(
        self,
        client: Requester,
        request: wire.Append,
        staged: StagedAppend | None,
        is_checked: bool = False,
    ) -> None:
        refusal = self.refusal
        table = self._context.tables.checked_by(self._journal.name)
        if table and (_must_wait(table, request) or self._brings_keys(table, request)):
            refusal = UnavailableError(
                f"table {table.name!r} is changing, and takes no appends yet."
            )
        if self._read_only and (staged is not None or _changes_anything(request)):
            refusal = NotAllowedError(
                f"{self._journal.name!r} is read-only. Change `flags` in its spec to append to it."
            )
        held = None if table else self._context.tables.left_by(self._journal.name)
        if held and (staged is not None or request.data) and _would_be_misread(held, request):
            refusal = NotAllowedError(
                f"{self._journal.name!r} has rows of table {held.name!r}, which had columns "
                "renamed or dropped, so new ones would be misread. Put its label `table` back."
            )
        if refusal is None:
            checks = self.checks
            if (table or checks.lanes) and not is_checked and checks.must_see(table, request):
                if checks.add(client, request, staged):
                    return
            elif self._queue.add(client, request, staged):
                self._schedule()
                return
        too_fast = f"appends to {self._journal.name!r} arrive too fast."
        client.fail(request.id, refusal or UnavailableError(too_fast))
        if staged is not None:
            staged.close()

    def _brings_keys(self, table: TableRecord, request: wire.Append) -> bool:
        """Whether it is the first to go by a key, and must wait until the table has noted that."""
        conditions = request.conditions
        stamp = conditions.table if conditions and conditions.keyed else None
        if stamp is None or not awaits_keys(table, stamp):
            return False
        self._context.tables.on_keyed_append(table.name, stamp)
        return True

    def withdraw(self, client: Requester, call_id: int | None = None) -> None:
        """Drop a client's queued request, or all of them: it must not land long after a timeout."""
        replica = self.spool.replica
        self.checks.withdraw(client, call_id)
        # The first is past withdrawing once parts of it have gone to the replicas.
        self._queue.withdraw(client, call_id, keep_first=replica.written > replica.end)

    def flush(self, end: int) -> None:
        """End the open fragment, if it holds any byte before this offset."""
        self._roll_below = max(self._roll_below, end)
        self._schedule()

    @property
    def has_appends(self) -> bool:
        """Whether any that it has taken still lacks its answer."""
        return bool(self._queue or self.state.in_flight_bytes)

    @property
    def stall(self) -> str:
        """Why appends get nowhere, if only the primary can know."""
        waited = self._env.monotonic() - self.timed_since if self.timed_end else 0
        if waited > self._context.settings.lease_seconds:
            return f"its appends wait for the disks of {', '.join(self.state.lagging)}."
        if (error := self._journal.upload_error) and self._unstored >= self.pacing.unstored_limit:
            return f"its store takes no files: {error}"
        return ""

    async def head(self) -> Head:
        """A paused primary does not know that it was replaced, so it must ask.

        The followers answer soonest, and without etcd. If one is sick, the keyspace does.
        """
        head, context = Head(self.spool.replica.known, self.state.registers), self._context
        if not self._stopped:
            with contextlib.suppress(TimeoutError, UnavailableError):
                async with asyncio.timeout(
                    _CONFIRM_SECONDS if context.keyspace_reachable else None
                ):
                    for link in self.followers.values():
                        call = wire.Confirm(0, self._journal.name, self.spool.epoch)
                        await link.call(call, type(None))
                return head
        await context.catch_up()
        if self._journal.record.id != self.spool.epoch:
            raise UnavailableError(f"{self._journal.name!r} is changing brokers.")
        return head

    def on_notice(self, link: Link, notice: wire.Held | wire.Refused | NewsreelError) -> None:
        for member, its_link in self.followers.items():
            if its_link is not link:
                continue
            if isinstance(notice, wire.Held):
                (self._watchers.add if notice.watched else self._watchers.discard)(member)
                self._held(member, notice.index, notice.known)
                if notice.watched and not self._stopped:
                    self._announce_news()
            else:
                self.stop(notice.reason if isinstance(notice, wire.Refused) else str(notice))

    def stop(self, reason: str) -> None:
        journal = self._journal
        if self._stopped:
            return
        log.debug("No longer leading %r: %s", journal.name, reason)
        self._stopped = self.spool.replica.fenced = True
        self._on_stop()
        for timer in self._timers.values():
            timer.cancel()
        moving = f"{journal.name!r} is changing brokers: {reason}"
        for client, call_id in self.state.abandon():
            client.fail(call_id, InDoubtError(moving))
        self._queue.refuse(UnavailableError(moving))
        self.checks.refuse(UnavailableError(moving))
        journal.announce_change()

    def _schedule(self) -> None:
        if not self._scheduled:
            self._scheduled = True
            self._loop.call_soon(self._pump)

    def _pump(self) -> None:
        """Make one record of all that is queued, or as much as fits; more waits for next turn."""
        self._scheduled = False
        replica = self.spool.replica
        if replica.fenced or self.state.in_flight_bytes > MAX_IN_FLIGHT_BYTES:
            return
        try:
            if replica.written > replica.end:
                self._copy_staged()
            elif self._roll_is_due():
                self.spool.roll()
                self._replicate(self.state.roll())
                self._watch_interval()
            elif not self._queue or not self._take_next():
                return
        except OSError as error:
            if replica.written > replica.end:
                self._journal.write_failed(self.spool, error)
            else:
                # Nothing was sequenced, so the refusal is certain and the epoch goes on.
                self._queue.refuse(self._context.disk_health.failed(error))
                self._set_timer("pump", 1.0)
            return
        except NewsreelError as error:
            self._queue.refuse(error)
        if self._queue or self._roll_is_due():
            self._schedule()

    def _roll_is_due(self) -> bool:
        replica = self.spool.replica
        size = replica.end - replica.fragment_begin
        return size > 0 and (
            size >= self.pacing.fragment_bytes
            or replica.fragment_begin < self._roll_below
            or (bool(self._queue) and self._env.time() >= self._interval_end)
        )

    @property
    def _unstored(self) -> int:
        return self.spool.replica.end - self.spool.files[0].begin + self._older_bytes

    def _take_next(self) -> bool:
        now = self._env.monotonic()
        pacing = self.pacing
        delay = pacing.delay(now, self._unstored, self._journal.upload_error)
        if delay > 0:
            self._set_timer("pump", delay)
            return False
        self.last_append_at = now
        # Only here, so that it stays the same while a staged append is sent in parts.
        tables, name = self._context.tables, self._journal.name
        self.state.checked_by = tables.checked_by(name)
        self.state.table = self.state.checked_by and tables.of(name)
        _, request, staged, _ = self._queue[0]
        if staged is not None and staged.size and self.state.would_append(request):
            self._reserve(staged.size + staged.size // 1000 + MAX_REGISTER_BYTES)
            pacing.took(now, staged.size)
            self._copy_staged()
            return True
        count, cost = self._queue.next_batch(min(pacing.batch_bytes, _JOINED_BYTES))
        self._reserve(cost)
        pacing.took(now, self._sequence(count))
        return True

    def _reserve(self, size: int) -> None:
        try:
            self.spool.files[-1].reserve(size + _PLAN_BYTES)
        except OSError as error:
            # Uploading what there is may be what frees the disk.
            self._roll_below = self.spool.replica.end
            raise self._context.disk_health.failed(error, size) from error

    def _copy_staged(self) -> None:
        replica, staged = self.spool.replica, self._queue[0][2]
        assert staged is not None
        copied = replica.written - replica.end
        if copied == staged.size:
            self._sequence(1)
        else:
            piece = staged.read(copied, wire.MAX_INLINE_BYTES)
            self._replicate(self.state.part(piece, replica.plan or self._journal.new_plan()))

    def _sequence(self, count: int) -> int:
        requests = [self._queue.take() for _ in range(count)]
        plan = self.spool.replica.plan or self._journal.new_plan()
        record = self.state.sequence(requests, plan, int(self._env.time() * MICROS))
        if record.data and not self.timed_end:
            self.timed_end, self.timed_since = self.spool.replica.end, self.last_append_at
        self._replicate(record)
        return len(record.data)

    def _replicate(self, record: Record) -> None:
        sealed = records.encode(record)
        if record.kind != records.Kind.ROLL:
            try:
                self.spool.append(record, sealed)
            except OSError as error:
                self._journal.write_failed(self.spool, error)
                return
        if self._journal.tails:
            self.spool.keep_for_tails(record)
        if record.plan is not None:
            self._watch_interval()
        self._announce(memoryview(sealed))

    def _announce(self, sealed: memoryview = _NO_RECORD) -> None:
        spool = self.spool
        self._announced = spool.replica.known
        if self.followers:
            name = self._journal.name
            revision = self._context.tables.revision_of(name)
            message = wire.Replicate(name, spool.epoch, self._announced, sealed, revision)
            frame = encode_frame(message)
            for link in self.followers.values():
                link.send_frame(frame)
        self._acknowledger.request()

    def _spread_watermark(self, before: int) -> None:
        """At once if a follower's readers or a finished fragment wait for it."""
        if self._stopped:
            return
        if self._watchers or before < self.spool.replica.fragment_begin:
            self._announce()
        else:
            self._set_timer("announce", _ANNOUNCE_SECONDS)

    def _announce_news(self) -> None:
        if self._announced < self.spool.replica.known:
            self._announce()

    def _acked(self) -> None:
        self._held(self._context.id, self.spool.acked_index, self.spool.acked_known)

    def _held(self, member: str, index: int, known: int) -> None:
        spool, journal = self.spool, self._journal
        before = spool.replica.known
        for client, call_id, answer in self.state.held(member, index, known):
            if isinstance(answer, NewsreelError):
                client.fail(call_id, answer)
            else:
                client.send(answer)
        if spool.replica.known > before:
            self._count_commit(before)
            journal.committed(spool, before)
            # Alone, it has marked the watermark along with the record.
            if self.followers or spool.acked_known < spool.replica.known:
                self._spread_watermark(before)
        if self._queue or self._roll_is_due():
            self._schedule()
        if len(spool.files) > 1 and journal.upload_error is None:
            first = spool.files[0]
            if first.finished and first.end <= self.state.settled:
                journal.wake_uploader()

    def _count_commit(self, before: int) -> None:
        counters, known = self._counters, self.spool.replica.known
        counters.commits += 1
        counters.committed_bytes += known - before
        if 0 < self.timed_end <= known:
            self.timed_end = 0
            counters.commit_seconds.add(self._env.monotonic() - self.timed_since)

    def _watch_interval(self) -> None:
        self._cancel_timer("interval")
        plan = self.spool.replica.plan
        self._interval_end = float("inf")
        if plan is not None:
            self._interval_end = self.pacing.interval_end(plan.first_append_time)
            left = self._interval_end + self.pacing.flush_spread() - self._env.time()
            self._set_timer("interval", min(left, self._journal.fragment_spec.flush_interval * 2))

    def _set_timer(self, name: str, seconds: float) -> None:
        if name not in self._timers and not self.spool.replica.fenced:
            self._timers[name] = self._loop.call_later(seconds, self._timer_fired, name)

    def _cancel_timer(self, name: str) -> None:
        if (timer := self._timers.pop(name, None)) is not None:
            timer.cancel()

    def _timer_fired(self, name: str) -> None:
        del self._timers[name]
        if name == "interval":
            self._roll_below = self.spool.replica.written
        if name != "announce":
            self._schedule()
        else:
            self._announce_news()
