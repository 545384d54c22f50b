"""What one of Spark's Python workers keeps for its many tasks: its clients and its imports."""

import gc
import os
import sys
import threading

from pyspark import TaskContext

from newsreel.client.blocking import BlockingJournalClient
from newsreel.wire.auth.credentials import Credentials

_MAX_CLIENTS = 32

_clients: dict[tuple[str, Credentials, int], BlockingJournalClient] = {}
_lock = threading.Lock()
_frozen_modules = 0


def shared_client(url: str, credentials: Credentials) -> BlockingJournalClient:
    # Keyed by process too, because a client's thread does not survive a fork.
    key = (url, credentials, os.getpid())
    with _lock:
        client = _clients.pop(key, None) or BlockingJournalClient(url, credentials=credentials)
        _clients[key] = client
        if len(_clients) > _MAX_CLIENTS:
            oldest = next(iter(_clients))
            stale = _clients.pop(oldest)
            if oldest[-1] == os.getpid():
                stale.close()
    return client


def freeze_imports() -> None:
    """Call it as a task begins. Outside a worker it does nothing.

    PySpark collects all garbage after every task. Going through the objects of Arrow and the other
    libraries can take longer than the task did, and the worker's next task waits for it.
    """
    global _frozen_modules
    # Whatever else lives now is never collected either, so this must not happen at every task.
    if TaskContext.get() is not None and len(sys.modules) > 1.1 * _frozen_modules:
        _frozen_modules = len(sys.modules)
        gc.freeze()
