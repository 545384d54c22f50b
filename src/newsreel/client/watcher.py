"""Watching the listing of journals, by the brokers' long poll."""

import asyncio
import logging
from collections.abc import AsyncIterator

from newsreel.client.journals import JournalClient, view_cluster
from newsreel.model.errors import ClosedError, NewsreelError
from newsreel.model.values import ClusterView, Journal

log = logging.getLogger(__name__)

REFRESH_SECONDS = 2.0


class Watcher:
    """Says when to list journals again. One serves any number of selectors."""

    def __init__(self, client: JournalClient) -> None:
        self._client = client
        self._revision: int | None = None

    async def wait(self, pause: float) -> ClusterView | None:
        """After `pause` seconds, wait until a spec has changed since the last call.

        The first call, and one after an error, count as a change. After a few seconds with none
        it returns None, and so it does at once for a store's URL, where nobody can tell.
        """
        await asyncio.sleep(pause)
        after, self._revision = self._revision, None
        view = await view_cluster(self._client, after)
        self._revision = view.revision
        # A revision that went backwards is of a keyspace that was wiped.
        unchanged = after is not None and view.specs_revision <= after <= view.revision
        return None if unchanged else view


async def listings(
    client: JournalClient, selector: str, pause: float
) -> AsyncIterator[list[Journal]]:
    """The journals that match, and again whenever they change. It outlasts an outage."""
    watcher, known = Watcher(client), None
    while True:
        try:
            # Also with no change in sight, since the last listing may have failed or been stale.
            await watcher.wait(pause)
            journals = await client.journals(selector)
        except ClosedError:
            return
        except NewsreelError as error:
            log.warning("Cannot list the journals of %r: %s", selector, error)
            continue
        if (
            revisions := [(one.name, one.revision, one.spec, one.table) for one in journals]
        ) != known:
            known = revisions
            yield journals
