"""From one version of a table's record to the next. Each change is judged here, once."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

import msgspec
from msgspec.structs import replace

from newsreel.model.errors import InvalidInputError, InvalidSpecError, suggestion
from newsreel.model.labels import CONTENT_TYPE, Labels
from newsreel.model.schema import (
    CSV,
    JSON_LINES,
    DataType,
    Schema,
    check_evolution,
    check_schema,
    column_named,
    may_round,
    merge_schemas,
    parse_type,
)
from newsreel.model.spec import JournalSpec
from newsreel.model.table import (
    ENVELOPE_KEY,
    KEY_COLUMN,
    LATEST_PER,
    TABLE_LABELS,
    UUID_KEY,
    UUID_KEY_LABEL,
    Column,
    ColumnVersion,
    Cut,
    Stamp,
    TableRecord,
    columns_in_label,
)

_DEFAULTS = {CONTENT_TYPE: JSON_LINES, UUID_KEY_LABEL: UUID_KEY}


class Alteration(msgspec.Struct, frozen=True, kw_only=True):
    """Changes to columns, made as one. All but `add` name columns as they are beforehand."""

    add: Schema = {}
    widen: Schema = {}
    rename: dict[str, str] = {}
    drop: tuple[str, ...] = ()


def from_specs(name: str, specs: Sequence[JournalSpec], id: str = "") -> TableRecord:
    """The first record of the table that these journals make up, if they agree on what it is."""
    schema = widest_schema(name, specs)
    labels = _agreed_labels(name, specs)
    if len({spec.label(CONTENT_TYPE, JSON_LINES) for spec in specs}) > 1:
        _refuse(name, "labels", f"some journals lack the label {CONTENT_TYPE}. Add it to them.")
    partitions = tuple(sorted(spec.name for spec in specs))
    record = TableRecord(name=name, id=id, columns=first_columns(schema), partitions=partitions)
    return replace(record, **_label_fields(labels, schema))


def first_columns(schema: Schema | None) -> tuple[Column, ...]:
    return tuple(
        Column(number, (ColumnVersion(1, column, kind, column),))
        for number, (column, kind) in enumerate((schema or {}).items(), 1)
    )


def altered(record: TableRecord, change: Alteration) -> TableRecord:
    """Old rows stay as they are, and follow by field id."""
    _check_alteration(record, change)
    version = record.version + 1
    is_json = record.content_type in (None, JSON_LINES)
    taken = {name.lower() for column in record.columns for name in column.stored_names}

    def stored_name(name: str, id: int) -> str:
        numbered = (f"{name}__{number}" for number in itertools.count(id))
        free = next(one for one in itertools.chain([name], numbered) if one.lower() not in taken)
        taken.add(free.lower())
        return free

    columns = []
    for column in record.columns:
        now = column.versions[-1]
        if not column.dropped_at and now.name in change.drop:
            column = replace(column, dropped_at=version)
        elif not column.dropped_at:
            name, stored = change.rename.get(now.name, now.name), now.stored
            # The other framings hold columns by position, or in ways that only they know.
            if is_json and name != now.name:
                stored = name if name in column.stored_names else stored_name(name, column.id)
            kind = check_schema({name: change.widen.get(now.name, now.type)})[name]
            if (name, kind) != (now.name, now.type):
                versions = (*column.versions, ColumnVersion(version, name, kind, stored))
                column = replace(column, versions=versions)
        columns.append(column)
    for name, kind in (check_schema(change.add) if change.add else {}).items():
        id = len(columns) + 1
        columns.append(Column(id, (ColumnVersion(version, name, kind, stored_name(name, id)),)))
    if tuple(columns) == record.columns:
        return record
    key, latest = record.key, record.latest_per
    changed = replace(
        record,
        version=version,
        columns=tuple(columns),
        key=key and change.rename.get(key, key),
        latest_per=latest and tuple(change.rename.get(name, name) for name in latest),
    )
    _check_names(changed)
    # A CSV row's envelope follows its last column, where an engine would take it for a new one.
    moves_envelope = change.add and record.content_type == CSV
    # What an older writer sends still means the same after any other change.
    outdates = change.drop or change.rename or moves_envelope or depends_on_rows(record, changed)
    return replace(changed, fence=version) if outdates else changed


def rounded(old: TableRecord, new: TableRecord) -> list[str]:
    """The columns, by their old names, in which the change would round a large integer."""
    pairs = zip(old.columns, new.columns, strict=False)
    return [before.name for before, after in pairs if may_round(before.type, after.type)]


def depends_on_rows(old: TableRecord, new: TableRecord) -> bool:
    """Whether only the stored values can tell if the change is safe."""
    return bool(rounded(old, new) if old.columns else new.columns)


def moves_keys(old: TableRecord, new: TableRecord) -> bool:
    """Whether keys go by another rule or to more partitions. The loss of one is not asked about."""
    has_new_rule = old.partitioned_by != new.partitioned_by and len(old.partitions) > 1
    return old.key != new.key or has_new_rule or not {*new.partitions} <= {*old.partitions}


def check_keys_stay(old: TableRecord, new: TableRecord) -> None:
    """For a table with rows: refuse a type by which a key's new rows would not join its old."""
    if len(old.partitions) < 2:
        return
    keys = new.partitioned_by or ()
    for index, column in enumerate(new.columns):
        is_added = 0 < len(old.columns) <= index
        if column.dropped_at or column.name not in keys or is_added:
            continue
        before = old.columns[index].type if old.columns else "json"
        if _hashes_apart(parse_type(before), parse_type(column.type), by_text=new.key is None):
            _refuse(
                old.name,
                "schema",
                f"its rows are dealt by {column.name!r}, and as {column.type} some keys would go "
                "to other partitions than their stored rows. Copy the rows to a new table"
                + ("." if old.columns else ", or make that column json."),
            )


