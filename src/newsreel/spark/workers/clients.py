"""The clients of a process. Spark's Python workers live for many tasks, and so do these."""

import os
import threading

from newsreel.client.blocking import BlockingJournalClient
from newsreel.wire.auth.credentials import Credentials

_MAX_CLIENTS = 32

_clients: dict[tuple[str, Credentials, int], BlockingJournalClient] = {}
_lock = threading.Lock()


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
