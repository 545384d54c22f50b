"""BigQuery and Snowflake."""

import re
from collections.abc import Mapping
from typing import ClassVar

from newsreel.formats.framing import CSV, JSON_LINES
from newsreel.lake.ddl.dialect import Dialect, backslashed, block, first_not_null, same_names
from newsreel.lake.ddl.layout import MisreadError
from newsreel.model.schema import DataType

_AZURE = "azure://{account}.blob.core.windows.net/{host}/"


class _Warehouse(Dialect):
    content_types = (JSON_LINES, CSV)
    reaches_any_endpoint = False
    takes_connection = True
    skips_hidden_folders = False

    def string(self, text: str) -> str:
        return backslashed(text)

    def connection(self, pattern: str) -> str | None:
        name = self.request.connection
        if name is not None and not re.fullmatch(pattern, name, re.ASCII):
            raise MisreadError(f"{name!r} cannot name a connection there. Check --connection.")
        return name


class BigQuery(_Warehouse):
    engine = "BigQuery"
    extensions = (".raw", ".gz")
    stores: ClassVar[Mapping[str, str]] = {
        "gs": "gs://{host}/",
        "s3": "s3://{host}/",
        "azure": _AZURE,
    }
    types = same_names("string", "date", "timestamp", "json") | {
        "boolean": "BOOL",
        "int": "INT64",
        "bigint": "INT64",
        "float": "FLOAT64",
        "double": "FLOAT64",
        "decimal": "BIGNUMERIC",
        "binary": "BYTES",
        "timestamp_ntz": "DATETIME",
        "array": "ARRAY<{item}>",
        "struct": "STRUCT<{fields}>",
    }
    column_names = (
        r"(?!(?i:_TABLE_|_FILE_|_PARTITION|_ROW_TIMESTAMP|__ROOT__|_COLIDENTIFIER))"
        r"[A-Za-z_][A-Za-z0-9_]{0,299}"
    )
    table_names = r"[\w-]+(\.[\w-]+){0,2}"

    def identifier(self, name: str) -> str:
        return backslashed(name, "`")

    def type(self, kind: DataType, column: str) -> str:
        # It has neither maps nor arrays of arrays.
        if kind.kind == "map" or (kind.kind == "array" and kind.item.kind == "array"):
            self.notes.append(f"The column {self.shown(column)!r} has its {kind} as JSON.")
            return "JSON"
        if kind.kind == "decimal" and kind.scale <= 9 and kind.precision - kind.scale <= 29:
            return "NUMERIC"
        return super().type(kind, column)

    def statements(self) -> list[str]:
        folder = self.folder
        connection = self.connection(r"[\w.-]+")
        if "*" in folder:
            raise MisreadError(f"it takes the '*' in {folder} for a pattern. Rename that folder.")
        if connection is None and not folder.startswith("gs://"):
            raise MisreadError("it reads other clouds through a connection. Add --connection.")
        if "." not in self.request.name and self.request.view:
            raise MisreadError(
                "columns were renamed or dropped, which takes a view, and that must name its "
                "table's dataset. Add --name DATASET.TABLE."
            )
        if "." not in self.request.name:
            self.notes.append("Set a default dataset, or add --name DATASET.TABLE.")
        lines = [
            f"CREATE EXTERNAL TABLE {self.table} {block(self.column_lines())}",
            *([f"WITH PARTITION COLUMNS ({', '.join(self.key_lines())})"] if self.keys else []),
            *([f"WITH CONNECTION {self.identifier(connection)}"] if connection else []),
            f"OPTIONS {block(self._options(folder))}",
        ]
        return ["\n".join(lines)]

    def _options(self, folder: str) -> list[str]:
        if len(self.layout.extensions) > 1:
            raise MisreadError(
                "it cannot read compressed and plain files as one table. Keep one "
                "compression_codec, and prune the other files or copy the rows to a new table."
            )
        [extension] = self.layout.extensions
        options = [f"uris = [{self.string(f'{folder}*{extension}')}]"]
        if self.is_csv:
            allowed = ("allow_quoted_newlines", "allow_jagged_rows")
            options += ["format = 'CSV'", *(f"{name} = true" for name in allowed)]
            options.append("preserve_ascii_control_characters = true")
        else:
            options.append("format = 'NEWLINE_DELIMITED_JSON'")
        options.append("ignore_unknown_values = true")
        if extension == ".gz":
            options.append("compression = 'GZIP'")
        if self.keys:
            options.append(f"hive_partition_uri_prefix = {self.string(folder)}")
        return options


