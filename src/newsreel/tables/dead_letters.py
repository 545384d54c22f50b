"""The row that keeps a record which ingest, a pipeline or a consumer has set aside."""

from typing import Any

from newsreel.model.schema import Schema

SCHEMA: Schema = {
    "table_name": "string",
    "file": "string",
    "line": "bigint",
    "column_name": "string",
    "journal": "string",
    "offset": "bigint",
    "reason": "string",
    "record": "string",
    "record_bytes": "binary",
    "shard": "string",
}
MAX_KEPT_BYTES = 1 << 20
_MAX_REASON = 1000


def dead_letter(
    reason: str,
    record: bytes,
    *,
    table_name: str | None = None,
    journal: str | None = None,
    offset: int | None = None,
    file: str | None = None,
    line: int | None = None,
    column_name: str | None = None,
    shard: str | None = None,
) -> dict[str, Any]:
    """A row of SCHEMA without its nulls, so that it also fits a table with fewer columns."""
    # A journal still has the whole of a long record. A file may be gone.
    kept = record if file is not None else _start_of(record)
    text = kept.decode(errors="backslashreplace")
    row = {
        "table_name": table_name,
        "file": file,
        "line": line,
        "column_name": column_name,
        "journal": journal,
        "offset": offset,
        "reason": reason[:_MAX_REASON].encode(errors="backslashreplace").decode(),
        "record": text,
        "record_bytes": None if text.encode() == kept else kept,
        "shard": shard,
    }
    return {name: value for name, value in row.items() if value is not None}


def as_batch(letters: list[dict[str, Any]]) -> Any:
    """An Arrow batch with only the columns that these have."""
    import pyarrow as pa

    from newsreel.formats.arrow.codec import to_arrow_schema

    present = set().union(*letters)
    columns = {name: kind for name, kind in SCHEMA.items() if name in present}
    return pa.RecordBatch.from_pylist(letters, schema=to_arrow_schema(columns))


def _start_of(record: bytes) -> bytes:
    """It ends between two characters of UTF-8, whose later bytes begin with the bits 10."""
    end = MAX_KEPT_BYTES
    while MAX_KEPT_BYTES - 3 < end < len(record) and record[end] >> 6 == 0b10:
        end -= 1
    return record[:end]
