"""Where a table's files lie, as an engine that only lists a folder would find them."""

import dataclasses
import itertools
import posixpath
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from newsreel.client.tables import Table
from newsreel.model.errors import InvalidInputError
from newsreel.model.fragment import Fragment, fragment_path, parse_fragment
from newsreel.model.postfix import render_postfix
from newsreel.model.schema import Schema
from newsreel.model.values import Journal
from newsreel.store.address import Address, parse_address
from newsreel.store.fragments import list_fragments
from newsreel.store.index import FragmentIndex
from newsreel.store.urls import open_store

COPY_REMEDY = "Copy its rows to Parquet with `newsreel tables export TABLE FOLDER`, and read that."
_KEY = re.compile(r"([A-Za-z]\w*)=[^=]+", re.ASCII)
# Two moments that differ in every field show whether a template's keys are constant.
_SAMPLE_TIMES = (988675200.0, 1703631539.0)


class MisreadError(InvalidInputError):
    """An engine would misread the table, so no definition is given."""


class Partition(NamedTuple):
    """The folder `key=value`, which lies `depth` folders below the table's own."""

    key: str
    depth: int


@dataclasses.dataclass(frozen=True)
class TableFiles:
    """`root` is the table's folder in `store`. The rest covers files both stored and to come.

    `irregular` says why folders are not all partitions; it is empty if they are.
    """

    store: Address
    root: str
    partitions: tuple[Partition, ...]
    irregular: str
    depths: frozenset[int]
    extensions: frozenset[str]
    hidden_folder: str
    files: tuple[Fragment, ...]


def find_files(table: Table, schema: Schema, everything: Sequence[Journal]) -> TableFiles:
    """Raises MisreadError unless one folder holds each of the table's bytes once, and no more."""
    store = _only_store(table)
    files = [file for journal in table.journals for file in _files(journal, store)]
    root = _root(table, store, everything)
    planned = (path for journal in table.journals for path in _planned_paths(journal, store))
    paths = [path.removeprefix(root) for path in (*planned, *(file.path for file in files))]
    folders = {tuple(path.split("/")[:-1]) for path in paths}
    partitions, irregular = _partitions(folders, schema)
    return TableFiles(
        store,
        root,
        partitions,
        irregular,
        frozenset(map(len, folders)),
        frozenset(posixpath.splitext(path)[1] for path in paths),
        min((name for folder in folders for name in folder if name[0] in "._"), default=""),
        tuple(files),
    )


def _only_store(table: Table) -> Address:
    written = sorted({journal.stores[0] for journal in table.journals})
    if len(written) > 1:
        raise MisreadError(
            f"its journals are written to different stores, {' and '.join(written[:2])}. "
            "Give them the same first store."
        )
    return parse_address(written[0])


def _files(journal: Journal, store: Address) -> list[Fragment]:
    files = list_fragments([store.url], journal.name)
    for earlier, later in itertools.pairwise(files):
        if later.begin < earlier.end:
            raise MisreadError(
                f"the files {earlier.path} and {later.path} overlap, so rows would count twice. "
                "Remove the copy; `newsreel journals verify` lists them all."
            )
    index = FragmentIndex(files)
    for other in list_fragments(journal.stores[1:], journal.name):
        if index.missing(other.begin, other.end):
            raise MisreadError(
                f"the file {other.path} is only in {other.store}, and a definition names one "
                f"folder. Copy that store's files to {store.url}."
            )
    return files


def _root(table: Table, store: Address, everything: Sequence[Journal]) -> str:
    folders = [store.rewrite(f"{name}/") for name in table.journal_names]
    own = posixpath.commonpath(folders)
    candidates = [own]
    # A lone `rides/part=000` may gain siblings, and keeps its partition column meanwhile.
    if len(folders) == 1 and "/" in own and _KEY.fullmatch(posixpath.basename(own)):
        candidates.insert(0, posixpath.dirname(own))
    others = [
        store.rewrite(f"{journal.name}/")
        for journal in everything
        if journal.name not in table.journal_names and store.url in journal.stores
    ]
    stranger = ""
    for root in (f"{folder}/" if folder else "" for folder in candidates):
        stranger = next((other for other in others if other.startswith(root)), "")
        stranger = stranger or _strange_file(store, root, tuple(folders))
        if not stranger:
            return root
    raise MisreadError(
        f"{stranger} lies in its folder without being part of it, and would be read too. "
        "Move that away, or name the table's journals so that they have a folder to themselves."
    )


def _strange_file(store: Address, root: str, folders: tuple[str, ...]) -> str:
    for blob in open_store(store.url).list(root):
        if parse_fragment("", store.url, blob.path):
            if not blob.path.startswith(folders):
                return blob.path
        elif not any(name[0] in "._" for name in blob.path.removeprefix(root).split("/")):
            return blob.path
    return ""


def _planned_paths(journal: Journal, store: Address) -> Iterable[str]:
    plan = journal.spec.fragment
    for begin, time in enumerate(_SAMPLE_TIMES):
        postfix = render_postfix(
            plan.path_postfix_template,
            journal=journal.name,
            begin=begin,
            end=begin + 1,
            first_append_time=time,
        )
        yield store.rewrite(
            fragment_path(journal.name, postfix, begin, begin + 1, "", plan.compression_codec)
        )


def _partitions(folders: set[tuple[str, ...]], schema: Schema) -> tuple[tuple[Partition, ...], str]:
    shapes = {tuple(map(_key, folder)): "/".join(folder) for folder in sorted(folders)}
    if len(shapes) > 1:
        one, other = list(shapes.values())[:2]
        return (), f"its folders have different keys, as in {one!r} and {other!r}"
    [(keys, example)] = shapes.items()
    taken = {name.casefold() for name in schema}
    # DuckDB also puts a folder such as `_p=1`, which is no partition, in place of that column.
    odd = {name for folder in folders for name in folder if "=" in name and not _key(name)}
    for key in [*filter(None, keys), *sorted({name.partition("=")[0] for name in odd})]:
        if key.casefold() in taken:
            return (), f"the folder key {key!r} is also the name of a column or of another key"
        taken.add(key.casefold())
    partitions = tuple(Partition(key, depth) for depth, key in enumerate(keys) if key)
    return partitions, "" if all(keys) else f"not every folder of {example!r} is named key=value"


def _key(folder: str) -> str:
    match = _KEY.fullmatch(folder)
    return match[1] if match else ""
