"""Which of a table's keys a shard's state is made of, and which rows before a cut have them."""

import hashlib
from collections.abc import Collection, Mapping

import msgspec
from msgspec.structs import replace

from newsreel.formats.errors import RecordError
from newsreel.formats.evolved import table_framing
from newsreel.formats.framing import Unreadable
from newsreel.formats.keys.table_key import TableKey
from newsreel.formats.undecoded import Undecoded
from newsreel.messages.subscribe.blocks import Message, MessageBlocks
from newsreel.model.errors import TableChangedError
from newsreel.model.table import TableRecord

REBUILD = "`newsreel shards retry --rebuild --app NAME` makes the state again from the table"


class KeyShare(msgspec.Struct, frozen=True, omit_defaults=True):
    """State was begun at the version `since` of the table `id`, whose keys were dealt as `deal`.

    With no `deal`, a key's rows have gone to several shards. A shard that is `whole` reads every
    partition. One that `sifts` began after a cut: it takes its keys' rows from every partition
    before that. `unsifted` has the partitions that it has not finished, with the cut's offsets.
    """

    id: str
    since: int
    deal: str
    keyed: bool = False
    whole: bool = False
    sifts: bool = False
    unsifted: dict[str, int] = {}


class SourcesBehindError(TableChangedError):
    """A shard that read every partition can go on once its spec has the new ones."""


def first_share(record: TableRecord, own: Collection[str], firsts: Mapping[str, int]) -> KeyShare:
    """For a shard with no state. `firsts` has each partition's start, if it `needs_history`."""
    share = _share(record, own, record.version)
    if not needs_history(record, own):
        return share
    history = {
        name: at for name, at in record.cuts[-1].offsets.items() if firsts.get(name, at) < at
    }
    if not history:
        return share
    if not _can_sift(record):
        return replace(share, deal="")
    return replace(share, deal=_deal(record, own), sifts=True, unsifted=history)


def needs_history(record: TableRecord, own: Collection[str]) -> bool:
    return bool(record.cuts) and not set(own).issuperset(record.partitions)


def share_before_records(record: TableRecord, own: Collection[str]) -> KeyShare:
    """For state that was begun when the table had no record, and so before any cut."""
    share = _share(record, own, 0)
    if not record.cuts:
        return share
    first = record.cuts[0]
    return replace(share, keyed=first.key is not None, whole=len(own) >= first.partitions)


def followed(share: KeyShare, record: TableRecord, own: Collection[str], routes: bool) -> KeyShare:
    """The share under the table's present record. `routes` says that queries go by key."""
    now = _share(record, own, record.version)
    if share.deal == _deal(record, own if share.sifts else ()) and not _has_moved(record, share):
        return replace(share, whole=now.whole)
    if now.whole and not share.sifts:
        return now
    if not (routes or share.keyed or record.had_keys_before_layout):
        return replace(share, deal="", whole=False)
    table, journal = record.name, min(own)
    if share.whole:
        raise SourcesBehindError(
            f"table {table!r} has gained partitions, and this shard's state has all its keys. "
            "Add them to its sources with `newsreel shards edit`, and delete any other shard "
            "that reads them.",
            journal=journal,
        )
    if not _can_sift(record):
        raise TableChangedError(
            f"the partitions of table {table!r} have changed, so a key's rows lie in several, and "
            "it has no key column to sort them by. Give it the label key-column and rebuild the "
            "shards, or apply one shard that reads every partition.",
            journal=journal,
        )
    raise TableChangedError(
        f"the partitions or key of table {table!r}, or this shard's sources, have changed, so its "
        f"state is of other keys than it reads now. {REBUILD}.",
        journal=journal,
    )


def unsifted(shares: Mapping[str, KeyShare]) -> dict[str, int]:
    return {name: at for share in shares.values() for name, at in share.unsifted.items()}


def _share(record: TableRecord, own: Collection[str], since: int) -> KeyShare:
    whole = set(own).issuperset(record.partitions)
    return KeyShare(record.id, since, _deal(record, ()), record.key is not None, whole)


def _can_sift(record: TableRecord) -> bool:
    return record.key is not None and TableKey(record).kind is not None


def _has_moved(record: TableRecord, share: KeyShare) -> bool:
    """Whether keys were dealt otherwise for a while, even if they are as they were again."""
    today = len(record.partitions), _first_name(record, record.key, record.version)
    return any(
        (cut.partitions, _first_name(record, cut.key, cut.version - 1)) != today
        for cut in record.cuts
        if cut.version > share.since
    )


def _deal(record: TableRecord, own: Collection[str]) -> str:
    """A digest, since every checkpoint holds it."""
    key = _first_name(record, record.key, record.version)
    return hashlib.sha256(msgspec.json.encode([key, record.partitions, sorted(own)])).hexdigest()[
        :16
    ]


def _first_name(record: TableRecord, name: str | None, version: int) -> str | None:
    """What tells the column that had this name at that version, however it is renamed."""
    for column in record.columns:
        past = [one for one in column.versions if one.since <= version]
        if past and past[-1].name == name and not 0 < column.dropped_at <= version:
            return past[0].stored.lower()
    return name and name.lower()


class Sieve:
    """For one journal, whose rows from the offset `cut` on are where their keys are today.

    It decodes for itself, since the application's class or columns may leave the key out.
    """

    def __init__(self, record: TableRecord, journal: str, cut: int, own: Collection[str]) -> None:
        self._blocks = MessageBlocks(journal, table_framing(record), None)
        self._key = TableKey(record)
        self._cut = cut
        self._own = own

    def __call__(self, undecoded: Undecoded, final: bool) -> set[int]:
        """The offsets of the records that are other shards'."""
        messages = self._blocks.decode(undecoded, final).items
        return {one.offset for one in messages if self._home(one) not in self._own}

    def _home(self, message: Message) -> str:
        """A record with no key to go by stays in its journal, so that just one shard meets it."""
        value = message.value
        if message.offset >= self._cut or type(value) is Unreadable:
            return message.journal
        try:
            return self._key.partitions[self._key.partition_of(value)]
        except RecordError:
            return message.journal
