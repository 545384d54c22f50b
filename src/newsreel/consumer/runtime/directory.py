"""The journals that a process publishes to, listed once for all its shards."""

import contextlib
import logging

from newsreel.client.journals import JournalClient
from newsreel.client.tables import matching
from newsreel.client.watcher import REFRESH_SECONDS, Watcher
from newsreel.messages.publish.partitions import versions_of
from newsreel.model.errors import LimitExceededError, NewsreelError
from newsreel.model.labels import TABLE
from newsreel.model.selector import parse_selector
from newsreel.model.values import Journal
from newsreel.tables.dead_letters import SCHEMA
from newsreel.tables.making import find_or_make, table_specs

log = logging.getLogger(__name__)

MAX_SELECTORS = 1024


class Directory:
    """It belongs to the client's loop. Any thread may read `version`, which rises at a change."""

    def __init__(
        self, client: JournalClient, outputs: dict[str, int], dead_letters: str = ""
    ) -> None:
        self.version = 0
        # The last ACKs of shards that are starting again here, if nothing is left to do for them.
        self.finished_acks: set[frozenset[bytes]] = set()
        self._client = client
        self._outputs = outputs
        self._dead_letters = parse_selector(dead_letters)
        self._listings: dict[str, list[Journal]] = {}

    async def journals(self, selector: str, *, fresh: bool = False) -> list[Journal]:
        """Those that match. A table that does not exist is made."""
        if selector not in self._listings and len(self._listings) >= MAX_SELECTORS:
            raise LimitExceededError(
                f"a process publishes to at most {MAX_SELECTORS} selectors. Use keys instead."
            )
        if fresh or selector not in self._listings:
            self._note(
                selector, await self._client.journals(selector) or await self._make(selector)
            )
        return self._listings[selector]

    async def make_outputs(self) -> None:
        for table in self._outputs:
            await self.journals(f"{TABLE}={table}")

    def forget(self) -> None:
        """After a failed append, which may have gone to a journal that is no more."""
        self._listings.clear()
        self.version += 1

    async def run(self) -> None:
        watcher = Watcher(self._client)
        while True:
            # If the brokers are away, the listings say so.
            with contextlib.suppress(NewsreelError):
                await watcher.wait(REFRESH_SECONDS)
            for selector in list(self._listings):
                try:
                    # With none left the old ones stay, and the next append says what happened.
                    if journals := await self._client.journals(selector):
                        self._note(selector, journals)
                except NewsreelError as error:
                    log.debug("cannot list the journals of %r: %s", selector, error)

    def _note(self, selector: str, journals: list[Journal]) -> None:
        known = self._listings.get(selector)
        self._listings[selector] = journals
        if known is not None and versions_of(known) != versions_of(journals):
            self.version += 1

    async def _make(self, selector: str) -> list[Journal]:
        parsed = parse_selector(selector)
        if len(parsed.include) == 1 and not parsed.exclude:
            [term] = parsed.include
            if term.name == TABLE and term.value and not term.prefix:
                schema = SCHEMA if parsed == self._dead_letters else None
                specs = table_specs(term.value, schema, self._outputs.get(term.value, 1))
                _, is_new = await find_or_make(self._client, specs)
                if is_new:
                    log.info("made the table %r", term.value)
        return await matching(self._client, selector)
