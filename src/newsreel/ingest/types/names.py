"""Which column of the table each column of a file goes to."""

import re
import unicodedata
from collections.abc import Iterable, Sequence


def column_names(given: Sequence[str], known: Iterable[str], reserved: str) -> list[str]:
    """Distinct names that SQL can use. One that the table has keeps the table's letter case."""
    spelled = {name.lower(): name for name in known}
    cleaned = [
        re.sub(r"\s*[\x00-\x1f\x7f-\x9f]+\s*", " ", unicodedata.normalize("NFC", name)).strip()
        for name in given
    ]
    taken = {reserved.lower()}
    names: dict[int, str] = {}
    # Names that need no change go first, so that a made-up name never takes one of theirs.
    order = sorted(
        range(len(cleaned)),
        key=lambda i: (not cleaned[i], spelled.get(cleaned[i].lower()) != cleaned[i]),
    )
    wanted = {name.lower() for name in cleaned}
    for index in order:
        name = base = cleaned[index] or f"column_{index + 1}"
        count = 1
        while name.lower() in taken or (name != cleaned[index] and name.lower() in wanted):
            count += 1
            name = f"{base}_{count}"
        taken.add(name.lower())
        names[index] = spelled.get(name.lower(), name)
    return [names[index] for index in range(len(cleaned))]
