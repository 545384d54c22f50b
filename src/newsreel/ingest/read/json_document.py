"""Chooses the array of a JSON document that holds its rows."""

import re
from collections.abc import Iterator
from typing import TypeAlias

from newsreel.ingest.read.content import Content, read_range
from newsreel.ingest.read.json_scanner import ByteRange, Outline
from newsreel.ingest.report import FileReport, Guess, refusal, shown
from newsreel.ingest.types.names import words_of
from newsreel.model.errors import suggestion

_Path: TypeAlias = tuple[str, ...]

# Keys as their words in lower case, with _ between. These only a list of results has.
_OF_A_LIST = re.compile(
    r"(.*_)?(page|pageable|paging|pagination|cursor|offset|limit|odata|took|ttl)(_.*)?"
    r"|has_(more|next)|is_truncated|(next|prev|previous|continuation)(_(url|link|token|marker))?"
    r"|(total|num|max|row|record|result|scanned)_(count|size|results|rows|records|elements|found)"
    r"|result_info|response_metadata"
)
# By these APIs describe any answer.
_OF_AN_ANSWER = re.compile(
    r"meta(_?data)?|type|kind|object|bbox|crs|schema|(api_)?version|(status_|error_)?code|status"
    r"|ok|success|done|msg|messages?|errors?|warnings?|info|links|href|url|self|etag|size|count"
    r"|(total_)?(results|rows|records|items)|total|(generated|exported)(_at)?|timestamp"
    r"|last_updated|request_id|copyright|licen[cs]e|attribution"
)


def choose_array(
    content: Content, outline: Outline, rows_at: str | None, report: FileReport
) -> ByteRange | None:
    """None if the whole document is one record, or the file is a sequence of them."""
    if type(outline.value) is int:
        return outline.arrays[outline.value]
    if not isinstance(outline.value, dict) or rows_at == ".":
        return None
    arrays = {path: outline.arrays[index] for path, index in _arrays(outline.value)}
    if rows_at is not None:
        paths = [path for path in arrays if _spelled(path) == rows_at.removeprefix(".")]
        if not paths:
            hint = suggestion(rows_at, list(map(_spelled, arrays)))
            raise refusal(content.name, f"it has no array at {rows_at!r}.{hint}")
    else:
        starts = {path: _first_byte(content, array) for path, array in arrays.items()}
        paths = [path for path in arrays if starts[path] == b"{"]
        paths = paths or [path for path in arrays if starts[path] == b"]"]
    if len(paths) > 1:
        names = ", ".join(repr(_spelled(path)) for path in paths[:10])
        raise refusal(
            content.name,
            f"the rows could be in any of {names}. Name one with --rows-at, or pass --rows-at . "
            "to make the whole document one row.",
        )
    if not paths:
        report.guesses.append(Guess("the document is one row", "--rows-at"))
        return None
    if rows_at is None:
        report.guesses.append(_guess(content.name, outline.value, paths[0]))
    return arrays[paths[0]]


def _guess(file: str, document: dict[str, object], path: _Path) -> Guess:
    """Refuses an order with its items, whose other values would be lost."""
    rows_at, rest = _spelled(path), list(_beside(document, path))
    spelled = {key: "_".join(words_of(key)) for key in rest}
    is_list = document.get("type") == "FeatureCollection" or (
        "id" not in spelled.values() and any(map(_OF_A_LIST.fullmatch, spelled.values()))
    )
    for key in () if is_list else rest:
        if not _OF_AN_ANSWER.fullmatch(spelled[key]):
            raise refusal(
                file,
                f"it may be one row, or have its rows in {rows_at!r}. Pass --rows-at . for one "
                f"row, or --rows-at {rows_at} to leave out the rest, such as {shown(key)}.",
            )
    without = f", without {', '.join(map(shown, rest[:10]))}" if rest else ""
    return Guess(f"only the rows in {rows_at!r}{without}", "--rows-at")


def _beside(value: object, path: _Path) -> Iterator[str]:
    for step in path:
        assert isinstance(value, dict)
        yield from (key for key, other in value.items() if key != step and other not in (None, {}))
        value = value[step]


def _arrays(document: dict[str, object]) -> Iterator[tuple[_Path, int]]:
    unvisited: list[tuple[_Path, object]] = [((), document)]
    for path, value in unvisited:
        if type(value) is int:
            yield path, value
        elif isinstance(value, dict):
            unvisited += [((*path, key), child) for key, child in value.items()]


def _spelled(path: _Path) -> str:
    return ".".join(key or '""' for key in path)


def _first_byte(content: Content, array: ByteRange) -> bytes:
    return read_range(content.file, array.begin + 1, 4096).lstrip()[:1]
