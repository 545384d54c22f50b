"""Takes envelopes out of a column of JSON lines, so that the rest can be read at full speed."""

import msgspec
import numpy as np
import pyarrow.compute as pc

from newsreel.formats.arrow.buffers import (
    TEXT,
    Array,
    Numbers,
    bounds_of,
    from_offsets,
    join_frames,
    mask_of,
    offsets_and_bytes,
    slices,
)
from newsreel.formats.arrow.envelopes import USUAL_ENVELOPE
from newsreel.formats.envelope import from_json
from newsreel.formats.framing import Framing
from newsreel.formats.json.rows import ENVELOPE_NAME
from newsreel.formats.json.values import dumps, may_hold
from newsreel.formats.uuids import NIL
from newsreel.model.table import ENVELOPE_KEY

_MEMBER = rf'^{ENVELOPE_NAME.decode()}:{USUAL_ENVELOPE},"$'
# An envelope with more closing braces than this is left in its line.
_MAX_BRACES = 8
_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def without_envelopes(framing: Framing, frames: Array) -> Array:
    """Those that are unusual stay, once checked. Raises ValueError for a member that is none."""
    bounds, data = offsets_and_bytes(frames)
    begins, sizes = _usual_spans(framing, frames)
    edges = np.column_stack((begins, begins + sizes))[sizes > 0].ravel()
    kept = join_frames(slices(data, np.append(0, edges[1::2]), np.append(edges[::2], len(data))))
    frames = from_offsets(bounds - bounds_of(sizes), kept)
    if may_hold(kept, ENVELOPE_NAME):
        for frame in frames.filter(pc.match_substring(frames, ENVELOPE_NAME)).to_pylist():
            if (found := _decode_members(frame).get(ENVELOPE_KEY)) is not None:
                if ENVELOPE_KEY in (framing.schema or ()):
                    raise ValueError("it may be an envelope or a column")
                from_json(bytes(found))
    return frames


def _usual_spans(framing: Framing, frames: Array) -> tuple[Numbers, Numbers]:
    """Where each line has the member and its comma, if that is where our writers put it."""
    bounds, data = offsets_and_bytes(frames)
    stamped = mask_of(pc.starts_with(frames, b'{%s:"' % dumps(framing.uuid_key)))
    begins = bounds[:-1] + np.where(stamped, len(framing.acknowledgement(NIL)) - 1, 1)
    sizes = np.zeros(len(frames), np.int64)
    rows = np.flatnonzero(begins + 1 < bounds[1:])
    before = data[begins[rows] - 1]
    is_member = before == np.where(stamped[rows], ord(","), ord("{"))
    rows = rows[is_member & (data[begins[rows] + 1] == ENVELOPE_NAME[1])]
    braces = np.append(np.flatnonzero(data == ord("}")), len(data))
    closing = np.searchsorted(braces, begins[rows])
    for _ in range(_MAX_BRACES):
        is_inside = braces[closing] + 3 < bounds[1:][rows]
        rows, closing = rows[is_inside], closing[is_inside]
        ends = braces[closing] + 3
        members = slices(data, begins[rows], ends)
        found = mask_of(pc.match_substring_regex(members, _MEMBER))
        members.filter(found).cast(TEXT)  # Raises unless it is UTF-8.
        sizes[rows[found]] = (ends - 1 - begins[rows])[found]
        rows, closing = rows[~found], closing[~found] + 1
        if not len(rows):
            break
    return begins, sizes
