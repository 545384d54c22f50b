"""A primary's loop: when to consume, to commit and to answer, and what to do at a failure."""

import collections
import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from newsreel.consumer.coordination.records import Failure
from newsreel.consumer.runtime.context import ProcessContext
from newsreel.consumer.runtime.failures import (
    HEALED_SECONDS,
    BackOff,
    Poison,
    PoisonSearch,
    describe,
    trace,
)
from newsreel.consumer.runtime.inputs import BadMessageError, Inputs
from newsreel.consumer.runtime.pacer import Pacer
from newsreel.consumer.runtime.progress import moved
from newsreel.consumer.runtime.sources import Sources
from newsreel.consumer.runtime.transactions import HandlerError, Transactions
from newsreel.consumer.shard import Shard
from newsreel.consumer.spec import ShardSpec
from newsreel.consumer.state import BrokenStoreError, StateError
from newsreel.consumer.state.timers.table import WALL
from newsreel.formats.bad_records import skips
from newsreel.formats.errors import RecordError
from newsreel.model.errors import GapError, NewsreelError, UnavailableError

log = logging.getLogger(__name__)

# Input with no message in it (ACKs, duplicates, an open transaction) is often followed by some
# at once, and a commit for it alone would be in their way.
_QUIET_SECONDS = 0.05

# With nothing to call, it asks whether the shard can still commit.
Question = tuple[Callable[[Any, Shard], Any] | None, Future[Any]]


class Mailbox:
    """What the loop tells a shard's thread. It sets a field, and then calls `wake.set`."""

    def __init__(self, spec: ShardSpec) -> None:
        self.spec = spec
        self.lead = False
        self.stop = False
        self.questions: collections.deque[Question] = collections.deque()
        self.wake = threading.Event()


