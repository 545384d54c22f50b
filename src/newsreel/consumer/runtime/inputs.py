"""A shard's sources, as batches of committed messages."""

import asyncio
from collections.abc import Callable, Generator
from typing import Any

from msgspec.structs import replace

from newsreel import extras
from newsreel.client.tables import Table, framing_of
from newsreel.consumer.runtime.context import ProcessContext
from newsreel.consumer.runtime.failures import Poison, PoisonSearch
from newsreel.consumer.runtime.progress import Checkpoint
from newsreel.consumer.spec import ShardSpec, Source
from newsreel.formats.errors import BadRecordError, OnBad
from newsreel.formats.framing import Framing
from newsreel.messages.inference import readable_framing
from newsreel.messages.position import JournalPosition, Reread
from newsreel.messages.sequencer import Replay
from newsreel.messages.subscribe.blocks import Blocks, MessageBlocks
from newsreel.messages.subscribe.feed import Ports
from newsreel.messages.subscribe.reader import WAIT, CommittedReader
from newsreel.model.errors import JournalNotFoundError, OffsetNotAvailableError
from newsreel.model.values import Journal

_OPEN_TRANSACTION_BYTES = 16 << 20


class BadMessageError(Exception):
    """The next message cannot be consumed. All before it were."""

    def __init__(self, journal: str, offset: int, reason: str) -> None:
        super().__init__(journal, offset, reason)
        self.journal, self.offset, self.reason = journal, offset, reason


