"""`newsreel journals append` and `read`: a journal's bytes or records, in and out."""

import codecs
import contextlib
import dataclasses
import os
import stat
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, Annotated, Any

import typer

from newsreel.cli.common.options import (
    UsageError,
    as_offset,
    as_path,
    checked_by,
    option_group,
    usage_errors,
)
from newsreel.cli.common.output import (
    BrokerOption,
    DataOption,
    SelectorOption,
    note,
    open_client,
    pointing_out_tables,
    print_json,
    write_out,
)
from newsreel.cli.common.record_options import RecordOptions, read_record_options
from newsreel.model.errors import DiskError
from newsreel.model.names import check_journal_name
from newsreel.model.units import parse_time

if TYPE_CHECKING:
    from newsreel.formats.lines import LineMender

_MAX_BYTES_IN_MEMORY = 1 << 20
# A much longer sleep overflows.
_CENTURY_SECONDS = 100 * 365 * 86400

NameArgument = Annotated[
    str | None, typer.Argument(metavar="NAME", help="The journal. Leave it out with -l.")
]


def _start_offset(text: str) -> int:
    return -1 if text == "-1" else as_offset(text)


def append(
    name: NameArgument = None,
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE",
            callback=checked_by(as_path),
            help="What to append; - or none is standard input.",
        ),
    ] = "-",
    offset: Annotated[
        int | None,
        typer.Option(metavar="N", parser=as_offset, help="Append only if the journal ends here."),
    ] = None,
    selector: SelectorOption = None,
    input_format: Annotated[
        str | None,
        typer.Option(
            "--format",
            metavar="NAME",
            help="The input's format: jsonl (the default), csv, protobuf or avro.",
        ),
    ] = None,
    key: Annotated[
        str | None,
        typer.Option(metavar="FIELD", help="The field whose value chooses a record's journal."),
    ] = None,
    mapping: Annotated[
        str | None, typer.Option(metavar="RULE", help="modulo (the default), rendezvous or random.")
    ] = None,
    transaction: Annotated[
        bool, typer.Option("--transaction", help="Commit the records together, at the end.")
    ] = False,
    broker: BrokerOption = None,
    data: DataOption = None,
) -> None:
    """Append a file or standard input: all of it, or nothing.

    Prints the offsets at which the append begins and ends. A table's partition takes only records
    that fit it.

    With -l, --format, --key, --mapping or --transaction, the input is records. Each is checked,
    written in its journal's framing and published as it arrives. Prints how many there were.
    """
    if selector is not None and name is not None and file == "-":
        file = name
        name = None
    chosen = _selector(name, selector)
    if name is None or transaction or {input_format, key, mapping} != {None}:
        _refuse_byte_options(offset=offset)
        from newsreel.cli.journals.records import publish_all
        from newsreel.client.tables import select_table
        from newsreel.formats.framing import content_type_of, framing_class
        from newsreel.formats.keys.label import agreed_key
        from newsreel.formats.keys.mapping import check_keyed_mapping, check_mapping

        with usage_errors():
            kind = framing_class(content_type_of(input_format or "jsonl"))
            (check_mapping if key is None else check_keyed_mapping)(mapping or "modulo")
        with (
            _opened(file) as source,
            open_client(broker, data, create=False) as client,
            pointing_out_tables(client, name),
        ):
            table = select_table(client, chosen)
            if table.key is not None:
                # The publisher takes the table's own key from each record.
                agreed_key(table.key, key, table.schema)
                key = None
            reader = kind(table.schema)
            with (
                client.publisher(chosen, mapping=mapping or "modulo") as publisher,
                publisher.transaction() if transaction else contextlib.nullcontext(),
            ):
                count = publish_all(publisher, source, reader, key, transaction)
        print_json({"records": count})
        return
    with (
        _opened(file) as source,
        open_client(broker, data, create=False) as client,
        pointing_out_tables(client, name),
    ):
        from newsreel.formats.lines import mender_for

        # Input from a pipe cannot be had again, so fail before taking it.
        lines = mender_for(client.journal(name).table)
        if source.isatty():
            note("Reading from the terminal. End with Ctrl-D.")
        with _seekable(source, lines) as content:
            commit = client.append(name, content, offset=offset)
    print_json({"journal": name, "begin": commit.begin, "end": commit.end})