def _hashes_apart(old: DataType, new: DataType, by_text: bool) -> bool:
    """With no key column, latest rows are dealt `by_text`: the JSON of their `latest_per`."""
    if old.element and new.element:
        return _hashes_apart(old.element, new.element, by_text)
    if old.kind == "json":
        return new.holds("float", "decimal", "binary", "timestamp", "timestamp_ntz")
    if by_text:
        integers = ("int", "bigint", "decimal")
        return old != new and not ({old.kind, new.kind} <= {*integers} and old.scale == new.scale)
    # Rows may hold more digits than a float has, which a double would tell apart.
    return (old.kind, new.kind) == ("float", "double")


def respecified(
    record: TableRecord, applied: Sequence[JournalSpec], removed: Sequence[str], has_rows: bool
) -> TableRecord:
    """The record once these specs are applied, and these journals have left the table.

    A spec may leave out what the table decides, add columns and widen them. Only the specs of
    all its partitions together can change anything else.
    """
    name, members = record.name, set(record.partitions)
    partitions = tuple(sorted(members.union(spec.name for spec in applied) - set(removed)))
    for spec in _of_each_schema([spec for spec in applied if spec.name in members]):
        _check_extends(record, spec)
    schema = widest_schema(name, applied, record.schema)
    change = extension(record.schema, schema)
    _check_not_stale(record, change)
    changed = altered(record, change)
    labels = _agreed_labels(name, applied)
    if not (members & set(partitions) <= {spec.name for spec in applied}):
        _check_labels_kept(record, labels)
        labels = record.labels | labels
    changed = replace(changed, **_label_fields(labels, schema))
    if has_rows:
        _check_framing_kept(record, changed)
    if changed.key != record.key:
        check_key(changed)
    if changed.labels != record.labels:
        changed = replace(changed, version=record.version + 1, fence=record.version + 1)
    if partitions == record.partitions and not moves_keys(record, changed):
        if has_rows:
            check_keys_stay(record, changed)
        return changed
    former = tuple(sorted(members.union(record.former) - set(partitions)))
    return replace(repartitioned(record, changed), partitions=partitions, former=former)


def repartitioned(record: TableRecord, changed: TableRecord) -> TableRecord:
    """`changed`, paused until it is known where each partition of `record` ends."""
    version = record.version + 1
    cut = record.next_cut or Cut(
        version, len(record.partitions), record.key, dict.fromkeys(record.partitions, 0)
    )
    return replace(
        changed, version=version, fence=version, layout=version, paused=True, next_cut=cut
    )


