"""The column by which a table is partitioned. It is a label, so that every writer finds it."""

import urllib.parse
from collections.abc import Collection, Iterable

from newsreel.model.errors import InvalidInputError, suggestion
from newsreel.model.labels import escape_value
from newsreel.model.schema import Schema, column_named
from newsreel.model.spec import JournalSpec
from newsreel.model.table import KEY_COLUMN
from newsreel.model.values import Journal


def key_label(column: str | None) -> dict[str, str]:
    return {} if column is None else {KEY_COLUMN: escape_value(column)}


def recorded_keys(specs: Iterable[JournalSpec]) -> list[str]:
    """The columns that these journals name. One that was added without the label names none."""
    labelled = ((urllib.parse.unquote(spec.label(KEY_COLUMN)), spec.schema) for spec in specs)
    return sorted({column_named(name, schema) for name, schema in labelled if name})


def recorded_key(specs: Iterable[JournalSpec]) -> str | None:
    keys = recorded_keys(specs)
    if len(keys) > 1:
        raise InvalidInputError(
            f"the journals are partitioned by different columns: {', '.join(map(repr, keys))}. "
            f"Select those of one table, or mend the label {KEY_COLUMN} with "
            "`newsreel journals edit`."
        )
    return keys[0] if keys else None


def agreed_key(
    recorded: str | None, given: str | None, columns: Collection[str] | None
) -> str | None:
    """The column to partition by, as it is spelled among `columns`, if those are known."""
    if given is not None:
        given = column_named(given, columns)
    if recorded is None:
        return given
    if given not in (None, key := column_named(recorded, columns)):
        raise InvalidInputError(
            f"the table is partitioned by {recorded!r}, so rows keyed by {given!r} would go to "
            f"the wrong partitions. Leave the key out, use another table, or change its label "
            f"{KEY_COLUMN} with `newsreel journals edit`."
        )
    return key


def mapping_for(journals: Iterable[Journal], otherwise: str) -> str:
    return "modulo" if recorded_keys(one.spec for one in journals) else otherwise


def check_mapping_agrees(recorded: str | None, mapping: str) -> None:
    if recorded is not None and mapping != "modulo":
        raise InvalidInputError(
            f"the table is partitioned by {recorded!r}, with the modulo mapping, so {mapping} "
            "would put rows in the wrong partitions. Leave the mapping out, or take its label "
            f"{KEY_COLUMN} off with `newsreel journals edit`."
        )


def check_key(key: str | None, schema: Schema | None) -> None:
    if key is not None and not key.strip():
        raise InvalidInputError("the key is empty. Name a column, or leave the key out.")
    if key is not None and schema is not None and key not in schema:
        raise InvalidInputError(f"the key {key!r} is not a column.{suggestion(key, schema)}")
