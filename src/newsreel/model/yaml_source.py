"""YAML as people save it, read into nodes that know their file, line and field.

Scalars stay text until the reader asks for a type, so `no`, `007` and `1.10` mean what was typed.
"""

import dataclasses
import re
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, ScalarNode, SequenceNode
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.reader import ReaderError

from newsreel.model.decoding import decode_text
from newsreel.model.errors import InvalidInputError, InvalidSpecError, suggestion

MAX_DEPTH = 100
MAX_FILE_BYTES = 64 << 20

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NULL = "tag:yaml.org,2002:null"
_MERGE = "tag:yaml.org,2002:merge"
_NO_BREAK_SPACE = "a no-break space, as pasted from a web page, is no space to YAML. Retype it."


@dataclasses.dataclass(frozen=True)
class Node:
    """One value of a document. `field` is its path from the root, such as `fragment.length`."""

    _raw: Any
    source: str
    line: int
    field: str = ""
    _depth: int = 0

    @property
    def is_mapping(self) -> bool:
        return isinstance(self._raw, MappingNode)

    @property
    def is_list(self) -> bool:
        return isinstance(self._raw, SequenceNode)

    @property
    def is_null(self) -> bool:
        return bool(self._raw.tag == _NULL)

    def error(self, message: str) -> InvalidSpecError:
        """An error to raise, which says where this value is."""
        where = f"{self.source}:{self.line}: " + (f"{self.field}: " if self.field else "")
        return InvalidSpecError(where + message, field=self.field)

    def text(self) -> str:
        if not isinstance(self._raw, ScalarNode):
            raise self.error(f"expected one value, not {self._kind()}.")
        try:
            # JSON spells an emoji as two escapes, which the parser leaves apart.
            return str(self._raw.value).encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeDecodeError:
            raise self.error(f"{self._kind()} holds half of an escaped character.") from None

    def integer(self) -> int:
        if not re.fullmatch(r"[-+]?[0-9]{1,30}", self.text()):
            raise self.error(f"expected a whole number, not {self._kind()}.")
        return int(self.text())

    def boolean(self) -> bool:
        value = _BOOLEANS.get(self.text().lower())
        if value is None:
            raise self.error(f"expected true or false, not {self._kind()}.")
        return value

    def items(self) -> list["Node"]:
        """The entries of a list. A lone value is a list of one, and no value is an empty list."""
        if not self.is_list:
            return [] if self.is_null else [self]
        return [
            self._child(raw, raw.start_mark, f"{self.field}[{index}]")
            for index, raw in enumerate(self._raw.value)
        ]

    def mapping(self, known: Collection[str] | None = None) -> dict[str, "Node"]:
        """The entries of a mapping, in order. With `known`, any other key is an error."""
        entries = self._entries()
        for key, node in entries.items():
            if known is not None and key not in known:
                hint = suggestion(key, known) or f" Use one of {', '.join(known)}."
                raise node.error(_NO_BREAK_SPACE if "\xa0" in key else f"unknown key.{hint}")
        return entries

    def _entries(self) -> dict[str, "Node"]:
        if self.is_null:
            return {}
        if not self.is_mapping:
            raise self.error(f"expected `key: value` lines, not {self._kind()}.")
        merged: dict[str, Node] = {}
        own: dict[str, Node] = {}
        for raw_key, raw_value in self._raw.value:
            if raw_key.tag == _MERGE:
                for base in self._child(raw_value, raw_key.start_mark, self.field).items():
                    merged = dataclasses.replace(base, field=self.field)._entries() | merged
                continue
            key = self._child(raw_key, raw_key.start_mark, self.field).text()
            field = f"{self.field}.{key}" if self.field else key
            node = self._child(raw_value, raw_key.start_mark, field)
            if key in own:
                raise node.error(f"this key is also on line {own[key].line}. Keep only one.")
            own[key] = node
        return merged | own

    def _child(self, raw: Any, mark: Any, field: str) -> "Node":
        if self._depth >= MAX_DEPTH:
            raise _error_at(self.source, self.line, "values nest too deeply, or hold themselves.")
        return Node(raw, self.source, mark.line + 1, field, self._depth + 1)

    def _kind(self) -> str:
        if isinstance(self._raw, ScalarNode):
            return repr(self._raw.value[:80])
        return "a list" if self.is_list else "a mapping"


def load_yaml(path: Path) -> Node:
    """The one document of a file."""
    first, *others = parse_yaml(read_source(path), str(path))
    if others:
        raise others[0].error("a second document starts here. Remove the `---` before it.")
    return first


def read_source(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}.") from None


def parse_yaml(content: bytes | str, source: str) -> list[Node]:
    """The documents in `content`, of which there is at least one. Errors call it `source`."""
    if len(content) > MAX_FILE_BYTES:
        raise InvalidSpecError(f"{source} is over {MAX_FILE_BYTES >> 20} MiB. Split it.")
    text = content if isinstance(content, str) else decode_text(content, source, InvalidSpecError)
    # Joining files with `cat` leaves a byte-order mark at the start of a later line.
    text = re.sub("(?m)^\ufeff+", "", re.sub(r"\r\n?", "\n", text))
    nodes = [Node(raw, source, raw.start_mark.line + 1) for raw in _compose(text, source)]
    documents = [node for node in nodes if not node.is_null]
    if not documents:
        raise InvalidSpecError(f"{source} is empty.")
    return documents


def _compose(text: str, source: str) -> Iterator[Any]:
    try:
        with warnings.catch_warnings(action="ignore"):  # Reusing an anchor is legal, yet warns.
            yield from list(YAML(typ="safe", pure=True).compose_all(text))
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        message = f"YAML cannot hold the character {text[error.position]!r}. Remove it."
        raise _error_at(source, line, message) from None
    except MarkedYAMLError as error:
        raise _syntax_error(error, text, source) from None
    # The parser asserts on an unknown %YAML version, and fails in chr() on an escape too large.
    except (YAMLError, RecursionError, AssertionError, ValueError, OverflowError) as error:
        raise InvalidSpecError(f"{source} is not valid YAML: {error}.") from None


def _syntax_error(error: MarkedYAMLError, text: str, source: str) -> InvalidSpecError:
    line = (error.problem_mark or error.context_mark).line
    for number, written in enumerate(text.split("\n")[: line + 1], 1):
        if re.search("(^ *-?|:)\xa0", written):
            return _error_at(source, number, _NO_BREAK_SPACE)
    message = f"not valid YAML: {error.problem}"
    if error.context and error.context_mark and error.context_mark.line != line:
        message += f" ({error.context} that starts on line {error.context_mark.line + 1})"
    written = "".join(text.split("\n")[line : line + 1])
    if "\t" in written:
        message += ". Use spaces, not tabs"
    elif "mapping values" in str(error.problem):
        message += ". Check the indentation, and quote text that holds ': '"
    return _error_at(source, line + 1, message + ".")


def _error_at(source: str, line: int, message: str) -> InvalidSpecError:
    return InvalidSpecError(f"{source}:{line}: {message}")
