"""Folders such as `shop=north` are columns of the files in them, as in Hive."""

import contextlib
from pathlib import PurePath
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from newsreel.ingest.options import IngestOptions
from newsreel.ingest.read.blocks import Spill
from newsreel.ingest.read.content import Content
from newsreel.ingest.report import FileReport, Guess, refusal, shown
from newsreel.ingest.types.columns import Column, unquoted
from newsreel.ingest.types.profiles import Basis, JsonColumn, Profile, TextColumn
from newsreel.ingest.types.text_profile import STRING
from newsreel.model.schema import DataType

_NULL = "__HIVE_DEFAULT_PARTITION__"


class _FolderColumn(TextColumn):
    """A folder has one way to say null, so `NA` and empty text are values."""

    def __init__(self, key: str, options: IngestOptions) -> None:
        super().__init__(f"/{key}=", key, replace(options, null=options.null or ()))

    def column(self, name: str, kind: DataType, basis: Basis, report: FileReport) -> Column:
        column = super().column(name, kind, basis, report)
        return replace(column, missing=self._options.null or ()) if kind == STRING else column


def folder_values(origin: str, root: str = "/") -> list[tuple[str, str | None]]:
    """Of all folders below `root`, and of those above it as far as each is `key=value`."""
    folders, depth = PurePath(origin).parts[:-1], len(PurePath(root).parts)
    values: list[tuple[str, str | None]] = []
    for at, folder in reversed(list(enumerate(folders))):
        key, is_pair, value = (unquote(x, errors="backslashreplace") for x in folder.partition("="))
        if key and is_pair:
            values.insert(0, (key, None if folder.partition("=")[2] == _NULL else value))
        elif at < depth:
            break
    return values


def folder_columns(
    content: Content,
    own: list[Profile],
    label_keys: list[str],
    spill: Spill,
    options: IngestOptions,
    report: FileReport,
) -> dict[str, Profile]:
    """Those that the file lacks, by their sources. Their values become the spill's constants."""
    by_label = {profile.label.strip().lower(): profile for profile in own}
    added: dict[str, Profile] = {}
    for key, value in folder_values(content.origin, content.root) if spill.rows else ():
        if key in label_keys:
            continue
        if profile := by_label.get(key.lower()):
            _check_agrees(content.name, profile, value, spill)
            continue
        column = _FolderColumn(key, options)
        column.add(pa.array([value], pa.string()), pa.array([1]))
        by_label[key.lower()] = added[column.source] = column
        spill.constants[column.source] = value
    if added:
        keys = ", ".join(repr(column.label) for column in added.values())
        report.guesses.append(Guess(f"{keys} from the names of folders", "--no-folder-columns"))
    return added


def _check_agrees(name: str, profile: Profile, value: str | None, spill: Spill) -> None:
    for _, block in spill.blocks():
        values = pc.unique(block.columns.get(profile.source, pa.nulls(1, pa.string())))
        for one in unquoted(values) if isinstance(profile, JsonColumn) else values:
            if not _is_spelled(one, value):
                raise refusal(
                    name,
                    f"it has {shown(one.as_py())} where its folder says {shown(value)}. To keep "
                    "the file's values, pass --no-folder-columns. To keep both, rename one.",
                    column=profile.label,
                )


def _is_spelled(value: pa.Scalar, text: str | None) -> bool:
    """Writers of such folders make no difference between null and empty text."""
    if value.as_py() in (None, "") or not text:
        return value.as_py() in (None, "") and not text
    with contextlib.suppress(ValueError, pa.ArrowException):
        return bool(
            pa.scalar(text).cast(value.type) == value or float(text) == float(value.as_py())
        )
    return str(value.as_py()) == text
