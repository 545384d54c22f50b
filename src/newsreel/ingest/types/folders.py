"""Folders such as `shop=north` are columns of the files in them, as in Hive."""

import contextlib
import re
from decimal import Decimal
from pathlib import PurePath
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from newsreel.formats.csv.document import MISSING_MARKERS
from newsreel.formats.number_range import NUMBER_KINDS
from newsreel.ingest.options import IngestOptions
from newsreel.ingest.read.blocks import Spill
from newsreel.ingest.read.content import Content
from newsreel.ingest.report import FileReport, Guess, refusal, shown
from newsreel.ingest.types.columns import Column, unquoted
from newsreel.ingest.types.profiles import Basis, JsonColumn, Profile, TextColumn
from newsreel.ingest.types.text_profile import STRING
from newsreel.model.schema import DataType

_NULL = "__HIVE_DEFAULT_PARTITION__"
# No program spells a number so in a folder's name, and as one it could equal another folder's.
_ONLY_LIKE_A_NUMBER = re.compile(r"\s.*|.*\s|-?[\d.]*[, ][\d., ]*|-?\d+\.\d+0")


class _FolderColumn(TextColumn):
    """A folder has one way to say null, so `NA` and empty text are values."""

    def __init__(self, key: str, value: str | None, options: IngestOptions) -> None:
        super().__init__(f"/{key}=", key, replace(options, null=options.null or ()))
        self._value = value or ""
        self.add(pa.array([value], pa.string()), pa.array([1]))

    def type(self, near: DataType | None) -> DataType | None:
        is_text = near is None and _ONLY_LIKE_A_NUMBER.fullmatch(self._value)
        return STRING if is_text else super().type(near)

    def column(self, name: str, kind: DataType, basis: Basis, report: FileReport) -> Column:
        if kind.kind in NUMBER_KINDS and re.fullmatch(r"0\d", self._value):
            basis = Basis.FLAG  # month=01 follows month=12, which made the column one of numbers.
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
        column = _FolderColumn(key, value, options)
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
                own, said = ("null" if x is None else shown(x) for x in (one.as_py(), value))
                raise refusal(
                    name,
                    f"it has {own} where its folder says {said}. To keep "
                    "the file's values, pass --no-folder-columns. To keep both, rename one.",
                    column=profile.label,
                )


def _is_spelled(value: pa.Scalar, text: str | None) -> bool:
    """Writers of such folders make no difference between null and empty text."""
    own = value.as_py()
    if own in (None, "") or not text:
        return own in (None, "", *MISSING_MARKERS) and not text
    with contextlib.suppress(ValueError, pa.ArrowException):
        if pa.scalar(text).cast(value.type) == value:
            return True
    with contextlib.suppress(ArithmeticError):
        numbers = Decimal(text), Decimal(str(own))
        return numbers[0] == numbers[1] or all(number.is_nan() for number in numbers)
    return str(own) == text or str(own).lower() == text.lower() in ("true", "false")
