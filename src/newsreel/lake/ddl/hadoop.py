"""Engines that read folders as Hadoop does: Spark, Hive, Athena, Trino, Presto and Flink."""

import re
from collections.abc import Mapping
from typing import ClassVar

from newsreel.formats.framing import CSV, JSON_LINES
from newsreel.lake.ddl.dialect import Dialect, backslashed, block, same_names
from newsreel.lake.ddl.layout import COPY_REMEDY, MisreadError
from newsreel.model.schema import DataType

_STORES = {
    "file": "file:///",
    "s3": "s3://{host}/",
    "gs": "gs://{host}/",
    "azure": "abfss://{host}@{account}.dfs.core.windows.net/",
    "hdfs": "hdfs://{host}/",
}
_TYPES = same_names("boolean", "int", "bigint", "float", "double", "string", "date") | {
    "array": "ARRAY<{item}>",
    "map": "MAP<STRING, {item}>",
    "struct": "STRUCT<{fields}>",
}
_WORD = r"[A-Za-z0-9_]+"
# Hive's JSON reader takes _col0 for "the first column".
_HIVE_COLUMN = rf"(?!_col\d+$){_WORD}"
# Spark reads a quoted empty field as null too, unless null is given another spelling.
_UNUSED_TEXT = "null-5f1c0e6b9d2a4c87"


class _Metastore(Dialect):
    """HiveQL, in which ${name} is replaced before anything is parsed, even within quotes."""

    stores: ClassVar[Mapping[str, str]] = _STORES | {"s3": "s3a://{host}/"}
    quote = "`"
    field = "{name}: {type}"
    table_names = _WORD

    def string(self, text: str) -> str:
        return backslashed(text)

    def location(self) -> str:
        folder = self.folder
        if found := re.search(r"[*?\[\]{}\\]", folder):
            raise MisreadError(
                f"it takes the {found[0]!r} in {folder} for a pattern. Link to the store's folder "
                "by a plainer name, and give that with --location."
            )
        return f"LOCATION {self.string(folder)}"

    def repair(self) -> list[str]:
        if not self.keys:
            return []
        self.notes.append("Run the last statement again whenever new folders appear.")
        return [f"MSCK REPAIR TABLE {self.table}"]


class Spark(_Metastore):
    engine = "Spark"
    content_types = (JSON_LINES, CSV)
    types = _TYPES | same_names("binary", "timestamp_ntz")
    types |= {"timestamp": "TIMESTAMP_LTZ", "json": "VARIANT"}
    column_names = r"(?!.*\$\{).+"

    def type(self, kind: DataType, column: str) -> str:
        if self.is_csv and kind.kind == "binary":
            self.notes.append(f"The column {column!r} has its binary as text: use unbase64().")
            return "STRING"
        return super().type(kind, column)

    def statements(self) -> list[str]:
        options = {"mode": "FAILFAST"}
        if self.is_csv:
            # Not FAILFAST: rows written before a column was added are short.
            options = {"multiLine": "true", "escape": '"', "nullValue": _UNUSED_TEXT}
        if self.layout.irregular:
            options["recursiveFileLookup"] = "true"
        lines = [
            f"CREATE TABLE {self.table} {block(self.column_lines() + self.key_lines())}",
            f"USING {'CSV' if self.is_csv else 'JSON'}",
            f"OPTIONS ({', '.join(f'{name} {self.string(v)}' for name, v in options.items())})",
            *([f"PARTITIONED BY ({', '.join(self.keys)})"] if self.keys else []),
            self.location(),
        ]
        return ["\n".join(lines), *self.repair()]


def _refuse_subfolders(dialect: Dialect) -> None:
    if dialect.layout.irregular:
        raise MisreadError(
            f"it reads no subfolder that is not a partition, and {dialect.layout.irregular}. "
            f"{COPY_REMEDY}"
        )


