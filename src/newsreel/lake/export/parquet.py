"""The bytes of an export's files."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from newsreel.formats.arrow.types import FOLDER_KEYS_METADATA


def encode(
    rows: Any, folder_keys: Sequence[str], footer: Mapping[bytes, bytes] | None = None
) -> bytes:
    rows = rows.replace_schema_metadata({b"pandas": _for_pandas(rows.schema)})
    output = pa.BufferOutputStream()
    with pq.ParquetWriter(output, rows.schema, compression="zstd") as writer:
        writer.write_table(rows)
        # Not in the schema, which programs copy into files of their own.
        writer.add_key_value_metadata(
            {FOLDER_KEYS_METADATA: json.dumps(folder_keys), **(footer or {})}
        )
    return bytes(output.getvalue())


def _for_pandas(schema: Any) -> str:
    """Without this, one null makes floats of a column of integers, and long ones lose digits."""
    columns = [
        {
            "name": field.name,
            "field_name": field.name,
            "pandas_type": str(field.type),
            "numpy_type": str(field.type).capitalize(),
            "metadata": None,
        }
        for field in schema
        if pa.types.is_integer(field.type)
    ]
    return json.dumps({"index_columns": [], "column_indexes": [], "columns": columns})
