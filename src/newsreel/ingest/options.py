"""What a user can say about files, in place of a guess."""

import codecs

import msgspec
from msgspec.structs import force_setattr

from newsreel.formats.bad_records import skips
from newsreel.model.errors import InvalidInputError, suggestion
from newsreel.model.schema import parse_type

FORMATS = ("csv", "jsonl", "json", "parquet", "avro")
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "space": " "}


class IngestOptions(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Each field is a flag of `newsreel ingest`. What is left as None is worked out."""

    format: str | None = None
    encoding: str | None = None
    separator: str | None = None
    quote: str = '"'
    quoted: str | None = None
    skip_rows: int | None = None
    units_rows: int | None = None
    footer_rows: int | None = None
    empty_rows: str | None = None
    repeated_headers: str | None = None
    header: bool | None = None
    rows_at: str | None = None
    repeated_keys: str | None = None
    null: tuple[str, ...] | None = None
    decimal: str | None = None
    date_order: str | None = None
    types: dict[str, str] = {}
    rename: dict[str, str] = {}
    round: tuple[str, ...] | None = None
    all_text: bool = False
    framing: str | None = None
    dead_letters: str | None = None
    folder_columns: bool = True
    last_line: str | None = None
    repeats: str | None = None
    allow_changed: bool = False
    start_over: bool = False
    max_size: int | None = None

    def __post_init__(self) -> None:
        if self.format == "tsv":
            force_setattr(self, "format", "csv")
            force_setattr(self, "separator", self.separator or "\t")
        _check_choice("--format", self.format, FORMATS)
        _check_choice("--repeated-keys", self.repeated_keys, ("bad", "last"))
        _check_choice("--quoted", self.quoted, ("text", "typed"))
        _check_choice("--empty-rows", self.empty_rows, ("keep", "skip"))
        _check_choice("--repeated-headers", self.repeated_headers, ("keep", "skip"))
        _check_choice("--decimal", self.decimal, ("point", "comma"))
        _check_choice("--date-order", self.date_order, ("dmy", "mdy"))
        _check_choice("--last-line", self.last_line, ("wait", "load"))
        _check_choice("--repeats", self.repeats, ("skip", "add"))
        if self.separator is not None:
            force_setattr(self, "separator", _SEPARATOR_NAMES.get(self.separator, self.separator))
            _check_character("--separator", self.separator)
        if self.quote == "none":
            force_setattr(self, "quote", "")
        if self.quote:
            _check_character("--quote", self.quote)
        if self.quote == self.separator:
            raise InvalidInputError("--quote and --separator are the same. Change one of them.")
        counts = {"skip": self.skip_rows, "units": self.units_rows, "footer": self.footer_rows}
        for name, count in counts.items():
            if count is not None and count < 0:
                raise InvalidInputError(f"--{name}-rows is {count}. Give 0 or more.")
        if self.max_size is not None and self.max_size < 1:
            raise InvalidInputError(f"--max-size is {self.max_size}. Give a size such as 50GiB.")
        if self.encoding is not None:
            _check_encoding(self.encoding)
        for label, name in self.rename.items():
            if not name or name != name.strip() or not name.isprintable():
                raise InvalidInputError(
                    f"--rename gives {label!r} the name {name!r}. Give another."
                )
        types = {column: str(parse_type(text)) for column, text in self.types.items()}
        force_setattr(self, "types", types)


def dead_letters_of(
    table: str, bad_records: str | None, dead_letters: str | None, bad_rows: str | None
) -> str | None:
    """Where skipped records go. Nothing else would keep them, so there is always such a table."""
    if None not in (dead_letters, bad_rows) and dead_letters != bad_rows:
        raise InvalidInputError("--bad-rows is another name for --dead-letters. Give only one.")
    named = bad_rows if dead_letters is None else dead_letters
    is_skipping = skips(bad_records, dead_letters=named)
    return f"{table}_dead_letters" if is_skipping and named is None else named


def _check_choice(flag: str, value: str | None, choices: tuple[str, ...]) -> None:
    if value is not None and value not in choices:
        raise InvalidInputError(
            f"{flag} {value!r} is not one of {', '.join(choices)}.{suggestion(value, choices)}"
        )


def _check_character(flag: str, value: str) -> None:
    if len(value) != 1 or not value.isascii() or value in "\r\n\0":
        raise InvalidInputError(f"{flag} {value!r} is not one ASCII character, such as ';'.")


def _check_encoding(name: str) -> None:
    try:
        codecs.getincrementaldecoder(name)
        "".encode(name)
    except LookupError:
        raise InvalidInputError(
            f"--encoding {name!r} is not a text encoding. Name one such as utf-8, utf-16, "
            "windows-1252 or shift_jis."
        ) from None
