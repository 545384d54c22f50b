"""The client through which a door works: the usual one, and the calls that only doors make."""

from typing import Any, cast

import msgspec

from newsreel.broker.scheduling import in_turns
from newsreel.client.journals import JournalClient, list_journals, source_of, view_cluster
from newsreel.model.errors import JournalNotFoundError
from newsreel.model.fragment import Fragment
from newsreel.model.names import check_journal_name
from newsreel.model.selector import Selector, parse_selector
from newsreel.model.values import Journal, Location
from newsreel.wire import messages as wire

_JournalOrNone: Any = Journal | None
_JOURNAL = msgspec.msgpack.Decoder(Journal)


class DoorClient(JournalClient):
    # Each caller reads all of a table's partitions at once, and may never take what was read.
    _reads_records_ahead = False

    async def journals(self, selector: str = "") -> list[Journal]:
        return await self.selected(parse_selector(selector))

    async def selected(self, selector: Selector) -> list[Journal]:
        return await list_journals(self._page_in_turns, selector)

    async def find(self, name: str) -> Journal | None:
        """As `journal`, but None if there is no such journal."""
        check_journal_name(name)
        try:
            found = await source_of(self).call(wire.Describe(0, name, True), _JournalOrNone, name)
        except JournalNotFoundError:
            return None
        return cast(Journal | None, found)

    async def _page_in_turns(self, call: wire.ListJournals) -> tuple[list[Journal], bool]:
        """Decoding a spec checks it, and a page has thousands."""
        page, more = await source_of(self).call(call, tuple[list[msgspec.Raw], bool])
        return [_JOURNAL.decode(one) async for one in in_turns(page)], more

    async def locate(self, name: str, revision: int = 0) -> Location:
        """The journal's brokers, as the nearest one knows them. It costs etcd nothing."""
        check_journal_name(name)
        return await source_of(self).call(wire.Locate(0, name, revision), Location)

    async def revision(self) -> int:
        """The keyspace's latest."""
        return (await view_cluster(self)).revision

    async def check_store(self, url: str, *, delete_under: str | None = None) -> str:
        """What is wrong with one store as a broker sees it, or "". It may try a deletion too."""
        return await source_of(self).call(wire.CheckStore(0, url, delete_under), str)

    async def fragments_for_pruner(
        self, name: str, offset: int, sign_seconds: float, limit: int
    ) -> tuple[list[Fragment], bool]:
        """A page, and whether more follow. Its files past retention are recorded as pruned."""
        check_journal_name(name)
        call = wire.ListFragments(0, name, offset, sign_seconds, limit, expire=True)
        return await source_of(self).call(call, tuple[list[Fragment], bool], name)