class ShardLoop:
    """It outlasts bad messages and handlers, and raises whatever leaves the state in doubt."""

    def __init__(
        self,
        process: ProcessContext,
        transactions: Transactions,
        sources: Sources,
        mailbox: Mailbox,
        back_off: BackOff,
        on_change: Callable[[], object],
    ) -> None:
        self._process = process
        self._transactions = transactions
        self._sources = sources
        self._mailbox = mailbox
        self._back_off = back_off
        self._on_change = on_change
        self._search = PoisonSearch()
        self._spec = mailbox.spec
        self._started = 0.0

    def run(self) -> None:
        transactions, mailbox = self._transactions, self._mailbox
        try:
            while not mailbox.stop:
                self._spec = mailbox.spec
                transactions.open(self._spec)
                self._on_change()
                self._wait_out_back_off()
                self._run_instance()
                self._close_instance()
        finally:
            self._close_instance()

    def _is_interrupted(self) -> bool:
        return self._mailbox.stop or self._mailbox.spec is not self._spec

    def _wait_out_back_off(self) -> None:
        wake = self._mailbox.wake
        while True:
            wake.clear()
            if self._is_interrupted() or not self._back_off.seconds_left:
                return
            self._answer_questions()
            wake.wait(self._back_off.seconds_left)

    def _run_instance(self) -> None:
        transactions, process = self._transactions, self._process
        cls = process.definition.cls
        on_bad = (
            transactions.skip if skips(cls.bad_records, dead_letters=cls.dead_letters) else None
        )
        inputs = Inputs(
            process,
            self._spec,
            self._sources,
            transactions.checkpoint,
            self._search,
            self._mailbox.wake.set,
            on_bad,
        )
        self._started = time.monotonic()
        with contextlib.closing(inputs):
            try:
                self._consume(inputs)
                transactions.previous.result()
            except HandlerError as failed:
                transactions.abort()
                self._blame(failed, inputs)

    def _consume(self, inputs: Inputs) -> None:
        transactions, mailbox, spec = self._transactions, self._mailbox, self._spec
        defaults = self._process.definition.record
        longest = spec.max_txn_duration or defaults.max_txn_duration
        shortest = (
            defaults.min_txn_duration if spec.min_txn_duration is None else spec.min_txn_duration
        )
        quiet_since: float | None = None
        settings, watermark = self._process.definition.event_time, transactions.watermark
        hand_over = functools.partial(self._hand_over, inputs)
        pacer = (
            settings and watermark and Pacer(settings, watermark, transactions, inputs, hand_over)
        )
        while not self._is_interrupted():
            mailbox.wake.clear()
            if settled := transactions.previous.done():
                transactions.previous.result()
            if transactions.began is None:
                self._answer_questions()
            pauses = [self._note_healing(), self._fire_timers()]
            now = time.monotonic()
            age = None if transactions.began is None else now - transactions.began
            # Each bad message costs a rollback, which should not reach back past the last one.
            urgent = self._search.passed or (settled and bool(mailbox.questions))
            due = age is not None and (age >= longest or urgent)
            if pacer and not due and pacer.step():
                continue
            try:
                batch = None if due else inputs.poll()
            except StateError:
                raise
            except (BadMessageError, NewsreelError) as error:
                self._stop_at(error, inputs)
                return
            if batch is not None:
                (pacer.take if pacer else hand_over)(batch)
                continue
            if pacer and not due:
                pauses.append(pacer.rest())
            if transactions.began is not None:
                left = 0.0 if due else transactions.began + shortest - now
                if settled and left <= 0:
                    self._commit(inputs)
                    quiet_since = None
                    continue
                pauses.append(left if left > 0 else None)
            elif inputs.has_moved_from(transactions.checkpoint):
                quiet_since = quiet_since or now
                if now >= quiet_since + _QUIET_SECONDS:
                    transactions.begin()
                    continue
                pauses.append(quiet_since + _QUIET_SECONDS - now)
            if not self._is_interrupted():
                mailbox.wake.wait(min((one for one in pauses if one is not None), default=None))
        if transactions.began is not None:
            self._commit(inputs)

    def _hand_over(self, inputs: Inputs, batch: Any) -> None:
        if inputs.rejection is None:
            self._transactions.consume(inputs.journal, batch)
            return
        [offset] = inputs.last_offsets()
        [value] = batch.to_pylist() if self._process.definition.arrow else [batch[0].value]
        self._transactions.set_aside(inputs.journal, offset, inputs.rejection, value)
        self._search.passed = True

    def _commit(self, inputs: Inputs) -> None:
        self._transactions.commit(inputs.positions(), inputs.read_through(), inputs.shares)
        self._search.committed(self._transactions.checkpoint.read_through)

    def _fire_timers(self) -> float | None:
        """Returns the seconds until the next."""
        transactions, clock = self._transactions, self._process.clock
        if (goal := clock.watermarks.get(self._spec.id)) is not None:
            transactions.raise_watermark(goal)
        if transactions.timers.earliest(WALL) is None:
            return None
        transactions.ring(WALL, clock.now())
        at = transactions.timers.earliest(WALL)
        # The wall clock may be set, or the machine sleep, meanwhile.
        return None if at is None else min(max(0.0, (at - clock.now()) / 1e6), 60.0)

    def _note_healing(self) -> float | None:
        """Forget a failure that is over. Returns the seconds until it may be, if time decides."""
        failure, transactions = self._back_off.failure, self._transactions
        if failure is None:
            return None
        is_past = transactions.checkpoint.is_past(failure, self._spec)
        if is_past is False:
            return None
        if is_past is None and (left := self._started + HEALED_SECONDS - time.monotonic()) > 0:
            return left
        if transactions.previous.done():
            self._back_off.failure = None
            self._on_change()
        return None

    def _answer_questions(self) -> None:
        """An answer may show the last commit before that is durable, so it waits until then."""
        questions, transactions = self._mailbox.questions, self._transactions
        if not questions:
            return
        waiting = questions.copy()
        if any(ask is None and not answer.cancelled() for ask, answer in waiting):
            transactions.commit_nothing()
        for _ in waiting:
            ask, answer = questions.popleft()
            if not answer.set_running_or_notify_cancel():
                continue
            try:
                value = ask and transactions.read(ask)
            except BrokenStoreError as error:
                # Not `moved`: asked again at once, a query that broke the state would do so again.
                answer.set_exception(UnavailableError(str(error)))
                raise
            except Exception as error:
                answer.set_exception(error)
                continue
            release = functools.partial(_release, answer, value, self._spec.id)
            transactions.previous.add_done_callback(release)

    def _stop_at(self, error: BadMessageError | NewsreelError, inputs: Inputs) -> None:
        """The input can go no further. What came before is sound, so it is committed."""
        if self._transactions.began is not None:
            self._commit(inputs)
        self._transactions.previous.result()
        if isinstance(error, BadMessageError):
            self._search.retry(error.journal, error.offset)
            self._fail(Failure(error.reason, error.journal, error.offset, error.number))
        elif isinstance(error, GapError):
            whose = "" if error.journal in self._spec.journals else ", in the shard that has it"
            remedy = (
                f"they were {error.reason}. To go on, set this source's min_offset to "
                f"{error.end}{whose}."
            )
            reason = f"the bytes from here to {error.end} are gone: {remedy}"
            self._fail(Failure(reason, error.journal, error.begin))
        else:
            self._fail(Failure(describe(error)))

    def _blame(self, failed: HandlerError, inputs: Inputs) -> None:
        """Narrow a failure down to one message, by going through its batch again one at a time."""
        error, reason = failed.error, describe(failed.error)
        if not failed.hook.startswith("consume"):
            self._fail(Failure(f"{failed.hook} raised {reason}"), trace(error))
            return
        journal, offsets = inputs.journal, inputs.last_offsets()
        if len(offsets) > 1:
            log.info("shard %s: looking for the message that raised %s", self._spec.id, reason)
            self._search.suspect(journal, offsets)
            return
        # Our own errors are never the message's fault, whatever they inherit from.
        ours = isinstance(error, NewsreelError) and not isinstance(error, RecordError)
        is_to_blame = isinstance(error, self._process.definition.cls.dead_letter_errors)
        self._search.suspect(journal, offsets, Poison(reason, is_to_blame and not ours))
        failure = Failure(reason, journal, offsets[0])
        log.warning("shard %s: %s\n%s", self._spec.id, failure, trace(error))

    def _fail(self, failure: Failure, where: str = "") -> None:
        self._back_off.fail(failure)
        log.error(
            "shard %s failed, and tries again in %.2g s: %s",
            self._spec.id,
            self._back_off.seconds_left,
            f"{failure}\n{where}".rstrip(),
            extra={"shard": self._spec.id},
        )
        self._on_change()

    def _close_instance(self) -> None:
        try:
            self._transactions.close()
        except HandlerError as failed:
            log.warning("shard %s: close raised %s", self._spec.id, describe(failed.error))


def _release(answer: Future[Any], value: Any, shard: str, commit: Future[None]) -> None:
    if commit.cancelled() or commit.exception():
        answer.set_exception(moved(shard))
    else:
        answer.set_result(value)