def resumed(record: TableRecord, heads: Mapping[str, int]) -> TableRecord:
    """`heads` are those of the journals that its `next_cut` names."""
    offsets = {name: head for name, head in heads.items() if head}
    left = {name: version for name, version in record.left.items() if name not in heads}

    def with_returned(cut: Cut) -> Cut:
        """A journal's rows lie before every cut that was made since it left."""
        back = (name for name, at in record.left.items() if name in offsets and at <= cut.version)
        return replace(cut, offsets=cut.offsets | {name: offsets[name] for name in back})

    cuts = tuple(map(with_returned, record.cuts))
    # With no rows since the last cut, there is nothing to put in order.
    has_grown = offsets and not (cuts and offsets.items() <= cuts[-1].offsets.items())
    if record.next_cut and (has_grown or record.next_cut.version in left.values()):
        cuts += (replace(record.next_cut, offsets=offsets),)
    return replace(
        record, version=record.version + 1, left=left, cuts=cuts, paused=False, next_cut=None
    )


def awaits_keys(record: TableRecord, stamp: Stamp) -> bool:
    """Whether an append that its writer dealt by key must wait for the record to say so."""
    return not (record.has_keys or record.paused or record.source) and record.accepts(stamp)


def with_keys(record: TableRecord) -> TableRecord:
    """Rows that nobody could speak for are taken to have gone by the same keys."""
    version = record.version + 1
    return replace(record, version=version, keyed_since=1 if record.inherited else version)


def extension(old: Schema | None, new: Schema | None) -> Alteration:
    """What takes a schema to one that has all its columns."""
    old, new = old or {}, new or {}
    return Alteration(
        add={name: kind for name, kind in new.items() if name not in old},
        widen={name: kind for name, kind in new.items() if old.get(name, kind) != kind},
    )


def check_key(record: TableRecord) -> None:
    key, schema = record.key, record.schema
    if key is not None and schema is not None and key not in schema:
        _refuse(record.name, "labels", f"the key {key!r} is not a column.{suggestion(key, schema)}")


def check_not_reserved(names: Iterable[str]) -> None:
    """For new columns. Some engines match a line's members to columns whatever their case."""
    for name in names:
        if isinstance(name, str) and name.lower() == ENVELOPE_KEY:
            raise InvalidInputError(
                f"the name {name!r} is kept for a record's key and headers. Choose another."
            )


def _check_alteration(record: TableRecord, change: Alteration) -> None:
    table, schema = record.name, record.schema or {}
    check_not_reserved([*change.add, *change.rename.values()])
    for name in (*change.widen, *change.rename, *change.drop):
        if name not in schema:
            hint = suggestion(name, schema) or f" See them with `newsreel tables show {table}`."
            raise InvalidInputError(f"table {table!r} has no column {name!r}.{hint}")
    for name in change.drop:
        if name in change.widen or name in change.rename:
            raise InvalidInputError(f"the column {name!r} is both dropped and changed. Choose one.")
        if name == record.key or name in (record.latest_per or ()):
            raise InvalidInputError(
                f"the column {name!r} is a key of table {table!r}, so it cannot be dropped. "
                "Copy the other columns to a new table."
            )
    if change.widen:
        widened = schema | check_schema(change.widen)
        check_evolution(schema, widened, record.content_type or JSON_LINES)


def _check_names(record: TableRecord) -> None:
    names = [column.name for column in record.columns if not column.dropped_at]
    if not names:
        raise InvalidInputError(
            f"that would leave table {record.name!r} with no columns. Keep one, or delete it."
        )
    if twice := [name for name, rest in itertools.groupby(sorted(names)) if len([*rest]) > 1]:
        raise InvalidInputError(
            f"table {record.name!r} would have two columns named {twice[0]!r}. Choose another "
            "name, or widen the one that it has."
        )
    check_schema(dict.fromkeys(names, "json"))
    if (record.uuid_key or _DEFAULTS[UUID_KEY_LABEL]) in names:
        raise InvalidInputError("that column has the name that transactions use. Choose another.")
    check_key(record)


