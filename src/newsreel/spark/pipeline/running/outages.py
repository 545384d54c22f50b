"""Waiting for brokers that are away, or that take no appends for a while."""

import logging
import threading
import time
from collections.abc import Callable

from newsreel.model.errors import DiskError, OutcomeUnknownError, UnavailableError

log = logging.getLogger(__name__)

MAX_OUTAGE_SECONDS = 600.0
_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 10.0


def ride_out(
    step: Callable[[], object],
    stop: threading.Event,
    max_outage: float,
    progress: Callable[[], object] = lambda: None,
) -> None:
    """Repeat `step` until it is done, or has failed for `max_outage` seconds with no `progress`."""
    since, reached, pause, said = None, None, _FIRST_PAUSE_SECONDS, ""
    while True:
        try:
            step()
            return
        except (UnavailableError, OutcomeUnknownError, DiskError) as error:
            if since is None or progress() != reached:
                since, reached, pause, said = time.monotonic(), progress(), _FIRST_PAUSE_SECONDS, ""
            if time.monotonic() - since >= max_outage:
                raise
            if str(error) != said:
                log.warning("Waiting for the brokers: %s", said := str(error))
            if stop.wait(pause):
                raise
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
