"""Which of a selector's journals a record goes to."""

import random
import re
from typing import Any, NoReturn, TypeAlias

from msgspec.structs import replace

from newsreel.client.tables import framing_of
from newsreel.formats.enclosing import Encloser
from newsreel.formats.errors import RecordError
from newsreel.formats.framing import Framing
from newsreel.formats.keys.label import check_mapping_agrees, recorded_key
from newsreel.formats.keys.latest_key import LatestKey
from newsreel.formats.keys.mapping import partition_of
from newsreel.formats.keys.table_key import TableKey
from newsreel.model.errors import InvalidInputError, NotAllowedError
from newsreel.model.spec import Flags
from newsreel.model.table import TableRecord
from newsreel.model.table_changes import from_specs
from newsreel.model.transactions import Partitioning
from newsreel.model.values import Journal

_MAX_CACHED_KEYS = 1 << 16
_MAX_CACHED_KEY_LENGTH = 256
_UNKNOWN_COLUMN = re.compile(r"the schema has no column '([^']*)'")

Rule: TypeAlias = TableKey | LatestKey


class Partitions:
    """The journals of one listing that take appends, and the keys seen since.

    With a `rule`, the table says where each row goes. Otherwise the caller's key and `mapping` do,
    and the tables' names are then put in `keyed`, for their appends to say so.
    """

    def __init__(
        self, journals: list[Journal], mapping: str, keyed: set[str] | None = None
    ) -> None:
        self.keyed = set() if keyed is None else keyed
        self.has_met_key = False
        self.listing = {one.name: one for one in journals if one.spec.flags != Flags.O_RDONLY}
        if not self.listing:
            raise NotAllowedError(
                f"cannot publish to {journals[0].name!r}: it is read-only. Change its flags."
            )
        self.specs = [journal.spec for journal in self.listing.values()]
        self.names = list(self.listing)
        self.mapping = mapping
        self.tables = {one.table.name: one.table for one in self.listing.values() if one.table}
        self.partitionings = {name: Partitioning.of(record) for name, record in self.tables.items()}
        self._read_only = {one.name for one in journals} - self.listing.keys()
        self._versions = versions_of(journals)
        shared: dict[str, Framing] = {}
        self.targets: list[tuple[str, Framing]] = []
        for name, journal in self.listing.items():
            look = repr((journal.spec.labels, journal.spec.schema))
            shared[look] = shared.get(look) or framing_of(journal)
            self.targets.append((name, shared[look]))
        self.framings = dict(self.targets)
        enclosers = {id(framing): Encloser(framing) for framing in shared.values()}
        self.enclosers = {name: enclosers[id(framing)] for name, framing in self.targets}
        self.by_key: dict[str | int, tuple[str, Framing]] = {}
        self.rule = self._rule()
        # Then no envelope repeats them.
        self.rows_hold_keys = isinstance(self.rule, TableKey) and self.rule.kind is not None
        by_name = {target[0]: target for target in self.targets}
        self._ruled = list(map(by_name.get, self.rule.partitions)) if self.rule else []
        self.has_no_choice = len(self._ruled or self.targets) == 1

    def is_of(self, journals: list[Journal]) -> bool:
        return self._versions == versions_of(journals)

    def is_partitioned_as(self, other: "Partitions") -> bool:
        """Whether no change of a table has moved keys between the two."""
        mine, theirs = self.partitionings, other.partitionings
        return mine.keys() == theirs.keys() and all(
            mine[n].is_partitioned_as(theirs[n]) for n in mine
        )

    def choose(self, value: Any, key: Any) -> tuple[str, Framing]:
        if (rule := self.rule) is not None:
            if key is None and self.has_no_choice:
                return self.targets[0]
            partition = rule.partition_of(value, key)
            return self._ruled[partition] or self._refuse(rule.partitions[partition])
        # Other types are left out because True and 1, for one, are equal but hash apart.
        is_simple = type(key) is str or type(key) is int
        if is_simple and (target := self.by_key.get(key)):
            return target
        if key is None or self.mapping == "random":
            return self.choose_any()
        target = self.targets[partition_of(key, self.names, self.mapping)]
        if not self.has_met_key:
            self.meet_key()
        is_short = type(key) is int or (is_simple and len(key) <= _MAX_CACHED_KEY_LENGTH)
        if is_short and len(self.by_key) < _MAX_CACHED_KEYS:
            self.by_key[key] = target
        return target

    def meet_key(self) -> None:
        """Call it before queueing a row that has a key, even if there is only one journal."""
        if self.rule is None and self.mapping != "random":
            self.keyed.update(self.tables)
        self.has_met_key = True

    def choose_any(self) -> tuple[str, Framing]:
        return self.targets[int(random.random() * len(self.targets))]

    def target(self, partition: int) -> tuple[str, Framing]:
        """By its index among the rule's partitions, or else among `names`."""
        if self.rule is None:
            return self.targets[partition]
        return self._ruled[partition] or self._refuse(self.rule.partitions[partition])

    def explained(self, error: RecordError) -> RecordError:
        """The refusal of a column, with what became of it if the table once had it."""
        unknown = _UNKNOWN_COLUMN.match(str(error))
        for record in self.tables.values():
            for column in reversed(record.columns):
                if unknown and any(one.name == unknown[1] for one in column.versions):
                    fate = f"renamed to {column.name!r}. Use that name."
                    return RecordError(
                        f"table {record.name!r} has no column {unknown[1]!r} any more: it was "
                        + ("dropped. Leave it out." if column.dropped_at else fate)
                    )
        return error

    def _rule(self) -> Rule | None:
        journals = list(self.listing.values())
        rule = next(filter(None, map(rule_of, self.tables.values())), None)
        if rule and (stray := [one.name for one in journals if one.name not in rule.partitions]):
            raise InvalidInputError(
                f"the selector matches {stray[0]!r} as well as the partitions of a table that "
                "deals its rows by key. Select one table."
            )
        if rule is None and (key := recorded_key(self.specs)):
            # No record says which the partitions are, so the labels are all that is known.
            spec = max(self.specs, key=lambda one: key in (one.schema or ()))
            record = replace(from_specs("", [spec]), key=key, partitions=tuple(self.names))
            rule = TableKey(record)
        if isinstance(rule, TableKey):
            check_mapping_agrees(rule.column, self.mapping)
        return rule

    def _refuse(self, journal: str) -> NoReturn:
        if journal in self._read_only:
            raise NotAllowedError(
                f"a row's key belongs in {journal!r}, which is read-only. Change its flags."
            )
        raise InvalidInputError(
            f"a row's key belongs in {journal!r}, which the selector does not match, or which "
            "this client may not list. Select the whole table."
        )


def rule_of(record: TableRecord | None) -> Rule | None:
    if record is not None and record.key is not None:
        return TableKey(record)
    return LatestKey(record) if record is not None and record.latest_per is not None else None


def versions_of(journals: list[Journal]) -> list[Any]:
    """All that a writer goes by. Equal for two listings unless something has changed."""
    return [(one.spec, one.table and one.table.stamp) for one in journals]
