"""Picks a shard's own rows from before a cut, where any partition may hold its keys."""

from collections.abc import Collection

from newsreel.formats.errors import RecordError
from newsreel.formats.evolved import table_framing
from newsreel.formats.framing import NOTHING, Unreadable
from newsreel.formats.table_key import TableKey
from newsreel.formats.undecoded import Undecoded
from newsreel.messages.subscribe.blocks import Message, MessageBlocks
from newsreel.model.table import TableRecord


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
        if message.offset >= self._cut or value is NOTHING or type(value) is Unreadable:
            return message.journal
        try:
            return self._key.partitions[self._key.partition_of(value)]
        except RecordError:
            return message.journal