def _selector(name: str | None, selector: str | None) -> str:
    if (name is None) == (selector is None) or not (name or selector or "").strip():
        raise UsageError("name one journal, or choose some with -l SELECTOR, but not both.")
    if name is not None:
        with usage_errors():
            check_journal_name(name)
    return selector or f"name={name}"


def _refuse_byte_options(**options: int | None) -> None:
    for option, value in options.items():
        if value is not None:
            raise UsageError(
                f"--{option} counts one journal's bytes, so it cannot be used here. Leave it out."
            )


def _opened(file: str) -> contextlib.AbstractContextManager[IO[bytes]]:
    return contextlib.nullcontext(sys.stdin.buffer) if file == "-" else open(file, "rb")


@contextlib.contextmanager
def _seekable(source: IO[bytes], lines: "LineMender | None") -> Iterator[IO[bytes]]:
    """`source`, or a copy of it that a retry can read again."""
    status = os.fstat(source.fileno())
    # Small files are copied too, because those under /proc and /sys misstate their size.
    is_large = stat.S_ISREG(status.st_mode) and status.st_size > _MAX_BYTES_IN_MEMORY
    if is_large and not source.tell() and not _needs_mending(source, status.st_size, lines):
        yield source
        return
    with tempfile.SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY) as copy:
        try:
            while piece := source.read(_MAX_BYTES_IN_MEMORY):
                copy.write(lines.feed(piece) if lines else piece)
            copy.write(lines.finish() if lines else b"")
            copy.seek(0)
        except OSError as error:
            raise DiskError(
                f"cannot copy the input to {tempfile.gettempdir()}: {error.strerror}. "
                "Nothing was appended. Name a file, or set TMPDIR to a folder with room."
            ) from None
        yield copy


def _needs_mending(file: IO[bytes], size: int, lines: "LineMender | None") -> bool:
    if lines is None:
        return False
    first, last = os.pread(file.fileno(), 3, 0), os.pread(file.fileno(), 1, size - 1)
    return lines.renames or first == codecs.BOM_UTF8 or last != b"\n"


@option_group(read_record_options, into="options")
def read(
    options: RecordOptions,
    name: NameArgument = None,
    offset: Annotated[
        int | None,
        typer.Option(metavar="N", parser=_start_offset, help="Where to start; -1 is the head."),
    ] = None,
    end: Annotated[
        int | None, typer.Option(metavar="N", parser=as_offset, help="Where to stop.")
    ] = None,
    selector: SelectorOption = None,
    records: Annotated[
        bool, typer.Option("--records", help="Print committed records as JSON lines.")
    ] = False,
    with_offsets: Annotated[
        bool, typer.Option("--with-offsets", help="Wrap each record with its journal and offset.")
    ] = False,
    broker: BrokerOption = None,
    data: DataOption = None,
) -> None:
    """Write a journal's bytes to standard output.

    With -l, --records, or any flag that speaks of records or a position, it writes committed
    records as JSON lines instead, whatever the journal's framing.
    """
    chosen = _selector(name, selector)
    options = dataclasses.replace(options, with_offsets=with_offsets)
    if options.has_start and offset is not None:
        raise UsageError("--offset is given with --since, --last or --number. Choose one.")
    if with_offsets and options.with_metadata:
        raise UsageError("both --with-offsets and --with-metadata are given. Choose one.")
    if end is not None and offset is not None and end < offset:
        raise UsageError("--end is before --offset. Swap them.")
    if name is None or records or options.needs_records:
        _refuse_byte_options(end=end, offset=None if name or offset == -1 else offset)
        from newsreel.cli.common.reading import print_records

        named: dict[int | None, Any] = {None: "beginning", -1: "head"}
        with open_client(broker, data, create=False) as client, pointing_out_tables(client, name):
            print_records(client, chosen, options, named.get(offset, {name: offset}))
        return
    with open_client(broker, data, create=False) as client, pointing_out_tables(client, name):
        if options.since:
            from newsreel.cli.common.reading import offset_since

            since = parse_time(options.since)
            if options.follow:
                time.sleep(max(0.0, min(since - time.time(), _CENTURY_SECONDS)))
            offset = offset_since(client, name, since)
            if end is not None and end < offset:
                return
        chunks = client.read(
            name, offset, end=end, follow=options.follow, skip_gaps=options.skip_gaps
        )
        write_out(chunk.data for chunk in chunks)
