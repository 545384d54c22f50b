"""A shard in one process: a thread that stands by, then leads, and ends at the first doubt."""

import asyncio
import contextlib
import logging
import math
import secrets
import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from newsreel.cluster.keyspace.base import Entry
from newsreel.consumer.coordination import records
from newsreel.consumer.coordination.records import CLAIMS, Claim, Failure, Role
from newsreel.consumer.recovery import RecoveryLog
from newsreel.consumer.runtime.context import ProcessContext
from newsreel.consumer.runtime.failures import HEALED_SECONDS, BackOff, describe, trace
from newsreel.consumer.runtime.outputs import OutdatedOutputError
from newsreel.consumer.runtime.progress import Checkpoint, Committed, Counters, Goal, moved
from newsreel.consumer.runtime.rewinding import NeedsEmptyStateError, begin_rewind
from newsreel.consumer.runtime.shard_loop import Mailbox, ShardLoop
from newsreel.consumer.runtime.sources import Sources
from newsreel.consumer.runtime.tenure import SUCCESSION_SECONDS
from newsreel.consumer.runtime.transactions import HandlerError, Transactions
from newsreel.consumer.shard import Shard
from newsreel.consumer.spec import ShardSpec, log_name
from newsreel.consumer.state import FencedError, ShardStore
from newsreel.consumer.state.hosting import HostedContext, attach
from newsreel.consumer.state.timers.journal import JournalTimers
from newsreel.consumer.state.timers.table import TimerTable
from newsreel.model.errors import NewsreelError, UnavailableError

T = TypeVar("T")

log = logging.getLogger(__name__)

MAX_WAITING_QUERIES = 1024
# A handler or a commit that takes longer to stop is left behind. The fence makes it harmless.
STOP_SECONDS = 10.0
_PROOF_SECONDS = 5.0
_CLAIM_LOST = "this process has lost its claim to the shard."


