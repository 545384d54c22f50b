"""The rows in a request's body, found a piece at a time: JSON objects, and arrays of them."""

import codecs
import decimal
import gzip
import json
import re
import zlib
from collections.abc import Generator, Iterator
from typing import IO, Any, NamedTuple, TypeAlias, TypeVar

from newsreel.formats.errors import RecordError
from newsreel.formats.json.repeats import first_repeat
from newsreel.formats.json.spelling import MAX_DEPTH, check_line
from newsreel.model.decoding import marked_encoding
from newsreel.model.errors import InvalidInputError, LimitExceededError
from newsreel.model.units import format_size

T = TypeVar("T")
# As `Threads.run` takes them: between steps, whether the next is a long one.
Steps: TypeAlias = Generator[bool, None, T]

MAX_BODY_BYTES = 64 << 20
GZIP_MARK = b"\x1f\x8b"
_PIECE_BYTES = 32 << 10
_LONG_BYTES = 128 << 10
# A fault this near the end of the text may only be a word or an escape that is cut in two.
_LONGEST_WORD = 16
_FLOAT_DIGITS = 15
_SPACE = re.compile(r"[ \t\r\n]*")
_NOT_UTF8 = "this is not UTF-8 text. Send it as UTF-8."
_TOO_DEEP = f"it nests more than {MAX_DEPTH} levels deep. Flatten it."


class Row(NamedTuple):
    """`number` and `line` count from 1."""

    value: Any
    number: int
    line: int


def refusal(reason: str, row: int, line: int, column: str | None = None) -> RecordError:
    message = f"row {row:,}, at line {line:,}: {reason} Nothing was added."
    return RecordError(message, row=row, line=line, column=column)


def body_too_large() -> LimitExceededError:
    return LimitExceededError(
        f"a request holds at most {format_size(MAX_BODY_BYTES)} of JSON. Split this one, or load "
        "it with `newsreel ingest`. Nothing was added."
    )


class Body:
    """One pass over a body's bytes, which it unpacks if they are gzip's."""

    def __init__(self, file: IO[bytes]) -> None:
        file.seek(0)
        self.is_packed = file.read(len(GZIP_MARK)) == GZIP_MARK
        file.seek(0)
        self._file = gzip.GzipFile(fileobj=file, mode="rb") if self.is_packed else file
        self.bytes_read = 0

    def read(self, size: int = _PIECE_BYTES) -> bytes:
        try:
            data = self._file.read(min(size, MAX_BODY_BYTES + 1 - self.bytes_read))
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InvalidInputError(
                f"the body is not whole gzip: {error}. With curl, send it by --data-binary. "
                "Nothing was added."
            ) from None
        self.bytes_read += len(data)
        if self.bytes_read > MAX_BODY_BYTES:
            raise body_too_large()
        return data


