"""The limits on any file, and the words for one that passes them."""

from newsreel.ingest.report import RefusedFileError, refusal
from newsreel.model.units import format_size

MAX_RECORD_BYTES = 16 << 20
MAX_NESTING = 128
MAX_PACKING_LAYERS = 3
# A packed file may expand to the larger of these two, unless `max_size` says otherwise.
MAX_UNPACKED_BYTES = 1 << 30
MAX_UNPACKED_RATIO = 200

RECORD_TOO_LONG = (
    f"a record is longer than the limit of {format_size(MAX_RECORD_BYTES)}. "
    "Look for a quote or bracket that is never closed, or split the record."
)


def unpacked_limit(packed_size: int, max_size: int | None) -> int:
    return max_size or max(MAX_UNPACKED_BYTES, packed_size * MAX_UNPACKED_RATIO)


def too_large(name: str, limit: int) -> RefusedFileError:
    return refusal(
        name,
        f"it unpacks to more than the limit of {format_size(limit)}. "
        "If that is expected, raise the limit with --max-size.",
    )