def _check_not_stale(record: TableRecord, change: Alteration) -> None:
    """A spec that was written or listed before a column went would bring it back, empty."""
    past = {version.name for column in record.columns for version in column.versions}
    for name in sorted(past & change.add.keys()):
        _refuse(
            record.name,
            "schema",
            f"its column {name!r} was dropped or renamed. Take it out of the spec, or add a new "
            f"column of that name with `newsreel tables alter {record.name} --add`.",
        )


def _check_extends(record: TableRecord, spec: JournalSpec) -> None:
    try:
        check_evolution(record.schema, spec.schema, record.content_type or JSON_LINES)
    except InvalidSpecError as error:
        raise InvalidSpecError(
            f"journal {spec.name!r}: {error} `newsreel tables show {record.name}` has the table's "
            "columns, and `tables alter` renames and drops them.",
            field=error.field,
        ) from None


def _of_each_schema(specs: Sequence[JournalSpec]) -> list[JournalSpec]:
    return [*{tuple(spec.schema.items()): spec for spec in specs if spec.schema}.values()]


def widest_schema(
    table: str, specs: Sequence[JournalSpec], schema: Schema | None = None
) -> Schema | None:
    """One that holds the rows of all these specs, and of `schema`."""
    for spec in _of_each_schema(specs):
        assert spec.schema is not None
        try:
            schema = merge_schemas(schema, spec.schema) if schema else spec.schema
        except InvalidInputError as error:
            reason = str(error).removeprefix("schema: ")
            _refuse(table, "schema", f"the schema of {spec.name!r} contradicts it: {reason}")
    return schema


def _agreed_labels(table: str, specs: Sequence[JournalSpec]) -> Labels:
    """A journal that lacks one of these labels goes by the others'."""
    labels: Labels = {}
    for spec, label in itertools.product(specs, TABLE_LABELS):
        if label in spec.labels:
            value = spec.labels[label]
            if not _same(label, labels.setdefault(label, value), value):
                _refuse(
                    table,
                    "labels",
                    f"its journals differ in their {label}: {spec.name!r} has {value!r}, and "
                    f"another {labels[label]!r}. Give all the same, with `newsreel journals edit`.",
                )
    return labels


def _check_labels_kept(record: TableRecord, labels: Labels) -> None:
    had = _DEFAULTS | record.labels
    for label, value in labels.items():
        if label in had and not _same(label, had[label], value):
            _refuse(
                record.name,
                "labels",
                f"its {label} is {had[label]!r}, and a spec says {value!r}. Leave that label out, "
                "or change all its journals at once, with "
                f"`newsreel journals edit -l table={record.name}`.",
            )


def _check_framing_kept(old: TableRecord, new: TableRecord) -> None:
    # Gazette's journals come with no word of where their UUIDs are.
    moved_uuids = old.uuid_key is not None and old.uuid_key != new.uuid_key
    if moved_uuids or (old.content_type or JSON_LINES) != (new.content_type or JSON_LINES):
        label = UUID_KEY_LABEL if moved_uuids else CONTENT_TYPE
        _refuse(
            old.name,
            "labels",
            f"its rows are read by its {label}, so that cannot change. Keep it, or use a new table."
            + " If it was wrong, take the label `table` off the journals and put it back."
            * old.is_stored_as_named,
        )


def _same(label: str, one: str | tuple[str, ...], other: str | tuple[str, ...]) -> bool:
    if label not in (KEY_COLUMN, LATEST_PER):
        return one == other
    names = ({name.lower() for name in columns_in_label(value)} for value in (one, other))
    return next(names) == next(names)


def _label_fields(labels: Labels, schema: Schema | None) -> dict[str, Any]:
    keys = columns_in_label(labels.get(KEY_COLUMN, ""))
    first = {name: value if isinstance(value, str) else value[0] for name, value in labels.items()}
    return {
        "content_type": first.get(CONTENT_TYPE),
        "uuid_key": first.get(UUID_KEY_LABEL),
        "key": column_named(keys[0], schema) if keys else None,
        "latest_per": columns_in_label(labels[LATEST_PER]) if LATEST_PER in labels else None,
    }


def _refuse(table: str, field: str, reason: str) -> NoReturn:
    raise InvalidSpecError(f"table {table!r}: {reason}", field=field)