class Inputs(CommittedReader):
    """It belongs to the shard's thread, where it also decodes. `wake` says to `poll` again."""

    def __init__(
        self,
        process: ProcessContext,
        spec: ShardSpec,
        checkpoint: Checkpoint,
        search: PoisonSearch,
        wake: Callable[[], object],
        set_aside: Callable[[str, int, str, Any], None] | None,
        on_bad: OnBad,
    ) -> None:
        ports = Ports(process.client, process.loop.call_soon_threadsafe, wake, False)
        super().__init__(ports, _OPEN_TRANSACTION_BYTES)
        # Of the last batch.
        self.journal = ""
        self._items: list[Any] = []
        self._process = process
        self._definition = process.definition
        self._sources = {source.journal: source for source in spec.sources}
        self._framings: dict[str, Framing] = {}
        self._checkpoint = checkpoint
        self._search = search
        self._set_aside = set_aside
        self._on_bad = on_bad
        self._read_through = dict(checkpoint.read_through)
        self._steps = self._run()

    def poll(self) -> Any:
        """The next batch, or None if there is none yet. After it raises, it gives no more."""
        try:
            return next(self._steps, None)
        except BadRecordError as error:
            remedy = 'To go on without such records, give the class `bad_records = "skip"`.'
            reason = f"{undecodable(error)}. {remedy}"
            raise BadMessageError(error.journal, error.offset, reason) from None

    def last_offsets(self) -> list[int]:
        return self._cursors[self.journal].blocks.offsets(self._items)

    def read_through(self) -> dict[str, int]:
        for name, cursor in self._cursors.items():
            if (offset := cursor.drained_offset) > self._read_through.get(name, -1):
                self._read_through[name] = offset
        return dict(self._read_through)

    def positions(self) -> dict[str, JournalPosition]:
        """Sources that the spec has dropped keep theirs, in case they come back."""
        for cursor in self._cursors.values():
            cursor.thin_producers()
        own = {name: cursor.position() for name, cursor in self._cursors.items()}
        self._read_through.update((name, at.offset) for name, at in own.items() if not at.owed)
        return self._checkpoint.sources | own

    def close(self) -> None:
        self._steps.close()
        self._stop_feeds()

    def _run(self) -> Generator[Any]:
        described = self._process.start(self._describe_all())
        described.add_done_callback(lambda _: self._ports.wake())
        while not described.done():
            yield WAIT
        self._framings = {journal.name: framing for journal, framing in described.result()}
        yield from self._read([journal for journal, _ in described.result()])

    @property
    def _is_arrow(self) -> bool:
        return self._definition.arrow

    def _start(self, journal: Journal) -> JournalPosition:
        return _start(
            self._sources[journal.name], journal, self._checkpoint.sources.get(journal.name)
        )

    def _framing(self, journal: Journal) -> Framing:
        framing = self._cursors[journal.name].blocks.framing
        return framing._with_schema(journal.spec.schema) if journal.spec.schema else framing

    def _ended(self, name: str) -> None:
        raise _missing(name)

    def _describe(self, name: str) -> Generator[None, None, Journal]:
        try:
            return (yield from super()._describe(name))
        except JournalNotFoundError:
            raise _missing(name) from None

    async def _describe_all(self) -> list[tuple[Journal, Framing]]:
        return await asyncio.gather(*map(self._describe_source, self._sources.values()))

    async def _describe_source(self, source: Source) -> tuple[Journal, Framing]:
        client, name = self._process.client, source.journal
        try:
            journal = await client.journal(name)
        except JournalNotFoundError:
            raise _missing(name) from None
        saved = self._checkpoint.sources.get(name)
        # A read that follows would wait there without a word, and then begin inside a record.
        if saved and saved.offset > source.min_offset:
            head = (await client.head(name)).offset
            if saved.offset > head:
                raise OffsetNotAvailableError(
                    f"the shard has read {name!r} up to {saved.offset}, but it ends at {head}, so "
                    "it is another journal now. Restore the old one, or run "
                    "`newsreel shards retry --rebuild`."
                )
        if self._is_arrow:
            return journal, await readable_framing(client, Table(name, [journal], f"name={name}"))
        return journal, framing_of(journal, self._definition.cls.message_type)

    def _blocks(self, journal: Journal) -> Blocks:
        name, framing = journal.name, self._framings[journal.name]
        if not self._definition.arrow:
            return MessageBlocks(name, framing, self._on_bad)
        extras.ARROW.require()
        from newsreel.messages.subscribe.arrow_blocks import ArrowBlocks

        columns = self._definition.cls.columns
        wanted = list((framing.schema or {}) if columns is None else columns)
        return ArrowBlocks(name, framing, self._on_bad, wanted)

    def _deliver(self, blocks: Blocks, owed: list[Any]) -> tuple[Any, int]:
        journal, items = blocks.journal, owed[: self._definition.batch_size]
        if self._search.is_in(journal):
            offsets = blocks.offsets(items)
            items = items[: self._search.batch_size(journal, offsets)]
            if poison := self._search.poison(journal, offsets[0]):
                return self._pass_poison(blocks, items, offsets[0], poison)
        batch, used = blocks.deliver(items)
        # A copy, since the application may sort or empty its list.
        self.journal, self._items = journal, items[:used]
        return batch, used

    def _pass_poison(
        self, blocks: Blocks, items: list[Any], offset: int, poison: Poison
    ) -> tuple[Any, int]:
        if not (self._set_aside and poison.is_to_blame):
            raise BadMessageError(blocks.journal, offset, poison.reason)
        batch, _ = blocks.deliver(items)
        for value in batch.to_pylist() if self._definition.arrow else [one.value for one in batch]:
            self._set_aside(blocks.journal, offset, poison.reason, value)
        self._search.passed = True
        return [], 1


def _start(source: Source, journal: Journal, saved: JournalPosition | None) -> JournalPosition:
    floor = source.min_offset
    if saved is None:
        return JournalPosition(max(floor, journal.first))
    owed: list[Reread | Replay] = []
    for due in saved.owed:
        if isinstance(due, Reread):
            owed += [Reread(kept)] if (kept := [one for one in due.offsets if one >= floor]) else []
        elif due.end > floor:
            owed.append(replace(due, begin=max(floor, due.begin)))
    # A transaction that is open at the floor loses its beginning, which may have been pruned.
    producers = [
        replace(one, begin=floor) if 0 <= one.begin < floor else one for one in saved.producers
    ]
    return JournalPosition(max(floor, saved.offset), producers, owed)


def undecodable(error: BadRecordError) -> str:
    return f"the record does not decode: {error.reason}"


def _missing(name: str) -> JournalNotFoundError:
    return JournalNotFoundError(
        f"the source {name!r} does not exist. Create it, or give the shard `delete: true` with "
        "`newsreel shards edit`.",
        journal=name,
    )
