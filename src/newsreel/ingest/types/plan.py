"""Chooses the table's schema from all the files of a run, and how each file is read into it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import msgspec

from newsreel.formats.json.inference import JSON
from newsreel.formats.number_range import NUMBER_KINDS
from newsreel.formats.values import NESTED
from newsreel.ingest.options import IngestOptions
from newsreel.ingest.read.blocks import Cells
from newsreel.ingest.read.scan import ScannedFile
from newsreel.ingest.report import Guess, Progress, refusal
from newsreel.ingest.types.columns import DISTINCT_KEYS, Column, convert
from newsreel.ingest.types.names import Header, Naming, Source, folded, is_named_by
from newsreel.ingest.types.profiles import (
    Basis,
    JsonColumn,
    Profile,
    TextColumn,
    widened,
)
from newsreel.ingest.types.spellings import TIME_KINDS
from newsreel.ingest.types.text_profile import STRING
from newsreel.model.errors import InvalidInputError, InvalidSpecError, suggestion
from newsreel.model.schema import DataType, Schema, check_evolution, parse_type


@dataclass(frozen=True)
class TargetTable:
    """The table as it is now. Its `schema` is empty if it is new.

    `renamed` has today's name for each that a column has given up, which is in lower case.
    """

    name: str
    schema: Schema
    content_type: str
    uuid_key: str
    key: str | None = None
    renamed: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class FilePlan:
    scan: ScannedFile
    columns: list[Column]
    key: str | None


def make_plans(
    scans: Sequence[ScannedFile],
    target: TargetTable,
    key: str | None,
    options: IngestOptions,
    begun: Mapping[ScannedFile, Mapping[str, str]],
    headers: Iterable[Header] = (),
) -> tuple[Schema, list[FilePlan]]:
    """`begun` has, by their sources, the columns that a file's earlier rows are in.

    `headers` has those that earlier files went to.
    """
    by_name: dict[str, list[Profile]] = {name: [] for name in target.schema}
    named = _name_all(scans, target, options, begun, headers)
    for names in named:
        for name, profile in names.items():
            by_name.setdefault(name, []).append(profile)
    forced = {
        _find_column("--type", name, list(by_name)): parse_type(text)
        for name, text in (options.types.items() if by_name else ())
    }
    rounded = {
        _find_column("--round", name, list(by_name)) for name in options.round or () if by_name
    }
    for name in rounded:
        for profile in by_name[name]:
            profile.allow_rounding()
    types = {
        name: _choose(name, profiles, forced.get(name), target)
        for name, profiles in by_name.items()
    }
    blank = [
        name
        for name, profiles in by_name.items()
        if _basis(name, forced, target) is Basis.VALUES and not any(p.type(None) for p in profiles)
    ]
    if blank:
        scans[0].report.warnings.append(
            f"no values tell the type of {', '.join(map(repr, blank))}, so it is string. "
            "For another, pass --type."
        )
    plans = [
        _plan(
            scan,
            names,
            {n: (types[n], _basis(n, forced, target)) for n in names},
            rounded,
            key,
            options,
        )
        for scan, names in zip(scans, named, strict=True)
    ]
    return {name: str(kind) for name, kind in types.items()}, plans


def _plan(
    scan: ScannedFile,
    profiles: dict[str, Profile],
    types: dict[str, tuple[DataType, Basis]],
    rounded: set[str],
    key: str | None,
    options: IngestOptions,
) -> FilePlan:
    report = scan.report
    columns = [
        msgspec.structs.replace(profile.column(name, *types[name], report), label=profile.label)
        for name, profile in profiles.items()
    ]
    columns = [msgspec.structs.replace(one, rounds=one.name in rounded) for one in columns]
    if options.repeated_keys != "last":
        columns = list(map(_with_distinct_keys, columns))
    texts = [column for column in columns if column.cells is Cells.TEXT]
    markers = {m for column in texts for m in column.missing + column.missing_if_bare if m}
    if markers and options.null is None:
        report.guesses.append(Guess(f"{', '.join(sorted(markers))} for missing values", "--null"))
    if key is None or not scan.spill.rows:
        return FilePlan(scan, columns, None)
    whose = "the key (--key, or the table's own)"
    try:
        return FilePlan(scan, columns, _find_column(whose, key, list(profiles)))
    except InvalidInputError as error:
        raise refusal(report.name, str(error)) from None


def _with_distinct_keys(column: Column) -> Column:
    """The readers check the keys of all other JSON than that inside text."""
    if column.cells is Cells.TEXT and parse_type(column.type).kind in NESTED:
        return msgspec.structs.replace(column, spelling=DISTINCT_KEYS, proven=False)
    return column


def check_rows(plan: FilePlan, first_row: int, progress: Progress) -> None:
    """Refuse the file for the first of its values that does not fit."""
    doubtful = [column for column in plan.columns if not column.proven]
    if not doubtful:
        return
    for first, block in plan.scan.spill.blocks(first_row):
        if faults := convert(block, doubtful)[1]:
            raise plan.scan.refusal_of(block, faults)
        progress(f"Checking {plan.scan.report.name}", first, plan.scan.spill.rows)


def _find_column(flag: str, name: str, names: list[str]) -> str:
    for candidate in names:
        if candidate.lower() == name.strip().lower():
            return candidate
    hint = suggestion(name, names) or f" The columns are {', '.join(names[:30])}."
    raise InvalidInputError(f"{flag} names {name!r}, but there is no such column.{hint}")


def _basis(name: str, forced: dict[str, DataType], target: TargetTable) -> Basis:
    return Basis.FLAG if name in forced else Basis.TABLE if name in target.schema else Basis.VALUES


def _sources(scan: ScannedFile) -> list[Source]:
    return [Source(profile.place, profile.label) for profile in scan.profiles]


def _name_all(
    scans: Sequence[ScannedFile],
    target: TargetTable,
    options: IngestOptions,
    begun: Mapping[ScannedFile, Mapping[str, str]],
    headers: Iterable[Header],
) -> list[dict[str, Profile]]:
    sources = [source for scan in scans for source in _sources(scan)]
    for flag in options.rename:
        if not any(is_named_by(flag, source) for source in sources):
            hint = suggestion(flag, [source.label for source in sources])
            raise InvalidInputError(f"--rename names {flag!r}, but no file has that column.{hint}")
    naming = Naming(target.schema, headers, target.renamed, target.uuid_key, target.key)
    # A file that has both Name and name shows that they differ, so it goes before the others.
    order = sorted(
        scans, key=lambda s: len({folded(p.label) for p in s.profiles}) - len(s.profiles)
    )
    named = {scan: _names(scan, target, naming, options, begun[scan]) for scan in order}
    if not (target.schema or any(named.values())):
        for scan in scans:
            if scan.spill.rows:
                reason = "none of its records has a value that could be read."
                raise refusal(scan.report.name, reason)
    return [named[scan] for scan in scans]


def _names(
    scan: ScannedFile,
    target: TargetTable,
    naming: Naming,
    options: IngestOptions,
    begun: Mapping[str, str],
) -> dict[str, Profile]:
    sources = _sources(scan)
    asked = {
        at: name
        for flag, name in options.rename.items()
        for at, source in enumerate(sources)
        if is_named_by(flag, source)
    }
    bound = {at: begun[one.source] for at, one in enumerate(scan.profiles) if one.source in begun}
    try:
        names = naming.names(sources, bound | asked)
    except InvalidInputError as error:
        raise refusal(scan.report.name, str(error)) from None
    if names and target.schema and target.schema.keys().isdisjoint(names):
        raise refusal(
            scan.report.name,
            f"it has none of the columns of {target.name} ({', '.join(list(target.schema)[:10])}), "
            f"but {', '.join(names[:10])}. Check its header, or use another table.",
        )
    for at, ((_, label), name) in enumerate(zip(sources, names, strict=True)):
        if label.strip().lower() != name.lower() and at not in asked:
            scan.report.warnings.append(f"the column {label!r} is named {name!r}.")
    return dict(zip(names, scan.profiles, strict=True))


def _choose(
    name: str, profiles: list[Profile], forced: DataType | None, target: TargetTable
) -> DataType:
    if name not in target.schema:
        return forced or _common_type(profiles)
    kind = parse_type(target.schema[name])
    if forced:
        check_evolution({name: str(kind)}, {name: str(forced)}, target.content_type)
        return forced
    for profile in profiles:
        wider = widened(kind, profile.type(kind) or kind)
        if wider and _may_change(kind, wider, target):
            kind = wider
    return kind


def _may_change(old: DataType, new: DataType, target: TargetTable) -> bool:
    try:
        check_evolution({"c": str(old)}, {"c": str(new)}, target.content_type)
    except InvalidSpecError:
        return False
    return True


def _common_type(profiles: list[Profile]) -> DataType:
    """Text, or json, if the files disagree."""
    kinds = {profile: kind for profile in profiles if (kind := profile.type(None))}
    # A file whose only values are "NaN" must follow one that shows the column to be numbers.
    text_last = sorted(kinds, key=lambda profile: str(kinds[profile]).count("string"))
    common = _holding_all(list(kinds))
    if common in (None, STRING):
        common = _holding_all(text_last) or common
    if common:
        return common
    if any(isinstance(profile, TextColumn) for profile in kinds):
        return STRING
    is_text = all(kind == STRING or kind.kind in TIME_KINDS for kind in kinds.values())
    is_nested = any(kind.holds("struct", "array", "map", "json") for kind in kinds.values())
    is_json = all(isinstance(profile, JsonColumn) for profile in kinds)
    return JSON if is_nested or (is_json and not is_text) else STRING


def _holding_all(profiles: list[Profile]) -> DataType | None:
    kind: DataType | None = None
    # Twice, since a later file may widen the type to one that rounds an earlier file's numbers.
    for profile in profiles * 2:
        own = profile.type(None) or STRING
        if kind == JSON:
            break
        may_be_not_finite = kind and kind.kind in NUMBER_KINDS and profile.may_be_not_finite
        if kind and (own != STRING or may_be_not_finite):
            own = profile.type(kind) or own
        if (kind := widened(kind, own) if kind else own) is None:
            return None
    return kind or STRING
