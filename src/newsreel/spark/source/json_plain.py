"""Which JSON lines Spark's own reader reads exactly as ours does.

Spark's is lenient in other ways than ours: it takes a number for text, an array for several rows
and an object of unknown keys for a row of nulls, and it filters on the first of a repeated key. So
it gets only lines that our reader accepts and that are also spelled plainly, as our writers spell
them: known keys, each once and in the schema's order, and values in one form for each type.
"""

import functools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from newsreel.formats.arrow.envelopes import USUAL_ENVELOPE
from newsreel.formats.framing import Framing
from newsreel.formats.json.rows import JsonFraming
from newsreel.formats.json.values import dumps
from newsreel.model.schema import DataType, row_type
from newsreel.model.table import ENVELOPE_KEY

# Spark's parser has limits on the length of a value.
_LONGEST_LINE = 1 << 20
_SPACE = " ?"
_DIGITS = r"[0-9]{1,40}"
_NUMBER = rf"-?{_DIGITS}(?:\.[0-9]{{1,80}})?(?:[eE][+-]?[0-9]{{1,3}})?"
# Spark reads -0 as an integer, which has no sign.
_FLOATING = (
    rf"(?:0|-?[1-9][0-9]{{0,40}}|-?{_DIGITS}(?:\.[0-9]{{1,80}}(?:[eE][+-]?[0-9]{{1,3}})?"
    r'|[eE][+-]?[0-9]{1,3})|"NaN"|"-?Infinity")'
)
_DATE = "[0-9]{4}-[0-9]{2}-[0-9]{2}"
_TIME = rf"{_DATE}T(?:[01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](?:\.[0-9]{{1,6}})?"
_BASE64 = "[A-Za-z0-9+/]"
# Spark keeps a map's repeated keys and spells json anew, so neither type is here.
_SCALARS = {
    "boolean": "(?:true|false)",
    "int": f"-?{_DIGITS}",
    "bigint": f"-?{_DIGITS}",
    "float": _FLOATING,
    "double": _FLOATING,
    "decimal": f'(?:{_NUMBER}|"{_NUMBER}")',
    "string": r'"(?:[^"\\\x00-\x1f]|\\["\\/bfnrtu])*"',
    "binary": f'"(?:{_BASE64}{{4}})*(?:{_BASE64}{{2}}==|{_BASE64}{{3}}=)?"',
    "date": f'"{_DATE}"',
    "timestamp": f'"{_TIME}(?:Z|[+-](?:0[0-9]|1[0-7]):[0-5][0-9])"',
    "timestamp_ntz": f'"{_TIME}"',
}
# An array's pattern holds its item's twice.
_LONGEST_PATTERN = 1 << 20


def may_be_plain(framing: Framing) -> bool:
    """Never once a column was renamed or dropped: Spark would go by today's names alone."""
    return type(framing) is JsonFraming and _lines(row_type(framing.schema or {})) is not None


def is_plainly_spelled(framing: Framing, data: bytes) -> bool:
    """For whole lines. Whether they are JSON at all, and fit, is for our reader to say."""
    ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
    if np.diff(ends, prepend=0).max(initial=0) > _LONGEST_LINE:
        return False
    block = pa.array([data], pa.large_binary())
    pattern = _lines(row_type(framing.schema or {}))
    return bool(pc.match_substring_regex(block, pattern)[0].as_py())


@functools.lru_cache(maxsize=64)
def _lines(row: DataType) -> str | None:
    if row.holds("json", "map") or any(name.lower() == ENVELOPE_KEY for name, _ in row.fields):
        return None
    try:
        # Spark passes over an envelope, as over any member that it was not asked for.
        line = rf"\{{(?:{_key(ENVELOPE_KEY)}:{USUAL_ENVELOPE},?)?" + _value(row).removeprefix(r"\{")
        pattern = rf"\A(?:{line}\r?\n)*\z"
        pc.match_substring_regex(pa.array([b""]), pattern)
    except (OverflowError, pa.ArrowInvalid):
        return None
    return pattern


def _value(kind: DataType) -> str:
    if kind.kind == "struct":
        members = (
            f"(?:{_key(name)}:{_SPACE}{_or_null(field)}(?:,{_SPACE})?)?"
            for name, field in kind.fields
        )
        pattern = rf"\{{{''.join(members)}\}}"
    elif kind.element:
        item = _or_null(kind.element)
        pattern = rf"\[(?:{item}(?:,{_SPACE}{item})*)?\]"
    else:
        pattern = _SCALARS[kind.kind]
    if len(pattern) > _LONGEST_PATTERN:
        raise OverflowError
    return pattern


def _or_null(kind: DataType) -> str:
    return f"(?:{_value(kind)}|null)"


def _key(name: str) -> str:
    return "".join(f"\\x{byte:02x}" for byte in dumps(name))
