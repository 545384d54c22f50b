"""Avro, by rows and by columns."""

from typing import TYPE_CHECKING, cast

from msgspec.structs import replace

from newsreel.formats.evolved import schema_by_place, slots_of
from newsreel.formats.framing import AVRO, framing_for
from newsreel.model.errors import InvalidInputError
from newsreel.model.labels import CONTENT_TYPE
from newsreel.model.spec import JournalSpec
from newsreel.model.table import DROPPED_COLUMNS
from newsreel.model.values import Journal

if TYPE_CHECKING:  # It needs an extra, which `framing_for` checks for.
    from newsreel.formats.avro.rows import AvroFraming


def avro_header(spec: Journal | JournalSpec) -> bytes:
    """What to put in front of an Avro journal's bytes to make them a file for any Avro tool."""
    record = spec.table if isinstance(spec, Journal) else None
    spec = spec.spec if isinstance(spec, Journal) else spec
    if spec.label(CONTENT_TYPE) != AVRO:
        raise InvalidInputError(
            f"journal {spec.name!r} does not hold Avro: its label {CONTENT_TYPE} is not {AVRO}."
        )
    if record and record.columns:
        spec = replace(spec, schema=schema_by_place(slots_of(record)))
    elif DROPPED_COLUMNS in spec.labels:
        raise InvalidInputError(
            f"the records of {spec.name!r} hold columns that were dropped, which its spec does not "
            "show. Pass the journal itself, as client.journal(name) gives it."
        )
    return cast("AvroFraming", framing_for(spec)).header()
