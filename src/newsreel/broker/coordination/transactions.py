"""Which transactions are decided and not yet finished, and which keys are taken. No I/O."""

import collections
import itertools
from collections.abc import Iterator

import msgspec

from newsreel.model.fragment import Codec
from newsreel.model.transactions import Part

# For each of the kind's logs.
MAX_KEYS = 25_000
KEY_SECONDS = 86400.0
MAX_UNFINISHED_BYTES = 32 << 20
# What a transaction, and each of its parts, costs beyond its bytes.
_OVERHEAD_BYTES = 512
_KEYS_PER_ENTRY = 1000


class Key(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """An idempotency key, as the hash `name`, and the `transaction` that took it."""

    name: bytes
    transaction: bytes
    at: float
    digest: bytes
    answer: bytes


class Decided(msgspec.Struct, tag="decided", omit_defaults=True, gc=False):
    """The commit point. `id` is a hash of the request, so that a retry has the same.

    Its caller may not cut the tables of the journals `uncuttable`.
    """

    id: bytes
    at: float
    parts: list[Part]
    acks: bytes
    codec: Codec = Codec.NONE
    uncuttable: tuple[str, ...] = ()
    key: Key | None = None

    @property
    def cost(self) -> int:
        own = (part.size + len(part.journal) + _OVERHEAD_BYTES for part in self.parts)
        return sum(own) + _OVERHEAD_BYTES


class Finished(msgspec.Struct, tag="finished", gc=False):
    id: bytes


class Keys(msgspec.Struct, tag="keys", gc=False):
    keys: list[Key]


Entry = Decided | Finished | Keys


class Transactions:
    def __init__(self) -> None:
        self.unfinished: dict[bytes, Decided] = {}
        self._unfinished_bytes = 0
        self._keys: collections.OrderedDict[bytes, Key] = collections.OrderedDict()

    @property
    def has_duties(self) -> bool:
        return bool(self.unfinished)

    @property
    def is_full(self) -> bool:
        return self._unfinished_bytes >= MAX_UNFINISHED_BYTES

    def holder_of(self, name: bytes, now: float) -> Key | None:
        key = self._keys.get(name)
        return key if key is not None and now - key.at < KEY_SECONDS else None

    def rival_of(self, proposed: Decided) -> Key | None:
        """The key of an earlier transaction, if that must keep this one from committing."""
        holder = proposed.key and self.holder_of(proposed.key.name, proposed.at)
        return holder if holder and holder.transaction != proposed.id else None

    def apply(self, entry: Entry) -> None:
        if isinstance(entry, Keys):
            for key in entry.keys:
                self._remember(key)
            return
        if (earlier := self.unfinished.pop(entry.id, None)) is not None:
            self._unfinished_bytes -= earlier.cost
        if isinstance(entry, Decided):
            self.unfinished[entry.id] = entry
            self._unfinished_bytes += entry.cost
            if entry.key is not None:
                self._remember(entry.key)

    def snapshot(self) -> Iterator[Entry]:
        for decided in self.unfinished.values():
            yield msgspec.structs.replace(decided, key=None)
        keys = iter(self._keys.values())
        while some := list(itertools.islice(keys, _KEYS_PER_ENTRY)):
            yield Keys(some)

    def _remember(self, key: Key) -> None:
        keys = self._keys
        keys.pop(key.name, None)
        keys[key.name] = key
        while len(keys) > MAX_KEYS or key.at - next(iter(keys.values())).at >= KEY_SECONDS:
            keys.popitem(last=False)
