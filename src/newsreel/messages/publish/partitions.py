"""Which of a selector's journals a record goes to."""

import random
from typing import Any

from newsreel.client.tables import framing_of
from newsreel.formats.framing import Framing
from newsreel.formats.key_column import check_mapping_agrees, key_getter, key_parser, recorded_key
from newsreel.formats.mapping import partition_of
from newsreel.model.errors import NotAllowedError
from newsreel.model.spec import Flags
from newsreel.model.values import Journal

_MAX_CACHED_KEYS = 1 << 16
_MAX_CACHED_KEY_LENGTH = 256


class Partitions:
    """The journals of one listing that take appends, and the keys seen since."""

    def __init__(self, journals: list[Journal], mapping: str) -> None:
        writable = [j for j in journals if j.spec.flags != Flags.O_RDONLY]
        self.specs = [journal.spec for journal in writable]
        if not self.specs:
            raise NotAllowedError(
                f"cannot publish to {journals[0].name!r}: it is read-only. Change its flags."
            )
        self.names = [spec.name for spec in self.specs]
        self.mapping = mapping
        shared: dict[str, Framing] = {}
        self.targets: list[tuple[str, Framing]] = []
        for journal, spec in zip(writable, self.specs, strict=True):
            look = repr((spec.labels, spec.schema))
            shared[look] = shared.get(look) or framing_of(journal)
            self.targets.append((spec.name, shared[look]))
        self.by_key: dict[str | int, tuple[str, Framing]] = {}
        self.key_column = recorded_key(self.specs)
        check_mapping_agrees(self.key_column, mapping)
        self.parse_key = key_parser(self.specs)
        has_choice = len(self.specs) > 1
        self._key_of = key_getter(self.key_column) if self.key_column and has_choice else None

    def choose(self, value: Any, key: Any) -> tuple[str, Framing]:
        if key is None and self._key_of is not None:
            key = self._key_of(value)
        # Other types are left out because True and 1, for one, are equal but hash apart.
        is_simple = type(key) is str or type(key) is int
        if is_simple and (target := self.by_key.get(key)):
            return target
        if key is None or self.mapping == "random":
            return self.choose_any()
        meant = key if self.parse_key is None else self.parse_key(key)
        target = self.targets[partition_of(meant, self.names, self.mapping)]
        is_short = type(key) is int or (is_simple and len(key) <= _MAX_CACHED_KEY_LENGTH)
        if is_short and len(self.by_key) < _MAX_CACHED_KEYS:
            self.by_key[key] = target
        return target

    def choose_any(self) -> tuple[str, Framing]:
        return self.targets[int(random.random() * len(self.targets))]
