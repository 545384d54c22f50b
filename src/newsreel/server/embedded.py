"""The process behind commands that name no broker. `client/folder.py` starts it and explains it."""

import asyncio
import contextlib
import fcntl
import logging
import os
import sys
import threading
from pathlib import Path

from newsreel.client.folder import USERS, Started
from newsreel.gateway.port.security import Security
from newsreel.model.errors import DiskError, NewsreelError
from newsreel.server.broker import run_broker_process
from newsreel.server.config import BrokerConfig
from newsreel.server.logs import LogLevel, start_logging
from newsreel.server.process import greet
from newsreel.store.policy import ANY

log = logging.getLogger("newsreel.server.embedded")


def serve_while_used(folder: Path, alive: int) -> int:
    """Serve `folder` until its last user leaves. `alive` is the lock that users watch."""
    os.set_inheritable(alive, False)
    start_logging(LogLevel.WARNING)
    stop = asyncio.Event()
    served = False

    def on_ready(url: str) -> None:
        nonlocal served
        served = True
        greet(Started(url=url))
        loop = asyncio.get_running_loop()
        threading.Thread(target=_stop_when_unused, args=(folder, loop, stop), daemon=True).start()

    insecure = os.environ.get("NEWSREEL_INSECURE", "").lower() in ("1", "true", "yes", "on")
    config = BrokerConfig(
        listen="127.0.0.1:0",
        data=folder,
        # Whoever it serves is its operator.
        allow_stores=(ANY,),
        security=Security(insecure=insecure),
        embedded=True,
    )
    try:
        run_broker_process(config, stop, on_ready)
    except OSError as error:
        failure: NewsreelError = DiskError(f"cannot use the data folder {folder}: {error}.")
    except NewsreelError as error:
        failure = error
    else:
        return 0
    log.error("%s", failure)
    if served:
        with contextlib.suppress(OSError):
            os.write(alive, f"the embedded broker failed: {failure}".encode(errors="replace"))
    else:
        greet(Started(error=type(failure).__name__, message=str(failure)))
    return 1


def _stop_when_unused(folder: Path, loop: asyncio.AbstractEventLoop, stop: asyncio.Event) -> None:
    try:
        # Never closed: the lock keeps new users out until this process has exited.
        fcntl.flock(os.open(folder / USERS, os.O_WRONLY), fcntl.LOCK_EX)
    finally:
        with contextlib.suppress(RuntimeError):  # A signal ended the loop first.
            loop.call_soon_threadsafe(stop.set)


if __name__ == "__main__":
    sys.exit(serve_while_used(Path(sys.argv[1]), int(sys.argv[2])))
