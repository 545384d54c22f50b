"""Avro, by rows and by columns."""

from typing import TYPE_CHECKING, cast

from newsreel.formats.framing import AVRO, framing_for
from newsreel.model.errors import InvalidInputError
from newsreel.model.labels import CONTENT_TYPE
from newsreel.model.spec import JournalSpec

if TYPE_CHECKING:  # It needs an extra, which `framing_for` checks for.
    from newsreel.formats.avro.rows import AvroFraming


def avro_header(spec: JournalSpec) -> bytes:
    """What to put in front of an Avro journal's bytes to make them a file for any Avro tool."""
    if spec.label(CONTENT_TYPE) != AVRO:
        raise InvalidInputError(
            f"journal {spec.name!r} does not hold Avro: its label {CONTENT_TYPE} is not {AVRO}."
        )
    return cast("AvroFraming", framing_for(spec)).header()
