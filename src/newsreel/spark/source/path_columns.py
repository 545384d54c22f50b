"""Path columns: the folders `key=value` of journals' names and of their files' postfixes."""

import re
from collections.abc import Iterable

from newsreel.client.tables import Table
from newsreel.model.fragment import Fragment
from newsreel.model.postfix import render_postfix
from newsreel.store.address import parse_address

_FOLDER = re.compile(r"([A-Za-z]\w*)=([^=]+)", re.ASCII)


def path_keys(table: Table, columns: Iterable[str]) -> list[str]:
    """The keys of the table's present names and templates. A column hides a key of its name."""
    folders = [journal.name for journal in table.journals]
    templates = {journal.spec.fragment.path_postfix_template for journal in table.journals}
    for template in sorted(templates):
        folders.append(render_postfix(template, journal="", begin=0, end=1, first_append_time=0))
    taken = {name.casefold() for name in columns}
    keys = []
    for key in (key for folder in folders for key in _pairs(folder)):
        if key.casefold() not in taken:
            taken.add(key.casefold())
            keys.append(key)
    return keys


def has_postfixes(table: Table) -> bool:
    return any(journal.spec.fragment.path_postfix_template for journal in table.journals)


def path_values(fragment: Fragment) -> dict[str, str]:
    """Bytes that are not stored yet have the values of the file that they will be in."""
    postfix = fragment.postfix or ""
    if fragment.stored:
        own = parse_address(fragment.store).rewrite(f"{fragment.journal}/")
        postfix = fragment.path.removeprefix(own).rpartition("/")[0]
    return _pairs(f"{fragment.journal}/{postfix}")


def _pairs(folder: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for match in filter(None, map(_FOLDER.fullmatch, folder.split("/"))):
        pairs.setdefault(match[1], match[2])
    return pairs
