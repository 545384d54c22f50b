"""The blocking client for journals: the asyncio one, run on a thread. Threads may share it."""

import asyncio
import concurrent.futures
import functools
import logging
import threading
from collections.abc import Callable, Coroutine, Generator, Mapping
from typing import Any, Concatenate, NamedTuple, ParamSpec, Self, TypeVar

from newsreel.client.content import Content, take_content
from newsreel.client.journals import DEFAULT_TIMEOUT_SECONDS, JournalClient, submit_content
from newsreel.client.loop_thread import LoopThread
from newsreel.model.names import check_journal_name
from newsreel.model.registers import Conditions, make_conditions
from newsreel.model.values import Chunk, Commit
from newsreel.wire.auth.credentials import Credentials

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")


class _Outcome(concurrent.futures.Future[Commit]):
    """Like asyncio's futures, it logs a failure that nobody looked at."""

    _seen = False

    def result(self, timeout: float | None = None) -> Commit:
        self._seen = True
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._seen = True
        return super().exception(timeout)

    def __del__(self) -> None:
        if not self._seen and self.done() and (error := self.exception()) is not None:
            log.warning("an append failed, and its outcome was never read: %s", error)


def _blocking(
    method: Callable[Concatenate[JournalClient, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["BlockingJournalClient", P], T]:
    @functools.wraps(method)
    def call(self: "BlockingJournalClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._thread.wait(lambda: method(self._aio, *args, **kwargs))

    return call


class BlockingJournalClient:
    """A `JournalClient` whose methods wait for their outcome."""

    url: str

    def __init__(
        self,
        url: str,
        *,
        zone: str | None = None,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        credentials: Credentials | None = None,
    ) -> None:
        self._aio = JournalClient(url, zone=zone, timeout=timeout, credentials=credentials)
        self.url = self._aio.url
        self._thread = LoopThread()
        self._closing = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Wait for appends under way, then disconnect."""
        self._thread.check_may_wait()
        with self._closing:
            if not self._thread.loop.is_closed():
                try:
                    self._thread.wait(self._aio.close)
                finally:
                    self._thread.close()

    apply = _blocking(JournalClient.apply)
    delete = _blocking(JournalClient.delete)
    journals = _blocking(JournalClient.journals)
    journal = _blocking(JournalClient.journal)
    brokers = _blocking(JournalClient.brokers)
    shrink_cluster = _blocking(JournalClient.shrink_cluster)
    append = _blocking(JournalClient.append)
    head = _blocking(JournalClient.head)
    fragments = _blocking(JournalClient.fragments)
    offset_at = _blocking(JournalClient.offset_at)
    prune = _blocking(JournalClient.prune)
    restore = _blocking(JournalClient.restore)
    store_health = _blocking(JournalClient.store_health)
    flush = _blocking(JournalClient.flush)
    reset_head = _blocking(JournalClient.reset_head)
    suspend = _blocking(JournalClient.suspend)

    def submit(
        self,
        name: str,
        data: Content,
        *,
        offset: int | None = None,
        check_registers: Mapping[str, str] | str | None = None,
        set_registers: Mapping[str, str | None] | None = None,
    ) -> concurrent.futures.Future[Commit]:
        """Start an append without waiting. Those to one journal apply in the order of the calls.

        A failed condition, or a record that its table refuses, fails its own append. Any other
        failure also fails those behind it.
        A file of more than 1 MiB is read as it is sent, so leave it alone until the outcome.
        """
        return self._submit(name, data, make_conditions(offset, check_registers, set_registers))

    def _submit(
        self, name: str, data: Content, conditions: Conditions | None
    ) -> concurrent.futures.Future[Commit]:
        outcome = _Outcome()
        outcome.set_running_or_notify_cancel()
        # Taken now, since the caller may reuse its buffer as soon as this returns.
        content = take_content(data)
        if name not in self._aio._writers:
            check_journal_name(name)

        def finish(future: asyncio.Future[Commit]) -> None:
            if (error := future.exception()) is not None:
                outcome.set_exception(error)
            else:
                outcome.set_result(future.result())

        def begin() -> None:
            try:
                submit_content(self._aio, name, content, conditions).add_done_callback(finish)
            except Exception as error:
                outcome.set_exception(error)

        self._thread.call_soon(begin)
        return outcome

    def read(
        self,
        name: str,
        offset: int | None = None,
        *,
        end: int | None = None,
        follow: bool = False,
        skip_gaps: bool = False,
    ) -> Generator[Chunk]:
        """The journal's bytes from `offset` to `end` or its head.

        `offset` is by default the first that was not pruned; -1 is the head. With `follow` it
        waits for more instead of stopping at the head. Bytes that are gone raise GapError;
        with `skip_gaps` they are logged and passed over.
        """
        chunks = self._aio.read(name, offset, end=end, follow=follow, skip_gaps=skip_gaps)
        return self._thread.iterate(chunks)


class Inner(NamedTuple):
    """The parts of a blocking client, for newsreel's own packages. Users never see it."""

    aio: JournalClient
    thread: LoopThread

    def call(
        self,
        function: Callable[Concatenate[JournalClient, P], Coroutine[Any, Any, T]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Wait for a coroutine function whose first argument is the asyncio client."""
        return self.thread.wait(lambda: function(self.aio, *args, **kwargs))


def submit_on(
    client: BlockingJournalClient, name: str, data: Content, conditions: Conditions
) -> concurrent.futures.Future[Commit]:
    """As `submit`, with the conditions already made. They may state a table's version."""
    return client._submit(name, data, conditions)


def inner(client: BlockingJournalClient) -> Inner:
    return Inner(client._aio, client._thread)