class Snowflake(_Warehouse):
    engine = "Snowflake"
    stores: ClassVar[Mapping[str, str]] = {
        "s3": "s3://{host}/",
        "gs": "gcs://{host}/",
        "azure": _AZURE,
    }
    picks_out_partitions = True
    has_expressions = True
    types = same_names("boolean", "int", "bigint", "float", "double", "date", "binary") | {
        "string": "VARCHAR",
        "timestamp": "TIMESTAMP_TZ",
        "timestamp_ntz": "TIMESTAMP_NTZ",
        "json": "VARIANT",
        "array": "ARRAY",
        "map": "OBJECT",
        "struct": "OBJECT",
    }

    def identifier(self, name: str) -> str:
        # Queries fold bare names to upper case, so only such a column is found without quotes.
        # VALUE is the row itself, and a user's column of that name keeps its quotes.
        bare = re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)
        if bare and name.upper() == "VALUE":
            return '"value"'
        return super().identifier(name.upper() if bare else name)

    def statements(self) -> list[str]:
        folder = self.folder
        connection = self.connection(r"[A-Za-z_][\w$]*")
        if connection is None:
            self.notes.append("A private bucket needs --connection STORAGE_INTEGRATION.")
        stage = self.identifier(f"{self.request.name}_files")
        access = f"\nSTORAGE_INTEGRATION = {self.identifier(connection)}" if connection else ""
        values, types = {}, {}
        for place, (name, kind, type) in enumerate(self.columns(), 1):
            values[name], types[name] = self._value(place, name, kind, type), type
        columns = []
        for name, held in self.view.items():
            value = first_not_null(values[one] for one in held)
            columns.append(f"{self.identifier(name)} {types[held[0]]} AS ({value})")
        # Counted from the file's name, so that the folders above the table's do not matter.
        depth = max(self.layout.depths)
        for key, (_, level) in zip(self.keys, self.partitions, strict=True):
            named = f"SPLIT_PART(METADATA$FILENAME, '/', {level - depth - 1})"
            columns.append(f"{key} VARCHAR AS (SPLIT_PART({named}, '=', 2))")
        lines = [
            f"CREATE EXTERNAL TABLE {self.table} {block(columns)}",
            *([f"PARTITION BY ({', '.join(self.keys)})"] if self.keys else []),
            f"LOCATION = @{stage}",
            "AUTO_REFRESH = FALSE",
            "PATTERN = '.*[0-9a-f]{40}[.](raw|gz|zst)'",
            f"FILE_FORMAT = ({self._format()})",
        ]
        self.notes.append("Run the last statement again whenever new files appear.")
        return [
            f"CREATE STAGE {stage}\nURL = {self.string(folder)}{access}",
            "\n".join(lines),
            f"ALTER EXTERNAL TABLE {self.table} REFRESH",
        ]

    def _value(self, place: int, name: str, kind: DataType, type: str) -> str:
        value = f"GET(VALUE, {self.string(f'c{place}' if self.is_csv else name)})"
        if kind.kind == "binary":
            return f"TO_BINARY({value}::VARCHAR, 'BASE64')"
        return f"{value}::{type}"

    def _format(self) -> str:
        if not self.is_csv:
            return "TYPE = JSON COMPRESSION = AUTO"
        return (
            "TYPE = CSV COMPRESSION = AUTO FIELD_OPTIONALLY_ENCLOSED_BY = '\"' "
            "ESCAPE_UNENCLOSED_FIELD = NONE NULL_IF = ()"
        )
