"""DuckDB, where a view stands for an external table."""

import itertools
import re
from collections.abc import Iterable, Mapping
from typing import ClassVar

from newsreel.formats.framing import CSV, JSON_LINES, MAX_RECORD_BYTES
from newsreel.lake.ddl.dialect import Dialect, block, first_not_null, same_names
from newsreel.lake.ddl.layout import MisreadError
from newsreel.model.schema import DataType
from newsreel.model.table import ENVELOPE_KEY

_CSV_OPTIONS = (
    "auto_detect = false",
    "header = false",
    "delim = ','",
    "quote = '\"'",
    "escape = '\"'",
    "allow_quoted_nulls = false",
    # Rows written before a column was added are short. Only one thread a file can pad them.
    "null_padding = true",
    "parallel = false",
    f"max_line_size = {MAX_RECORD_BYTES}",
)
_JSON_OPTIONS = (
    "format = 'newline_delimited'",
    # Or every query opens the first file, to see what its lines are.
    "records = true",
    f"maximum_object_size = {MAX_RECORD_BYTES}",
)


class DuckDB(Dialect):
    engine = "DuckDB"
    content_types = (JSON_LINES, CSV)
    stores: ClassVar[Mapping[str, str]] = {
        "file": "/",
        "s3": "s3://{host}/",
        "gs": "gs://{host}/",
        "azure": "az://{host}/",
    }
    skips_hidden_folders = False
    picks_out_partitions = True
    has_expressions = True
    types = same_names("boolean", "int", "bigint", "float", "double", "date", "json") | {
        "string": "VARCHAR",
        "timestamp": "TIMESTAMPTZ",
        "timestamp_ntz": "TIMESTAMP",
        "array": "{item}[]",
        "map": "MAP(VARCHAR, {item})",
        "struct": "STRUCT({fields})",
    }
    as_text: ClassVar[Mapping[str, str]] = {"binary": "use from_base64()"}

    def type(self, kind: DataType, column: str) -> str:
        # The view decodes a whole column of base64. Read as BLOB, it would stay encoded.
        if kind.kind == self.request.schema[column] == "binary":
            return self.types["string"]
        return super().type(kind, column)

    def statements(self) -> list[str]:
        if not self.layout.files:
            raise MisreadError("it defines no view over no files. Try again once one is stored.")
        columns = self.columns()
        # It takes key=value folders above the table's own for partitions too.
        names = {name.casefold() for name in (*self.request.schema, *self.view)}
        above = re.findall(r"([^/=]+)=[^/]*/", self.folder)
        if clash := next((key for key in above if key.casefold() in names | self._keys()), None):
            self.partitions, self.keys = (), []
            self.notes.append(f"The table has no partition columns: a folder above has {clash!r}.")
        read = [(name, type) for name, _, type in columns]
        if self.is_csv:
            # A row's key and headers are one more field, which the view leaves out.
            spare = (ENVELOPE_KEY + "_" * count for count in itertools.count())
            read.append((next(name for name in spare if name not in names), "VARCHAR"))
        arguments = [
            self.string(self._pattern()),
            *(_CSV_OPTIONS if self.is_csv else _JSON_OPTIONS),
            f"columns = {self._struct(read)}",
            f"hive_partitioning = {'true' if self.keys else 'false'}",
        ]
        if self.keys:
            types = self._struct((key, "VARCHAR") for key, _ in self.partitions)
            arguments.append(f"hive_types = {types}")
        selected = ", ".join([*map(self._selected, self.view), *self.keys])
        reader = "read_csv" if self.is_csv else "read_json"
        return [f"CREATE VIEW {self.table} AS\nSELECT {selected}\nFROM {reader}{block(arguments)}"]

    def _keys(self) -> set[str]:
        return {key.casefold() for key, _ in self.partitions}

    def _pattern(self) -> str:
        folder = re.sub(r"[*?\[]", r"[\g<0>]", self.folder)
        depths = self.layout.depths
        return folder + ("**/" if len(depths) > 1 else "*/" * max(depths)) + "[0-7]*-*-*"

    def _selected(self, name: str) -> str:
        column, held = self.identifier(name), self.view[name]
        value = first_not_null(map(self.identifier, held))
        if self.request.schema[held[0]] == "binary":
            value = f"from_base64({value})"
        return column if value == column else f"{value} AS {column}"

    def _struct(self, fields: Iterable[tuple[str, str]]) -> str:
        lines = ",\n".join(f"    {self.string(name)}: {self.string(type)}" for name, type in fields)
        return f"{{\n{lines}\n  }}"
