"""The process of a further worker of `serve`. `supervisor.py` starts it and explains it."""

import asyncio
import logging
import os
import pickle
import sys
import threading

from newsreel.client.folder import Started
from newsreel.model.errors import NewsreelError
from newsreel.server.broker import run_broker_process
from newsreel.server.logs import start_logging
from newsreel.server.process import greet
from newsreel.server.workers.supervisor import WorkerSetup

log = logging.getLogger("newsreel.server.workers.worker")


def work(setup: WorkerSetup) -> int:
    config, stop, served = setup.config, asyncio.Event(), False
    assert config.worker is not None
    retiring = config.worker.retiring
    start_logging(*setup.logging)
    threading.Thread(target=_die_with_parent, daemon=True).start()

    def on_ready(url: str) -> None:
        nonlocal served
        served = True
        greet(Started(url=url))
        log.info("%s %s at %s", "Storing what is in" if retiring else "Serving", config.data, url)
        if retiring:
            stop.set()

    try:
        run_broker_process(config, stop, on_ready)
    except NewsreelError as error:
        if served:
            log.error("Broker %r: %s", config.id, error)
        else:
            greet(Started(error=type(error).__name__, message=str(error)))
        return 1
    return 0


def _die_with_parent() -> None:
    """At once, as if killed with it: its successor needs this folder and port."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    sys.exit(work(pickle.load(sys.stdin.buffer)))
