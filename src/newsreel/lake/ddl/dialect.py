"""What all dialects share: checks, quoting, and the walk over a column's type."""

import abc
import dataclasses
import functools
import os
import re
from collections.abc import Iterable, Mapping
from typing import ClassVar, TypeAlias

from newsreel.formats.framing import CSV, JSON_LINES
from newsreel.formats.values import NESTED
from newsreel.lake.ddl.layout import COPY_REMEDY, MisreadError, TableFiles
from newsreel.model.schema import DataType, Schema, parse_type

_CODEC_NAMES = {".raw": "NONE", ".gz": "GZIP", ".zst": "ZSTANDARD"}
_TEXT = DataType("string")

# For each of a table's columns, those of its files that may hold it, newest first.
View: TypeAlias = dict[str, tuple[str, ...]]


@dataclasses.dataclass(frozen=True)
class Request:
    """`location` stands in for the store's URL. `connection` names the engine's credentials.

    `schema` has the files' columns. They are the table's, unless there is a `view`.
    """

    name: str
    schema: Schema
    content_type: str
    layout: TableFiles
    location: str | None = None
    connection: str | None = None
    view: View | None = None


class Dialect(abc.ABC):
    """One engine's definition of one table. Raises MisreadError where it would misread."""

    engine: ClassVar[str]
    content_types: ClassVar[tuple[str, ...]] = (JSON_LINES,)
    extensions: ClassVar[tuple[str, ...]] = tuple(_CODEC_NAMES)
    # The engine's URL for each kind of store that it reaches.
    stores: ClassVar[Mapping[str, str]]
    reaches_any_endpoint: ClassVar[bool] = True
    takes_connection: ClassVar[bool] = False
    skips_hidden_folders: ClassVar[bool] = True
    # Whether it finds key=value folders among others.
    picks_out_partitions: ClassVar[bool] = False
    # A format for each kind of type that it can read.
    types: ClassVar[Mapping[str, str]]
    field: ClassVar[str] = "{name} {type}"
    # Kinds that it is given as the text which the files hold, and how to convert that.
    as_text: ClassVar[Mapping[str, str]] = {}
    quote: ClassVar[str] = '"'
    column_names: ClassVar[str] = r".+"
    table_names: ClassVar[str] = r".+"
    # Whether its own statements can make one column of several.
    has_expressions: ClassVar[bool] = False

    def __init__(self, request: Request) -> None:
        self.request = request
        self.layout = request.layout
        self.is_csv = request.content_type == CSV
        self.notes: list[str] = []
        self.view = request.view or {name: (name,) for name in request.schema}
        self._shown_as = {one: name for name, held in self.view.items() for one in held}
        self._needs_view = request.view is not None and not self.has_expressions
        # Of the engine's table over the files.
        self.name = f"{request.name}_stored" if self._needs_view else request.name
        regular = self.picks_out_partitions or not self.layout.irregular
        self.partitions = self.layout.partitions if regular else ()
        self.keys = [self.identifier(partition.key) for partition in self.partitions]
        if self.layout.irregular and not self.partitions:
            self.notes.append(f"The table has no partition columns: {self.layout.irregular}.")

    @abc.abstractmethod
    def statements(self) -> list[str]: ...

    def define(self) -> list[str]:
        self._check_files()
        if self.request.connection is not None and not self.takes_connection:
            raise MisreadError("--connection is for BigQuery and Snowflake. Leave it out.")
        first, *others = self.statements()
        for name in self.view:
            self._check_name(name, self.view[name][0])
        if not self._needs_view:
            return [first, *others]
        self.notes.append(f"Query the view. {self.name!r} has the columns as they are stored.")
        return [first, self.view_statement(), *others]

    def view_statement(self) -> str:
        name = self.view_identifier
        columns = [
            f"{first_not_null(map(name, held))} AS {name(column)}"
            for column, held in self.view.items()
        ]
        selected = ",\n  ".join([*columns, *(name(one.key) for one in self.partitions)])
        view, table = (self.qualified(name(one)) for one in (self.request.name, self.name))
        return f"CREATE VIEW {view} AS\nSELECT\n  {selected}\nFROM {table}"

    def view_identifier(self, name: str) -> str:
        return self.identifier(name)

    def qualified(self, table: str) -> str:
        return table

    def string(self, text: str) -> str:
        return "'" + text.replace("'", "''") + "'"

    def identifier(self, name: str) -> str:
        return self.quote + name.replace(self.quote, self.quote * 2) + self.quote

    @property
    def table(self) -> str:
        name = self.request.name
        if not (name.isprintable() and re.fullmatch(self.table_names, name)):
            raise MisreadError(f"it takes no table named {name!r}. Give another with --name.")
        return self.identifier(self.name)

    def columns(self) -> list[tuple[str, DataType, str]]:
        """Each column's name, the type that it is read as, and the engine's name for that."""
        columns = []
        for name, text in self.request.schema.items():
            kind = parse_type(text)
            if self.is_csv and kind.kind in NESTED:
                self.notes.append(f"The column {name!r} holds JSON text.")
                kind = _TEXT
            self._check_name(name, name)
            columns.append((name, kind, self.type(kind, name)))
        return columns

    def column_lines(self) -> list[str]:
        return [f"{self.identifier(name)} {type}" for name, _, type in self.columns()]

    def key_lines(self) -> list[str]:
        return [f"{key} {self.types['string']}" for key in self.keys]

    def type(self, kind: DataType, column: str) -> str:
        if kind.kind in self.as_text:
            how = self.as_text[kind.kind]
            self.notes.append(f"The column {self.shown(column)!r} has its {kind} as text: {how}.")
            return self.types["string"]
        if kind.kind not in self.types:
            raise self.column_refused(column, f"it cannot read the type {kind.kind}")
        fields = []
        for name, field in kind.fields:
            self._check_name(name, column)
            fields.append(
                self.field.format(name=self.identifier(name), type=self.type(field, column))
            )
        return self.types[kind.kind].format(
            precision=kind.precision,
            scale=kind.scale,
            item=self.type(kind.element, column) if kind.element else "",
            fields=", ".join(fields),
        )

    def column_refused(self, column: str, reason: str) -> MisreadError:
        remedy = COPY_REMEDY if self.is_csv else "Leave it out with --without COLUMN."
        if self.request.view and not self.is_csv:
            remedy += f" {COPY_REMEDY}"
        return MisreadError(f"{reason}, in the column {self.shown(column)!r}. {remedy}")

    def shown(self, column: str) -> str:
        """The table's name for a column of the files."""
        return self._shown_as.get(column, column)

    @functools.cached_property
    def folder(self) -> str:
        """The engine's URL for the table's folder, ending in "/"."""
        given = self.request.location
        url = (self._store_url() if given is None else given.rstrip("/") + "/") + self.layout.root
        if not url.isprintable():
            raise MisreadError(f"the folder {url!r} has a control character. Rename it.")
        return url

    def _store_url(self) -> str:
        store = self.layout.store
        scheme, host, folder, account = store.scheme, store.host, store.folder, ""
        if scheme == "azure-ad":
            scheme, (account, host, folder) = "azure", folder.split("/", 2)
        elif scheme == "azure":
            account = os.environ.get("AZURE_ACCOUNT_NAME") or os.environ.get(
                "AZURE_STORAGE_ACCOUNT_NAME", ""
            )
        endpoint = store.options.get("endpoint")
        form = self.stores.get(scheme)
        if form is None or (endpoint and not self.reaches_any_endpoint):
            raise MisreadError(
                f"it cannot reach the store {store.url}. If a copy of that is within its reach, "
                "give the copy's URL with --location."
            )
        if "{account}" in form and not account:
            raise MisreadError("it needs the storage account's name. Set AZURE_ACCOUNT_NAME.")
        if endpoint:
            self.notes.append(f"{self.engine} must be set up to use the endpoint {endpoint}.")
        return form.format(host=host, account=account) + folder

    def _check_name(self, name: str, column: str) -> None:
        if not (name.isprintable() and re.fullmatch(self.column_names, name)):
            raise self.column_refused(column, f"it cannot take the name {name!r}")

    def _check_files(self) -> None:
        if self.request.content_type not in self.content_types:
            why = " with its line breaks, nulls and types" if self.is_csv else ""
            raise MisreadError(f"it cannot read {self.request.content_type}{why}. {COPY_REMEDY}")
        for extension in sorted(self.layout.extensions - set(self.extensions)):
            files = f"{extension} files" if extension else "gzip files with no extension"
            codecs = " or ".join(_CODEC_NAMES[known] for known in self.extensions)
            raise MisreadError(
                f"it would misread {files}. Set the journals' compression_codec to {codecs}, "
                "and if such files are stored already, prune them or copy the rows to a new table."
            )
        if self.skips_hidden_folders and self.layout.hidden_folder:
            raise MisreadError(
                f"it would skip the folder {self.layout.hidden_folder!r} for its first character. "
                f"{COPY_REMEDY}"
            )


def block(lines: Iterable[str]) -> str:
    return "(\n  " + ",\n  ".join(lines) + "\n)"


def first_not_null(expressions: Iterable[str]) -> str:
    first, *others = expressions
    return f"COALESCE({', '.join([first, *others])})" if others else first


def backslashed(text: str, quote: str = "'") -> str:
    return quote + text.replace("\\", "\\\\").replace(quote, "\\" + quote) + quote


def same_names(*kinds: str) -> dict[str, str]:
    """Types that SQL spells as a schema does."""
    return {kind: kind.upper() for kind in kinds} | {"decimal": "DECIMAL({precision}, {scale})"}
