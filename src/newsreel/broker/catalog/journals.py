"""Checks changes to journals' specs, and writes them to the keyspace."""

import asyncio
import bisect
import collections
import contextlib
from collections.abc import Awaitable, Callable, Iterator, Sequence

from newsreel.broker.context import Context
from newsreel.broker.scheduling import in_turns
from newsreel.broker.storage.calls import Work
from newsreel.cluster.keyspace.base import (
    MAX_TRANSACTION_BYTES,
    MAX_TRANSACTION_OPERATIONS,
    Delete,
    Put,
)
from newsreel.model import envelope
from newsreel.model.errors import (
    ConflictError,
    InvalidInputError,
    InvalidSpecError,
    NewerFormatError,
    StoreError,
)
from newsreel.model.fragment import Codec
from newsreel.model.labels import CONTENT_TYPE
from newsreel.model.schema import check_evolution
from newsreel.model.spec import MAX_SPEC_BYTES, Change, Flags, JournalSpec, spec_too_large
from newsreel.model.values import Applied
from newsreel.store.fragments import list_fragments
from newsreel.store.index import FragmentIndex
from newsreel.store.tenancy import POLL_SECONDS, holder_of
from newsreel.store.urls import local_folder

# Every creation rewrites this key, so that two brokers cannot make nested names at once.
_CREATION_KEY = "journal-names"
# How long a change waits for a store's notes, and then for the answer of the cluster they name.
_LOOK_SECONDS = 1.0
_ANSWER_SECONDS = 2 * POLL_SECONDS


class Catalog:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._creations = context.mirror.key_range(_CREATION_KEY, str)
        self.on_deleted: list[Callable[[str], None]] = []
        # Each raises if a store has lost something of the journals that are written to it.
        self.store_checks: list[Callable[[str, list[str]], Awaitable[None]]] = []
        self._applying = asyncio.Lock()
        # Of every journal that has a spec or has had bytes, in order.
        self.names: list[str] = []
        context.specs.on_change(self._track_name)
        context.epochs.on_change(self._track_name)

    async def apply(
        self,
        changes: Sequence[Change],
        dry_run: bool,
        check: Callable[[Change], None] = lambda _: None,
    ) -> list[Applied]:
        """All is checked first. Changes that fit one transaction then apply all or none."""
        context = self._context
        await _check_request(changes)
        outcomes: dict[str, Applied] = {}
        async with self._applying:
            while len(outcomes) < len(changes):
                await context.mirror.catch_up()
                left = [change for change in changes if change.name not in outcomes]
                # Before judging, so that a name made meanwhile fails the write.
                creation = self._creations.revision("")
                writes = []
                new_stores: dict[str, str] = {}
                async for change in in_turns(left):
                    check(change)
                    outcome = self._judge(change)
                    revision = context.specs.revision(change.name)
                    store = self._written_store(change.spec)
                    if store and store != self._written_store(context.spec(change.name)):
                        new_stores.setdefault(store, change.name)
                    if outcome == "updated" and change.spec is not None:
                        await self._check_history_stays(change.spec)
                    if dry_run or outcome == "unchanged":
                        outcomes[change.name] = Applied(change.name, outcome, revision)
                    else:
                        writes.append((change, outcome, revision))
                await asyncio.gather(*(self._check_vacant(*one) for one in new_stores.items()))
                await self._write(writes, creation, outcomes)
        return [outcomes[change.name] for change in changes]

    def _judge(self, change: Change) -> str:
        context, name, spec = self._context, change.name, change.spec
        context.require_readable(name)
        # A journal that is deleted already may be this very change's doing, whose answer was lost.
        if spec is None and not context.record(name).number:
            context.require_spec(name, suggest=True)
        current, revision = context.spec(name), context.specs.revision(name)
        if spec == current and _same_column_order(spec, current):
            return "unchanged"
        if change.revision not in (None, revision):
            found = f"is at revision {revision}" if current else "does not exist"
            raise ConflictError(
                f"{name!r} {found}, where revision {change.revision} was expected. "
                "List it again and redo the change, or leave the revision out."
            )
        if spec is None:
            return "deleted"
        try:
            _check_storable(spec, context)
            if current is None:
                if isinstance(newer := self._creations.unreadable.get(""), NewerFormatError):
                    raise newer.with_traceback(None)
                _check_not_nested(name, self.names)
                return "created"
            check_evolution(current.schema, spec.schema, spec.label(CONTENT_TYPE))
        except InvalidSpecError as error:
            raise InvalidSpecError(f"journal {name!r}: {error}", field=error.field) from None
        return "updated"

    def _written_store(self, spec: JournalSpec | None) -> str | None:
        """Where the spec would have files written, unless that is the cluster's own store."""
        if spec is None or spec.flags == Flags.O_RDONLY:
            return None
        # A stored spec may be older than the operator's rules.
        with contextlib.suppress(InvalidInputError, StoreError):
            store = self._context.resolve(spec.fragment.stores)[0]
            return None if store == self._context.settings.store else store
        return None

    async def _check_vacant(self, store: str, name: str) -> None:
        """A store that gives no answer passes, since every write to it is checked again."""
        context = self._context
        try:
            with contextlib.suppress(StoreError, NewerFormatError, TimeoutError):
                async with asyncio.timeout(_LOOK_SECONDS):
                    holder = await context.in_store(Work.CHECK, [store], lambda: holder_of(store))
                if holder is not None:
                    async with asyncio.timeout(_ANSWER_SECONDS):
                        await context.require_vacant(store)
        except InvalidInputError as error:
            message = f"journal {name!r}: fragment.stores: {error}"
            raise InvalidSpecError(message, field="fragment.stores") from None

    async def _check_history_stays(self, spec: JournalSpec) -> None:
        context, name = self._context, spec.name
        kept = context.resolve(spec.fragment.stores)
        dropped = set(context.stores(name)) - set(kept)
        if not dropped or not context.record(name).number:
            return
        try:
            left = await context.in_store(Work.LIST, dropped, lambda: list_fragments(dropped, name))
        except StoreError as error:
            if error.temporary:
                raise
            # It may be the very mistake that is being corrected.
            return
        if not left:
            return
        index = await context.in_store(
            Work.LIST, kept, lambda: FragmentIndex(list_fragments(kept, name))
        )
        for file in left:
            if index.missing(file.begin, file.end):
                raise InvalidSpecError(
                    f"journal {name!r}: fragment.stores: {file.store} has files that the new "
                    "stores lack. Keep it in the list after them, or copy its files first.",
                    field="fragment.stores",
                )

    async def _write(
        self, writes: Sequence[tuple[Change, str, int]], creation: int, outcomes: dict[str, Applied]
    ) -> None:
        """Stops at a transaction that lost a race, for the caller to judge the rest again."""
        specs, mirror = self._context.specs, self._context.mirror
        for batch in _transactions(writes):
            expect = {specs.key(change.name): revision for change, _, revision, _ in batch}
            operations: list[Put | Delete] = [
                Put(specs.key(change.name), value) if value else Delete(specs.key(change.name))
                for change, _, _, value in batch
            ]
            creates = any(outcome == "created" for _, outcome, _, _ in batch)
            if creates:
                expect[_CREATION_KEY] = creation
                operations.append(Put(_CREATION_KEY, envelope.encode("")))
            revision = await mirror.keyspace.transact(expect, operations)
            if revision is None:
                return
            creation = revision if creates else creation
            for change, outcome, _, _ in batch:
                outcomes[change.name] = Applied(change.name, outcome, revision)
            await mirror.reach(revision)
            for change, *_ in batch:
                for callback in self.on_deleted if change.spec is None else ():
                    callback(change.name)

    def _track_name(self, name: str) -> None:
        context, names = self._context, self.names
        at = bisect.bisect_left(names, name)
        listed = names[at : at + 1] == [name]
        if name in context.specs or context.record(name).number or not context.is_readable(name):
            if not listed:
                names.insert(at, name)
        elif listed:
            del names[at]