class LocalShard:
    """Its methods are for the loop, which `on_change` is called on."""

    def __init__(
        self,
        process: ProcessContext,
        spec: ShardSpec,
        back_off: BackOff,
        on_change: Callable[[], object],
        *,
        lead: bool,
    ) -> None:
        self.id = spec.id
        self.role = Role.RECOVERING
        self.ended = False
        self.committed = Committed(spec.id)
        self._sources = Sources(process)
        self._process = process
        self._back_off = back_off
        self._on_change = on_change
        self._mailbox = Mailbox(spec)
        self._mailbox.lead = lead
        self._interruptible: Sequence[ShardStore | TimerTable] = ()
        self._primary_since = math.inf
        # While its claim has this lease, nobody else has committed.
        self._lease = 0
        self._stop_timer: asyncio.TimerHandle | None = None
        threading.Thread(target=self._run, name=f"shard {spec.id}", daemon=True).start()

    @property
    def spec(self) -> ShardSpec:
        return self._mailbox.spec

    @property
    def leads(self) -> bool:
        return self._mailbox.lead

    @property
    def stopping(self) -> bool:
        return self._mailbox.stop

    @property
    def failure(self) -> Failure | None:
        return self._back_off.failure

    @property
    def read_through(self) -> dict[str, int]:
        return self.committed.read_through

    @property
    def publish_at(self) -> dict[str, int]:
        return self.committed.publish_at

    @property
    def counters(self) -> Counters:
        return self.committed.counters

    def has_passed(self, failure: Failure) -> bool:
        """Whether a failure is over, which may have been another process's."""
        if self.role is not Role.PRIMARY or self.failure is not None:
            return False
        is_past = self.committed.checkpoint.is_past(failure, self.spec)
        if is_past is None:
            return time.monotonic() >= self._primary_since + HEALED_SECONDS
        return is_past

    def lead(self) -> None:
        self._mailbox.lead, self.role = True, Role.RECOVERING
        self.wake()

    def update(self, spec: ShardSpec) -> None:
        self._mailbox.spec = spec
        self.wake()

    def wake(self) -> None:
        self._mailbox.wake.set()

    def stop(self) -> None:
        """A primary commits its open transaction first. `ended` says when it is over."""
        if self._mailbox.stop:
            return
        self._mailbox.stop = True
        self.wake()
        if self.role is not Role.PRIMARY:
            self._interrupt()
        self._stop_timer = self._process.loop.call_later(STOP_SECONDS, self._abandon)

    async def admit(self, after: Sequence[tuple[str, int] | None], key: object = None) -> Goal:
        """What a query must wait for. None is for the heads; journals not its own are ignored.

        It raises if the state is not of the sources as they are, or of the `key` that led here.
        """
        spec, failure = self.spec, self.failure
        # The caller's write may be in a partition that this shard has yet to hear of.
        is_beyond = any(one is None or one[0] not in spec.journals for one in after)
        # A shard that has failed reads nothing, so it hears of no change.
        finding = await self._sources.for_query(spec, look=is_beyond or failure is not None)
        if finding is None:
            if failure is not None and self._sources.finding is not None:
                self._back_off.hurry()
                self.wake()
            raise moved(self.id)
        if key is not None:
            finding.check_key(key)
        if not after:
            return Goal({}, {}, {})
        offsets = [one for one in after if one and one[0] in spec.journals]
        if None in after:
            offsets += (await self._heads(spec.journals)).items()
        heads = await self._heads(self.committed.unsifted(finding.shares))
        return Goal(dict(sorted(offsets)), finding.shares, heads)

    async def ask(self, question: Callable[[Any, Shard], T]) -> T:
        """Call `question` with the application and its committed state, if that is the latest."""
        answer = await self._submit(question)
        await self.confirm()
        return answer

    async def confirm(self) -> None:
        """Make sure that no successor has committed: by the keyspace, or else by the fence."""
        process = self._process
        lease = await process.tenure.lease()
        if lease and lease == self._lease and not self.ended:
            return
        try:
            async with asyncio.timeout(_PROOF_SECONDS):
                # Having lost a lease, it may have claimed the shard again under the next.
                claim = await process.keys.get(CLAIMS + self.id) if lease else None
                await self._submit(None)
        except TimeoutError:
            raise UnavailableError(
                f"this process is cut off, so it cannot tell whether it still is the primary of "
                f"{self.id!r}. Ask another, or try again."
            ) from None
        if claim is not None and records.decode(claim, Claim).member == process.member:
            self._lease = claim.lease

    async def _submit(self, question: Callable[[Any, Shard], T] | None) -> T:
        if self.ended:
            raise moved(self.id)
        if len(self._mailbox.questions) >= MAX_WAITING_QUERIES:
            raise UnavailableError(
                f"{MAX_WAITING_QUERIES} queries are waiting for the shard {self.id!r}. Try later."
            )
        answer: Future[T] = Future()
        self._mailbox.questions.append((question, answer))
        self.wake()
        return await asyncio.wrap_future(answer)

    async def _heads(self, names: Collection[str]) -> dict[str, int]:
        heads = await asyncio.gather(*map(self._process.client.head, names))
        return {name: head.offset for name, head in zip(names, heads, strict=True)}

    def _interrupt(self) -> None:
        for one in self._interruptible:
            one.interrupt()

    def _abandon(self) -> None:
        log.warning("shard %s is still busy after %g s, and is left behind", self.id, STOP_SECONDS)
        self._interrupt()
        self._end(None)

    def _end(self, error: BaseException | None) -> None:
        if self.ended:
            return
        self.ended = True
        if self._stop_timer is not None:
            self._stop_timer.cancel()
        self.committed.end()
        # A thread that was left behind may wake and take some too.
        with contextlib.suppress(IndexError):
            while True:
                _, answer = self._mailbox.questions.popleft()
                if answer.set_running_or_notify_cancel():
                    answer.set_exception(moved(self.id))
        if error is not None and not self._mailbox.stop:
            self._note(error)
        self._on_change()

    def _note(self, error: BaseException) -> None:
        self._process.directory.forget()
        if isinstance(error, FencedError):
            log.warning("shard %s: %s", self.id, error, extra={"shard": self.id})
            self._back_off.fail(None)
            return
        cause = error.error if isinstance(error, HandlerError) else error
        if isinstance(cause, OutdatedOutputError):
            log.info("shard %s: %s", self.id, cause, extra={"shard": self.id})
            return
        hook = f"{error.hook} raised " if isinstance(error, HandlerError) else ""
        self._back_off.fail(Failure(hook + describe(cause)))
        where = "" if isinstance(error, NewsreelError) else "\n" + trace(cause)
        log.error(
            "shard %s failed, and tries again in %.2g s: %s",
            self.id,
            self._back_off.seconds_left,
            f"{self.failure}{where}",
            extra={"shard": self.id},
        )

    def _become(self, role: Role) -> None:
        if role is Role.PRIMARY or not self.leads:
            if role is not self.role:
                log.info(
                    "shard %s: this process is now its %s", self.id, role, extra={"shard": self.id}
                )
            self.role = role
        self._on_change()

    # The rest runs on the shard's thread.

    def _tell(self, callback: Callable[..., object], *arguments: Any) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._process.loop.call_soon_threadsafe(callback, *arguments)

    def _run(self) -> None:
        failure = None
        try:
            with contextlib.suppress(NeedsEmptyStateError):
                self._attach(starts_empty=False)
                return
            self._attach(starts_empty=True)
        except BaseException as error:
            failure = error
        finally:
            self._tell(self._end, failure)

    def _attach(self, starts_empty: bool) -> None:
        process, name = self._process, self._process.definition.name
        context = HostedContext(
            shard=f"{name}/{self.id}",
            folder=process.folder / secrets.token_hex(8),
            log=RecoveryLog(process.client, process.keys, log_name(self.spec, name)),
            loop=process.loop,
            starts_empty=starts_empty,
        )
        with contextlib.closing(attach(process.definition.cls.store, context)) as state:
            index = context.folder.with_suffix(".timers")
            timers = context.timers or JournalTimers(context.log, process.loop, index)
            with contextlib.closing(timers):
                self._interruptible = state, timers
                self._stand_by(state)
                if not self._mailbox.stop:
                    self._lead(state, timers, context)

    def _stand_by(self, state: ShardStore) -> None:
        mailbox, caught_up, told = self._mailbox, None, False
        while True:
            mailbox.wake.clear()
            if mailbox.lead or mailbox.stop:
                return
            if caught_up is None:
                caught_up = state.stand_by()
                caught_up.add_done_callback(lambda _: mailbox.wake.set())
            if caught_up.done() and not told:
                caught_up.result()
                self._tell(self._become, Role.STANDBY)
                told = True
            mailbox.wake.wait()

    def _claim(self) -> Entry:
        process = self._process
        claim = process.start(process.keys.get(CLAIMS + self.id)).result()
        if claim is None or records.decode(claim, Claim).member != process.member:
            raise FencedError(_CLAIM_LOST)
        return claim

    def _lead(self, state: ShardStore, timers: TimerTable, context: HostedContext) -> None:
        process, mailbox = self._process, self._mailbox
        # A process that wakes from a pause has a stale mirror, and would fence its own successor.
        claim, claimed_at = self._claim(), time.monotonic()
        stored = state.promote()
        # It may have been paused in between, and the claim's next holder would go on answering.
        if self._claim() != claim:
            raise FencedError(_CLAIM_LOST)
        if stored is not None:
            time.sleep(max(0.0, claimed_at + SUCCESSION_SECONDS - time.monotonic()))
        checkpoint = Checkpoint.decode(stored, self.id)
        transactions = Transactions(
            process, state, timers, checkpoint, self.committed, mailbox.wake.set
        )
        transactions.resend_acks()
        if begin_rewind(process, self.spec, transactions, context, is_new=stored is None):
            log.info("shard %s is being rewound", self.id, extra={"shard": self.id})
            self._back_off.failure = None
            self._back_off.hurry()
        self._lease, self._primary_since = claim.lease, time.monotonic()
        ShardLoop(
            process,
            transactions,
            self._sources,
            mailbox,
            self._back_off,
            lambda: self._tell(self._become, Role.PRIMARY),
        ).run()
