"""Blocking waits of a shard's thread, which another thread can end."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, TypeVar

from newsreel.model.errors import ClosedError

T = TypeVar("T")


class Waiter:
    def __init__(self) -> None:
        self._interrupted: Future[Any] = Future()
        self._once = threading.Lock()

    def interrupt(self) -> None:
        if self._once.acquire(blocking=False):
            self._interrupted.set_result(None)

    def check(self) -> None:
        if self._interrupted.done():
            raise ClosedError("the shard's state store was told to stop.")

    def result(self, future: Future[T]) -> T:
        if not future.done():
            wait([future, self._interrupted], return_when=FIRST_COMPLETED)
        self.check()
        return future.result()

    def run(self, coroutine: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop) -> T:
        """An interrupt cancels it."""
        future = asyncio.run_coroutine_threadsafe(coroutine, loop)
        try:
            return self.result(future)
        finally:
            future.cancel()