class Hive(_Metastore):
    engine = "Hive"
    types = _TYPES
    column_names = _HIVE_COLUMN
    as_text: ClassVar[Mapping[str, str]] = {
        "binary": "use unbase64()",
        "timestamp": "ISO 8601, in UTC",
        "timestamp_ntz": "ISO 8601",
    }

    def statements(self) -> list[str]:
        _refuse_subfolders(self)
        return self.external_table()

    def external_table(self) -> list[str]:
        lines = [
            f"CREATE EXTERNAL TABLE {self.table} {block(self.column_lines())}",
            *([f"PARTITIONED BY ({', '.join(self.key_lines())})"] if self.keys else []),
            "ROW FORMAT SERDE 'org.apache.hive.hcatalog.data.JsonSerDe'",
            "STORED AS TEXTFILE",
            self.location(),
        ]
        return ["\n".join(lines), *self.repair()]

    def repair(self) -> list[str]:
        _refuse_capital_keys(self)
        return super().repair()


def _refuse_capital_keys(dialect: Dialect) -> None:
    for key, _ in dialect.partitions:
        if key != key.lower():
            raise MisreadError(
                f"it finds only folders whose key is in lower case, unlike {key!r}. {COPY_REMEDY}"
            )


_TRINO_TEXT = {
    "binary": "use from_base64()",
    "timestamp": "use from_iso8601_timestamp()",
    "timestamp_ntz": "cast it to a timestamp, with a space for its T",
}


class Athena(Hive):
    engine = "Athena"
    stores: ClassVar[Mapping[str, str]] = {"s3": _STORES["s3"]}
    reaches_any_endpoint = False
    as_text = _TRINO_TEXT

    def statements(self) -> list[str]:
        return self.external_table()

    def view_identifier(self, name: str) -> str:
        # Its tables are defined in Hive's language, and its views in Trino's.
        return '"' + name.replace('"', '""') + '"'


class Trino(Dialect):
    engine = "Trino"
    stores = _STORES
    types = same_names("boolean", "bigint", "double", "date") | {
        "int": "INTEGER",
        "float": "REAL",
        "string": "VARCHAR",
        "array": "ARRAY({item})",
        "map": "MAP(VARCHAR, {item})",
        "struct": "ROW({fields})",
    }
    as_text = _TRINO_TEXT
    column_names = _HIVE_COLUMN
    table_names = _WORD

    def statements(self) -> list[str]:
        _refuse_subfolders(self)
        _refuse_capital_keys(self)
        properties = ["format = 'JSON'", f"external_location = {self.string(self.folder)}"]
        sync = []
        if self.keys:
            keys = ", ".join(self.string(key) for key, _ in self.partitions)
            properties.append(f"partitioned_by = ARRAY[{keys}]")
            name = self.string(self.name.lower())
            sync = [f"CALL system.sync_partition_metadata('default', {name}, 'ADD')"]
            self.notes.append("Run the last statement again whenever new folders appear.")
        columns = block(self.column_lines() + self.key_lines())
        table = self.qualified(self.table)
        return [f"CREATE TABLE {table} {columns}\nWITH {block(properties)}", *sync]

    def qualified(self, table: str) -> str:
        return f'"default".{table}'


class Presto(Trino):
    engine = "Presto"
    extensions = (".raw", ".gz")


class Flink(Dialect):
    engine = "Flink"
    # Its reference promises only plain files, and some releases drop rows of compressed ones.
    extensions = (".raw",)
    stores = _STORES
    quote = "`"
    types = _TYPES | {
        "binary": "BYTES",
        "timestamp": "TIMESTAMP_LTZ(6)",
        "timestamp_ntz": "TIMESTAMP(6)",
        "struct": "ROW<{fields}>",
    }
    as_text: ClassVar[Mapping[str, str]] = {"json": "a lone string loses its quotes"}

    def statements(self) -> list[str]:
        options = {
            "connector": "filesystem",
            "path": self.folder,
            "format": "json",
            "json.timestamp-format.standard": "ISO-8601",
        }
        lines = [
            f"CREATE TABLE {self.table} {block(self.column_lines() + self.key_lines())}",
            *([f"PARTITIONED BY ({', '.join(self.keys)})"] if self.keys else []),
            f"WITH {block(f'{self.string(k)} = {self.string(v)}' for k, v in options.items())}",
        ]
        return ["\n".join(lines)]
