"""Shard specs as Gazette's YAML, in which each of `shards` inherits from `common`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from newsreel.consumer.spec import ShardChange, ShardSpec, Source, check_application_name
from newsreel.model import spec_yaml as journals
from newsreel.model.errors import InvalidSpecError
from newsreel.model.labels import make_labels
from newsreel.model.names import check_journal_name
from newsreel.model.spec_yaml import FieldPath, Setting, checked_value
from newsreel.model.units import format_duration, parse_duration
from newsreel.model.yaml_source import Node, parse_yaml

_COMMON_KEYS = (*ShardSpec.__struct_fields__[1:], "comment", "delete")
# Gazette's files have these too, which mean nothing here.
_COMMON_KEYS += ("hint_prefix", "hint_backups", "disable_wait_for_ack")
_COMMON_KEYS += ("ring_buffer_size", "read_channel_size")
_SHARD_KEYS = ("id", *_COMMON_KEYS, "revision")
_KEYS = (*_SHARD_KEYS, "app", "common", "shards")
_DURATIONS = ("max_txn_duration", "min_txn_duration")


class AppChange(NamedTuple):
    """`application` is None if the file does not say. `floored` sources state a `min_offset`."""

    application: str | None
    change: ShardChange
    floored: frozenset[str] = frozenset()


def parse_shards(content: bytes | str, source: str) -> list[AppChange]:
    """The changes that a file asks for. Only those with a `revision` are conditional."""
    found: list[AppChange] = []
    lines: dict[tuple[str | None, str], int] = {}
    for document in parse_yaml(content, source):
        for root in document.items():
            for node, one in _walk(root, None, {}):
                key = (one.application, one.change.id)
                if key in lines:
                    raise node.error(f"{key[1]!r} is also on line {lines[key]}. Keep only one.")
                lines[key] = node.line
                found.append(one)
    return found


def _entries(node: Node, keys: Sequence[str]) -> dict[str, Node]:
    return {key: value for key, value in node.mapping(keys).items() if not value.is_null}


def _walk(
    node: Node, application: str | None, inherited: dict[FieldPath, Setting]
) -> Iterator[tuple[Node, AppChange]]:
    entries = _entries(node, _KEYS)
    if "app" in entries:
        application = entries["app"].text()
        checked_value(entries["app"], check_application_name, application)
    settings = dict(inherited)
    if "common" in entries:
        settings |= _settings(_entries(entries["common"], _COMMON_KEYS))
    settings |= _settings(entries)
    if "shards" in entries:
        for key in entries.keys() & {"id", "revision"}:
            raise entries[key].error("only a shard has this, not a list of `shards`.")
        for child in entries["shards"].items():
            yield from _walk(child, application, settings)
        return
    if "id" not in entries:
        raise node.error("a shard needs an `id`, or `shards` that have one.")
    settings["id",] = Setting(entries["id"].text(), entries["id"])
    delete = settings.pop(("delete",), Setting(False, node)).value
    try:
        spec = ShardSpec(
            **journals.nested_fields({path: one.value for path, one in settings.items()})
        )
    except InvalidSpecError as error:
        at_fault = journals.node_at_fault(error, settings) or node
        raise at_fault.error(str(error).removeprefix(f"{error.field}: ")) from None
    revision = journals.read_revision(entries.get("revision"))
    change = ShardChange(spec.id, None if delete else spec, revision)
    sources = settings["sources",].node.items() if ("sources",) in settings else ()
    stated = (_entries(one, Source.__struct_fields__) for one in sources if one.is_mapping)
    floored = frozenset(one["journal"].text() for one in stated if "min_offset" in one)
    yield entries["id"], AppChange(application, change, floored)


def _settings(entries: dict[str, Node]) -> dict[FieldPath, Setting]:
    settings: dict[FieldPath, Setting] = {}
    for key in entries.keys() & _READERS.keys():
        value = checked_value(entries[key], _READERS[key], entries[key])
        # No transaction lasts at most zero: as in Gazette, that means "inherit".
        if value or key != "max_txn_duration":
            settings[key,] = Setting(value, entries[key])
    if "labels" in entries:
        for name, setting in journals.read_labels(entries["labels"]).items():
            checked_value(setting.node, make_labels, {name: setting.value})
            settings["labels", name] = setting
    return settings


def _source(node: Node) -> Source:
    entries = _entries(node, Source.__struct_fields__) if node.is_mapping else {"journal": node}
    if "journal" not in entries:
        raise node.error("a source needs a `journal`.")
    name = entries["journal"].text()
    checked_value(entries["journal"], check_journal_name, name)
    return Source(name, entries["min_offset"].integer() if "min_offset" in entries else 0)


_READERS: dict[str, Callable[[Node], Any]] = {
    "sources": lambda node: [_source(item) for item in node.items()],
    "recovery_log_prefix": lambda node: node.text().removesuffix("/"),
    "hot_standbys": Node.integer,
    **dict.fromkeys(_DURATIONS, lambda node: parse_duration(node.text())),
    **dict.fromkeys(("disable", "delete"), Node.boolean),
}


def format_shards(application: str, shards: Sequence[tuple[ShardSpec, int]]) -> str:
    """A document that `parse_shards` reads back, from specs and their revisions."""
    values = [_values(spec) for spec, _ in shards]
    common = {
        path: value
        for path, value in (values[0] if len(values) > 1 else {}).items()
        if all(path in other and other[path] == value for other in values)
    }
    listed = [
        {"id": spec.id}
        | journals.nested_fields({path: value for path, value in own.items() if path not in common})
        | {"revision": revision}
        for (spec, revision), own in zip(shards, values, strict=True)
    ]
    document = {"app": application, "common": journals.nested_fields(common), "shards": listed}
    return journals.dump_yaml({key: value for key, value in document.items() if value != {}})


def _values(spec: ShardSpec) -> dict[FieldPath, Any]:
    default = ShardSpec(spec.id)
    values: dict[FieldPath, Any] = {}
    for key in ShardSpec.__struct_fields__:
        if key != "labels" and (value := getattr(spec, key)) != getattr(default, key):
            values[key,] = format_duration(value) if key in _DURATIONS else value
    if spec.sources:
        values["sources",] = [
            {"journal": one.journal} | ({"min_offset": one.min_offset} if one.min_offset else {})
            for one in spec.sources
        ]
    return values | {("labels", name): value for name, value in spec.labels.items()}
