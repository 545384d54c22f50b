"""`ingest`, the Python form of `newsreel ingest`."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Literal

from newsreel.client.blocking import BlockingJournalClient
from newsreel.formats.bad_records import BadRecords
from newsreel.ingest.load.run import run_ingest
from newsreel.ingest.options import IngestOptions, dead_letters_of
from newsreel.ingest.report import IngestReport


def ingest(
    client: BlockingJournalClient,
    files: Iterable[str | os.PathLike[str]] | str | os.PathLike[str],
    table: str,
    *,
    key: str | None = None,
    partitions: int | None = None,
    framing: str | None = None,
    bad_records: BadRecords | None = None,
    dead_letters: str | None = None,
    bad_rows: str | None = None,
    dry_run: bool = False,
    format: Literal["csv", "tsv", "jsonl", "json", "parquet", "avro"] | None = None,
    encoding: str | None = None,
    separator: str | None = None,
    quote: str = '"',
    quoted: Literal["text", "typed"] | None = None,
    skip_rows: int | None = None,
    units_rows: int | None = None,
    footer_rows: int | None = None,
    empty_rows: Literal["keep", "skip"] | None = None,
    repeated_headers: Literal["keep", "skip"] | None = None,
    header: bool | None = None,
    rows_at: str | None = None,
    repeated_keys: Literal["bad", "last"] | None = None,
    null: Iterable[str] | str | None = None,
    decimal: Literal["point", "comma"] | None = None,
    date_order: Literal["dmy", "mdy"] | None = None,
    types: Mapping[str, str] | None = None,
    rename: Mapping[str, str] | None = None,
    round: Iterable[str] | str = (),
    all_text: bool = False,
    folder_columns: bool = True,
    last_line: Literal["wait", "load"] | None = None,
    repeats: Literal["skip", "add"] | None = None,
    allow_changed: bool = False,
    start_over: bool = False,
    max_size: int | None = None,
    progress: Callable[[str, int, int], None] | None = None,
) -> IngestReport:
    """Append the rows of files, globs, folders or "-" to a table, each exactly once.

        ingest(client, "sales.csv", "sales", date_order="dmy", types={"zip": "string"})

    Each option is the flag of `newsreel ingest` of that name, and `types` holds every --type.
    What is left as None is worked out.
    `progress` is called with what is being done, how much of it is done, and how much there is.

    If any file is refused, with RefusedFileError, nothing is appended. With `dry_run` nothing is
    written at all, and the report has the rows that would be added, counting bad ones.
    """
    markers = [null] if isinstance(null, str) else null
    options = IngestOptions(
        format=format,
        encoding=encoding,
        separator=separator,
        quote=quote,
        quoted=quoted,
        skip_rows=skip_rows,
        units_rows=units_rows,
        footer_rows=footer_rows,
        empty_rows=empty_rows,
        repeated_headers=repeated_headers,
        header=header,
        rows_at=rows_at,
        repeated_keys=repeated_keys,
        null=None if markers is None else tuple(markers),
        decimal=decimal,
        date_order=date_order,
        types=dict(types or {}),
        rename=dict(rename or {}),
        round=(round,) if isinstance(round, str) else tuple(round),
        all_text=all_text,
        framing=framing,
        dead_letters=dead_letters_of(table, bad_records, dead_letters, bad_rows),
        folder_columns=folder_columns,
        last_line=last_line,
        repeats=repeats,
        allow_changed=allow_changed,
        start_over=start_over,
        max_size=max_size,
    )
    paths = [files] if isinstance(files, str | os.PathLike) else list(files)
    return run_ingest(
        client,
        paths,
        table,
        options,
        key=key,
        partitions=partitions,
        progress=progress,
        dry_run=dry_run,
    )
