"""The journals that a member would read, and where its group starts in them."""

from collections.abc import Callable, Mapping, Sequence

from newsreel.client.journals import JournalClient
from newsreel.client.watcher import listings
from newsreel.messages.groups.starts import progress_at, table_of
from newsreel.messages.options import SubscribeOptions
from newsreel.model.groups import Progress
from newsreel.model.values import Journal


class Selection:
    """It tells `want` of each change. What is `finished` is wanted no longer."""

    def __init__(
        self,
        client: JournalClient,
        selector: str,
        options: SubscribeOptions,
        want: Callable[[Mapping[str, str]], object],
    ) -> None:
        self.listed: dict[str, Journal] = {}
        self.finished: frozenset[str] = frozenset()
        self._client = client
        self._selector = selector
        self._options = options
        self._want = want
        self._first: Sequence[Journal] = ()
        self._is_following = False

    def begin(self, journals: Sequence[Journal]) -> None:
        self._first = journals
        self._take(journals)

    async def follow(self) -> None:
        self._is_following = True
        async for journals in listings(self._client, self._selector, self._options.refresh_seconds):
            self._take(journals)

    def tell(self) -> None:
        listed = self.listed.items()
        self._want({name: table_of(one) for name, one in listed if name not in self.finished})

    async def starts(self, names: Sequence[str], new: Sequence[str]) -> dict[str, Progress]:
        """`start` is for what there was at first. What came later is read from its beginning."""
        client, options = self._client, self._options
        listed = [self.listed[name] for name in names if name in self.listed]
        starts = {}
        if not self._is_following and len(new) < len(names):
            starts = await progress_at(client, self._first, options.start, options.skip_gaps)
            starts = {name: starts[name] for name in starts.keys() - new}
        rest = [one for one in listed if one.name not in starts]
        starts |= await progress_at(client, rest, "beginning")
        return {one.name: starts[one.name] for one in listed}

    def _take(self, journals: Sequence[Journal]) -> None:
        if not self._options.follow:
            first = {(one.name, table_of(one)) for one in self._first}
            journals = [one for one in journals if (one.name, table_of(one)) in first]
        before, self.listed = self.listed, {journal.name: journal for journal in journals}
        if list(map(_identity, before.values())) != list(map(_identity, journals)):
            self.tell()


def _identity(journal: Journal) -> tuple[str, int, str]:
    return journal.name, journal.created_revision, table_of(journal)
