"""Finds the numbers that would change if they were read as a float or a double."""

import pyarrow as pa

from newsreel.formats.arrow.buffers import list_parts
from newsreel.formats.arrow.codec import arrow_type
from newsreel.formats.number_range import NumberRange
from newsreel.ingest.types.spellings import as_lines
from newsreel.model.schema import DataType


def rounds(values: pa.Array, kind: DataType) -> bool:
    """Whether `kind` has too few digits for a number anywhere in `values`."""
    given = values.type
    if not kind.holds("float", "double") or given == arrow_type(kind):
        return False
    if pa.types.is_dictionary(given):
        return rounds(values.dictionary_decode(), kind)
    if kind.fields and pa.types.is_struct(given):
        parts = dict(zip(given.names, values.flatten(), strict=True))
        return any(rounds(parts[name], field) for name, field in kind.fields if name in parts)
    if kind.element and (pa.types.is_map(given) or hasattr(given, "value_field")):
        items = list_parts(values)[1]
        return rounds(items.field(1) if pa.types.is_map(given) else items, kind.element)
    if not (pa.types.is_integer(given) or pa.types.is_decimal(given) or given == pa.float64()):
        return False
    numbers = NumberRange()
    numbers.add(as_lines(values.cast(pa.string())))
    return numbers.rounds(kind)
