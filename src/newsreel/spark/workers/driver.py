"""A way back to the program that holds the SparkSession.

Spark plans a Python source in processes that have no session and so can start no job. They ask
that program through a socket that only its user can open.
"""

import atexit
import contextlib
import dataclasses
import functools
import os
import secrets
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Client, Connection, Listener
from typing import Any, Self, TypeAlias

from pyspark import SparkContext
from pyspark.sql import SparkSession

from newsreel.model.errors import NewsreelError
from newsreel.spark.errors import SparkError
from newsreel.spark.jvm.errors import explain
from newsreel.spark.workers.process import freeze_imports

Call: TypeAlias = Callable[[], Any]
# Makes each group of calls as one task of a job, and returns all their results in order.
RunJob: TypeAlias = Callable[[Sequence[Sequence[Call]]], list[Any]]

_LONGEST_SOCKET_FOLDER = 60
_RETRY_SECONDS = 0.1

_served: dict[str, tuple[SparkSession, Callable[..., Any]]] = {}


@functools.cache
def addresses(context: SparkContext) -> tuple[str, str]:
    """Where the driver listens for executors, and the name by which they reach it."""
    settings = context.getConf()
    host = str(settings.get("spark.driver.host"))
    return settings.get("spark.driver.bindAddress") or host, host


def listen(bind: str) -> socket.socket:
    """On a free port."""
    family = socket.AF_INET6 if ":" in bind else socket.AF_INET
    return socket.create_server((bind.strip("[]"), 0), family=family)


def run_job(spark: SparkSession, groups: Sequence[Sequence[Call]]) -> list[Any]:
    return spark.sparkContext.parallelize(groups, len(groups)).flatMap(_call_each).collect()


def _call_each(calls: Sequence[Call]) -> list[Any]:
    freeze_imports()
    return [call() for call in calls]


@functools.cache
def _listen(_process: int) -> str:
    """The address of this process's one socket. Its thread would not survive a fork."""
    is_short = len(tempfile.gettempdir()) <= _LONGEST_SOCKET_FOLDER
    folder = tempfile.mkdtemp(prefix="newsreel-", dir=None if is_short else "/tmp")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    address = f"{folder}/driver"
    listener = Listener(address, "AF_UNIX", backlog=128)
    # The listener would otherwise remove its file a second time as the process ends.
    atexit.register(listener.close)

    def accept() -> None:
        while os.path.exists(address):
            try:
                threading.Thread(target=_answer, args=[listener.accept()], daemon=True).start()
            except OSError:
                # Such as too many open files. Giving up would leave every later caller waiting.
                time.sleep(_RETRY_SECONDS)

    threading.Thread(target=accept, name="newsreel-driver", daemon=True).start()
    return address


def _answer(connection: Connection) -> None:
    with connection, contextlib.suppress(OSError, EOFError):
        key, is_job, request = connection.recv()
        result: object
        try:
            spark, access = _served[key]
            result = run_job(spark, request) if is_job else access(*request)
        except Exception as error:
            result = error if isinstance(error, NewsreelError) else explain(error)
        connection.send(result)


@dataclasses.dataclass(frozen=True)
class Driver:
    address: str
    key: str = dataclasses.field(default="", repr=False)

    @classmethod
    def serve(cls, spark: SparkSession, access: Callable[..., Any]) -> Self:
        """Answer for `spark` until this process ends."""
        key = secrets.token_hex(16)
        _served[key] = (spark, access)
        return cls(_listen(os.getpid()), key)

    @property
    def is_near(self) -> bool:
        """Whether this process can reach it, as those on the driver's machine can."""
        return os.access(self.address, os.W_OK)

    def access(self, *wanted: object) -> Any:
        """What the function that it was served with gives for these arguments."""
        return self._ask(wanted, is_job=False)

    def run_job(self, groups: Sequence[Sequence[Call]]) -> list[Any]:
        return list(self._ask(groups, is_job=True))

    def _ask(self, request: object, *, is_job: bool) -> Any:
        try:
            with Client(self.address, "AF_UNIX") as connection:
                connection.send((self.key, is_job, request))
                result = connection.recv()
        except (OSError, EOFError):
            raise SparkError("the program that started this query has ended.") from None
        if isinstance(result, NewsreelError):
            raise result
        return result
