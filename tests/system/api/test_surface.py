"""A change to what users may rely on must show in review, as a change to surface.txt."""

from tests.system.api.surface import SNAPSHOT, surface


def test_the_public_surface_is_that_of_the_snapshot():
    promised, present = SNAPSHOT.read_text().splitlines(), surface()
    gone = [line for line in promised if line not in present]
    assert not gone, "If the manual shows these, add an upgrade step. Then update the snapshot."
    new = [line for line in present if line not in promised]
    assert not new, "Are these meant to be public? If so: python -m tests.system.api.surface"