def _same_column_order(one: JournalSpec | None, other: JournalSpec | None) -> bool:
    return one is None or other is None or [*(one.schema or ())] == [*(other.schema or ())]


def _transactions(
    writes: Sequence[tuple[Change, str, int]],
) -> Iterator[list[tuple[Change, str, int, bytes]]]:
    batch: list[tuple[Change, str, int, bytes]] = []
    size = 0
    for change, outcome, revision in writes:
        value = envelope.encode(change.spec) if change.spec else b""
        if len(batch) == MAX_TRANSACTION_OPERATIONS - 1 or size > MAX_TRANSACTION_BYTES // 2:
            yield batch
            batch, size = [], 0
        batch.append((change, outcome, revision, value))
        size += len(value) + 2 * len(change.name.encode())
    if batch:
        yield batch


async def _check_request(changes: Sequence[Change]) -> None:
    for name, count in collections.Counter(change.name for change in changes).items():
        if count > 1:
            raise InvalidInputError(f"{name!r} is given {count} times. Give each journal once.")
    kept = sorted(change.name for change in changes if change.spec is not None)
    async for change in in_turns(changes):
        if change.spec is not None:
            if change.spec.name != change.name:
                raise InvalidInputError(f"a change of {change.name!r} has another journal's spec.")
            _check_not_nested(change.name, kept)


def _check_not_nested(name: str, ordered_names: Sequence[str]) -> None:
    def first_from(start: str) -> str:
        at = bisect.bisect_left(ordered_names, start)
        return ordered_names[at] if at < len(ordered_names) else ""

    folders = [name[:at] for at, character in enumerate(name) if character == "/"]
    clashes = [folder for folder in folders if first_from(folder) == folder]
    if (below := first_from(f"{name}/")).startswith(f"{name}/"):
        clashes.append(below)
    if clashes:
        raise InvalidSpecError(
            f"name: {name!r} and {clashes[0]!r} would keep their files one inside the other's "
            "folder, where each would read the other's; a deleted journal's files count too. "
            "Choose a name beside it instead.",
            field="name",
        )


def _check_storable(spec: JournalSpec, context: Context) -> None:
    if len(envelope.encode(spec)) > MAX_SPEC_BYTES:
        raise spec_too_large()
    try:
        stores = context.resolve(spec.fragment.stores)
        folders = [local_folder(url) for url in stores]
        for url in stores:
            context.policy.check(url)
    except (InvalidInputError, StoreError) as error:
        raise InvalidSpecError(f"fragment.stores: {error}", field="fragment.stores") from None
    if folders[0] and spec.fragment.compression_codec == Codec.GZIP_OFFLOAD_DECOMPRESSION:
        raise InvalidSpecError(
            "fragment.compression_codec: a folder cannot decompress for its readers. Use GZIP.",
            field="fragment.compression_codec",
        )
