"""Some changes of type are safe only for some values. This looks for the others in a table."""

import asyncio
import contextlib
import decimal
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from newsreel.client.journals import JournalClient
from newsreel.client.tables import Table, framing_of
from newsreel.formats.digits import keeps
from newsreel.formats.errors import RecordError
from newsreel.formats.framing import PARSE_ERRORS, Unreadable, exact_reader
from newsreel.formats.uuids import ACK_TXN
from newsreel.formats.values import fitter
from newsreel.messages.subscribe.assembler import Assembler
from newsreel.messages.subscribe.blocks import MessageBlocks
from newsreel.model.errors import InvalidInputError
from newsreel.model.schema import DataType, parse_type, row_type
from newsreel.model.table import TableRecord
from newsreel.model.table_changes import depends_on_rows, rounded
from newsreel.model.values import Chunk

# The last rows are read while writers wait, so it first catches up to within this.
_NEAR_BYTES = 1 << 20
_MAX_ROUNDS = 5


class RowCheck:
    """It reads uncommitted rows too, since they may commit later. It reads each row once."""

    def __init__(self, client: JournalClient) -> None:
        self._client = client
        self._subject: object = None
        self._scans: dict[str, _Scan] = {}

    @property
    def is_needed(self) -> bool:
        return bool(self._scans)

    async def begin(self, table: Table, changed: TableRecord) -> None:
        """Check the rows so far against what the table is to become, while its writers go on."""
        record = table.record
        assert record is not None
        subject = (record.id, record.columns, record.partitions, changed.schema)
        if subject != self._subject:
            self._subject, self._scans = subject, {}
            if depends_on_rows(record, changed):
                rule = (_Widening if record.columns else _FirstSchema)(table, changed)
                self._scans = {one.name: _Scan(one.name, rule) for one in table.journals}
        for _ in range(_MAX_ROUNDS):
            heads = {name: (await self._client.head(name)).offset for name in self._scans}
            behind = sum(heads[name] - scan.offset for name, scan in self._scans.items())
            await self.finish(heads)
            if behind <= _NEAR_BYTES:
                return

    async def finish(self, heads: Mapping[str, int]) -> None:
        for name, scan in self._scans.items():
            if heads[name] > scan.offset:
                chunks = self._client.read(
                    name, scan.offset or None, end=heads[name], skip_gaps=True
                )
                async with contextlib.aclosing(chunks):
                    async for chunk in chunks:
                        await asyncio.to_thread(scan.add, chunk)
                scan.offset = heads[name]


class _Widening:
    def __init__(self, table: Table, changed: TableRecord) -> None:
        record = table.record
        assert record is not None
        self.framing = table.framing()
        self._table = table.name
        names = rounded(record, changed)
        self._types = {
            old.name: (parse_type(old.type), parse_type(new.type))
            for old, new in zip(record.columns, changed.columns, strict=False)
            if old.name in names and not old.dropped_at
        }

    def check(self, row: Any, place: str) -> None:
        """A bad record is as bad afterwards as before."""
        for name, (old, new) in self._types.items() if isinstance(row, dict) else ():
            for number in _changed_numbers(row.get(name), new, old):
                raise InvalidInputError(
                    f"the column {name!r} of table {self._table!r} cannot widen from {old} to "
                    f"{new}, which would round the {number} {place}. To keep every digit, give "
                    "it decimal(38,10) in place of double, by `tables alter --widen` or "
                    "ingest's --type."
                )


class _FirstSchema:
    def __init__(self, table: Table, changed: TableRecord) -> None:
        journal = table.journals[0]
        future = replace(journal, spec=changed.applied_to(journal.spec), table=changed)
        self.framing = exact_reader(framing_of(future))
        self._old = table.framing()
        self._table = table.name
        self._row = row_type(changed.schema or {})
        self._fit = fitter(self._row, writing=True)

    def check(self, row: Any, place: str) -> None:
        try:
            if isinstance(row, Unreadable):
                self._check_was_bad(row)
                return
            self._fit(row)
        except RecordError as error:
            raise InvalidInputError(
                f"table {self._table!r} has rows and no schema, so its first columns must fit all "
                f"of them. They do not fit the row {place}: {error}"
            ) from None

    def _check_was_bad(self, record: Unreadable) -> None:
        try:
            self._old.decode(record.data)
        except PARSE_ERRORS:
            return
        raise RecordError(f"{record.reason.rstrip('.')}.")


class _Scan:
    def __init__(self, journal: str, rule: _Widening | _FirstSchema) -> None:
        self.offset = 0
        self._journal = journal
        self._rule = rule
        self._assembler = Assembler(MessageBlocks(journal, rule.framing, lambda _: None), 0)

    def add(self, chunk: Chunk) -> None:
        block = self._assembler.add(chunk)
        for index, message in enumerate(block.items):
            is_ack = block.stamps is not None and block.stamps.flags[index] == ACK_TXN
            if not is_ack:
                self._rule.check(message.value, f"at offset {message.offset} of {self._journal!r}")


def _changed_numbers(value: Any, kind: DataType, was: DataType) -> Iterator[Any]:
    """The bigints in `value`, which is of the type `was`, that `kind` has too few digits for."""
    if kind == was:
        return
    if was.fields and isinstance(value, dict):
        after = dict(kind.fields)
        for name, field in was.fields:
            yield from _changed_numbers(value.get(name), after[name], field)
    elif was.element and isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _changed_numbers(item, kind.item, was.element)
    elif (was.kind, kind.kind) == ("bigint", "double") and isinstance(value, int | decimal.Decimal):
        is_bigint = -(2**63) <= value < 2**63  # Any other is in a bad record already.
        if is_bigint and not keeps("double", value):
            yield value