class RowScanner:
    """`charset` is what the request says of its text. No encoding is guessed."""

    def __init__(self, body: Body, charset: str | None = None) -> None:
        self._body = body
        self._charset = charset
        self._decoder: codecs.IncrementalDecoder | None = None
        self._text, self._at, self._is_all = "", 0, False
        # The line that `_counted_to` lies in.
        self._line, self._counted_to = 1, 0
        self._rows = 0

    def rows(self) -> Iterator[Row | bool]:
        """Each row, and between them the steps of reading. Raises RecordError."""
        if not (yield from self._peek()):
            raise InvalidInputError(
                "the body is empty. Send a JSON object, an array of them, or one on each line."
            )
        while next_character := (yield from self._peek()):
            if next_character == "[":
                yield from self._array()
            else:
                yield (yield from self._row())

    def _array(self) -> Iterator[Row | bool]:
        self._at += 1
        if (yield from self._peek()) != "]":
            yield (yield from self._row())
            while (yield from self._peek()) == ",":
                self._at += 1
                if (yield from self._peek()) == "]":
                    raise self._malformed("A comma follows the last row,", self._at)
                yield (yield from self._row())
            if (yield from self._peek()) != "]":
                raise self._malformed("Expecting ',' or ']'", self._at)
        self._at += 1

    def _row(self) -> Steps[Row]:
        line = self._line_at(self._at)
        while True:
            try:
                value, end = _parse(self._text, self._at)
                # A number may go on in the next piece.
                if end < len(self._text) or self._is_all:
                    check_line(self._text[self._at : end].encode(), value)
                    break
            except json.JSONDecodeError as error:
                is_near_end = len(self._text) - error.pos < _LONGEST_WORD
                if self._is_all or not (is_near_end or error.msg.startswith("Unterminated")):
                    raise self._malformed(error.msg, error.pos) from None
            except (ValueError, ArithmeticError, RecursionError) as error:
                column = getattr(error, "column", None)
                raise refusal(_reason(error), self._rows + 1, line, column) from None
            yield from self._read_more()
        self._at, self._rows = end, self._rows + 1
        return Row(value, self._rows, line)

    def _peek(self) -> Steps[str]:
        """The next character that is not white space; nothing at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or self._is_all:
                return self._text[self._at : self._at + 1]
            yield from self._read_more()

    def _read_more(self) -> Steps[None]:
        """A row that is not whole yet is parsed again with each piece, so pieces grow."""
        self._line_at(self._at)
        self._text, self._at, self._counted_to = self._text[self._at :], 0, 0
        yield len(self._text) > _LONG_BYTES
        data = self._body.read(max(_PIECE_BYTES, len(self._text)))
        self._is_all = not data
        if self._decoder is None:
            marked = marked_encoding(data)
            encoding = marked or ("ascii" if _is_other_charset(self._charset) else "utf-8")
            self._decoder = codecs.getincrementaldecoder(encoding)()
        try:
            self._text += self._decoder.decode(data, self._is_all)
        except UnicodeDecodeError as error:
            line = self._line_at(len(self._text)) + error.object.count(b"\n", 0, error.start)
            said = f"its charset is {self._charset!r:.40}, so " * (error.encoding == "ascii")
            message = f"line {line:,}: {said}{_NOT_UTF8} Nothing was added."
            raise InvalidInputError(message, line=line) from None

    def _line_at(self, position: int) -> int:
        self._line += self._text.count("\n", self._counted_to, position)
        self._counted_to = position
        return self._line

    def _malformed(self, cause: str, position: int) -> RecordError:
        rest = self._text[position : position + 40]
        if "\0" in rest:
            reason = _NOT_UTF8
        elif not rest:
            reason = "the JSON ends too soon. The body may be cut short, or lack a bracket."
        else:
            cause = cause.removesuffix(" at").removesuffix(" starting")
            reason = f"this is not valid JSON: {cause[0].lower()}{cause[1:]} at {rest!r}."
        return refusal(reason, self._rows + 1, self._line_at(position))


def _is_other_charset(charset: str | None) -> bool:
    return (charset or "utf-8").lower() not in ("utf-8", "utf8")


def _reason(error: Exception) -> str:
    if isinstance(error, RecordError):
        return str(error)
    if isinstance(error, RecursionError) or "levels deep" in str(error):
        return _TOO_DEEP
    return "it has a number with too many digits, or too large an exponent. Send that as text."


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        key = first_repeat([key for key, _ in pairs])
        raise RecordError(
            f"it has the key {key!r:.80} twice. Give each value a key of its own.", column=key
        )
    return members


def _fraction(text: str) -> float | decimal.Decimal:
    """A Decimal loses no digit. A float is checked far faster, and will do if it prints alike."""
    if len(text) <= _FLOAT_DIGITS and "e" not in text and repr(number := float(text)) == text:
        return number
    return decimal.Decimal(text)


# msgspec cannot say where a value ends.
_parse = json.JSONDecoder(parse_float=_fraction, object_pairs_hook=_object).raw_decode
