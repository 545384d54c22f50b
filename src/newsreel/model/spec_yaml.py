"""Journal specs as Gazette's YAML trees, in which children inherit from their directories."""

import io
import itertools
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from ruamel.yaml import YAML

from newsreel.model.errors import InvalidInputError, InvalidSpecError
from newsreel.model.labels import make_labels
from newsreel.model.schema import check_schema
from newsreel.model.spec import (
    MAX_ADOPTED_HEAD,
    MAX_REVISION,
    Change,
    Flags,
    FragmentSpec,
    JournalSpec,
)
from newsreel.model.units import format_duration, parse_duration, parse_size
from newsreel.model.values import Journal
from newsreel.model.yaml_source import Node, parse_yaml

__all__ = ["dump_yaml", "format_specs", "parse_specs"]

_KEYS = (*JournalSpec.__struct_fields__, "children", "comment", "delete", "revision", "suspend")
_FLAGS = {"1": Flags.O_RDONLY, "2": Flags.O_WRONLY, "4": Flags.O_RDWR}
_DURATIONS = ("refresh_interval", "flush_interval", "retention")

# Each thing that inherits on its own has a path: ("sync",), ("fragment", "length"), ("labels", k).
FieldPath: TypeAlias = tuple[str, ...]


class Setting(NamedTuple):
    value: Any
    node: Node


def parse_specs(content: bytes | str, source: str) -> list[Change]:
    """The changes that a file asks for. Only those with a `revision` are conditional."""
    changes: list[Change] = []
    lines: dict[str, int] = {}
    for document in parse_yaml(content, source):
        for root in document.items():
            for node, change in _walk(root, "", {}):
                if change.name in lines:
                    raise node.error(
                        f"{change.name!r} is also on line {lines[change.name]}. Keep only one."
                    )
                lines[change.name] = node.line
                changes.append(change)
    return changes


def _walk(
    node: Node, parent: str, inherited: dict[FieldPath, Setting]
) -> Iterator[tuple[Node, Change]]:
    entries = {key: value for key, value in node.mapping(_KEYS).items() if not value.is_null}
    settings = inherited | dict(_settings(entries))
    name_node = entries.get("name", node)
    name = name_node.text() if "name" in entries else ""
    if name and not name.startswith(parent):
        raise name_node.error(f"a child carries its full name. Write {parent + name!r}.")
    if "children" in entries:
        if name and not name.endswith("/"):
            raise name_node.error(f"a name with children ends in '/'. Write {name + '/'!r}.")
        if "revision" in entries:
            raise entries["revision"].error("only a journal has a revision, not a directory.")
        for child in entries["children"].items():
            yield from _walk(child, name or parent, settings)
    elif not name:
        raise node.error("a spec needs a `name`, or `children` that have one.")
    elif name.endswith("/"):
        raise name_node.error(f"{name!r} is a directory. Give it `children`, or remove the '/'.")
    else:
        settings["name",] = Setting(name, name_node)
        delete = settings.pop(("delete",), Setting(False, node)).value
        spec = _spec(settings, node)
        revision, ending = read_revision(entries.get("revision")), _ending(entries.get("suspend"))
        yield name_node, Change(name, None if delete else spec, revision, *ending)


def _settings(entries: dict[str, Node]) -> Iterator[tuple[FieldPath, Setting]]:
    nodes: dict[FieldPath, Node] = {(key,): node for key, node in entries.items()}
    if "fragment" in entries:
        fragment = entries["fragment"].mapping(FragmentSpec.__struct_fields__)
        nodes |= {("fragment", key): node for key, node in fragment.items() if not node.is_null}
    for path, node in nodes.items():
        if path[-1] in _READERS:
            value = checked_value(node, _READERS[path[-1]], node)
            # As in Gazette, zero means "inherit". But an explicit `false` overrides.
            if value or value is False:
                yield path, Setting(value, node)
    if "labels" in entries:
        for name, setting in read_labels(entries["labels"]).items():
            checked_value(setting.node, make_labels, {name: setting.value})
            yield ("labels", name), setting


def checked_value(node: Node, read: Callable[[Any], Any], value: Any) -> Any:
    try:
        return read(value)
    except InvalidSpecError:
        raise
    except InvalidInputError as error:
        raise node.error(str(error)) from None


def read_labels(node: Node) -> dict[str, Setting]:
    if node.is_mapping:
        return {name: Setting(_label_values(one), one) for name, one in node.mapping().items()}
    labels: dict[str, Setting] = {}
    for item in node.items():
        entry = item.mapping(("name", "value"))
        if "name" not in entry:
            raise item.error("a label needs a `name`.")
        values = labels.setdefault(entry["name"].text(), Setting([], item)).value
        values.extend(_label_values(entry["value"]) if "value" in entry else [""])
    return labels


def _label_values(node: Node) -> list[str]:
    return [item.text() for item in node.items()] if node.is_list else [node.text()]


def _schema(node: Node) -> dict[str, str]:
    schema: dict[str, str] = {}
    for column, kind in node.mapping().items():
        schema |= checked_value(kind, check_schema, {column: kind.text()})
    return schema


def _flags(node: Node) -> str:
    text = node.text()
    return "" if text in ("0", "NOT_SPECIFIED") else _FLAGS.get(text, text)


_READERS: dict[str, Callable[[Node], Any]] = {
    "replication": Node.integer,
    "flags": _flags,
    "max_append_rate": lambda node: parse_size(node.text()),
    "sync": Node.boolean,
    "schema": _schema,
    "delete": Node.boolean,
    "length": lambda node: parse_size(node.text()),
    "compression_codec": lambda node: "" if node.text() in ("0", "INVALID") else node.text(),
    **dict.fromkeys(("stores", "home"), lambda node: [item.text() for item in node.items()]),
    "path_postfix_template": Node.text,
    **dict.fromkeys(_DURATIONS, lambda node: parse_duration(node.text())),
}


def read_revision(node: Node | None) -> int | None:
    if node is None or node.integer() == -1:
        return None
    if not 0 <= node.integer() <= MAX_REVISION:
        raise node.error("use a listed revision, 0 for a journal that must be new, or -1 for any.")
    return node.integer()


def _ending(suspend: Node | None) -> tuple[int, bool]:
    """A Change's `head` and `emptied`."""
    entries = {} if suspend is None else suspend.mapping(("level", "offset"))
    offset, level = entries.get("offset"), entries.get("level")
    if offset is None or offset.is_null:
        return 0, False
    if not 0 <= offset.integer() <= MAX_ADOPTED_HEAD:
        raise offset.error(f"use the offset that Gazette listed, from 0 to {MAX_ADOPTED_HEAD}.")
    emptied = level is not None and not level.is_null and level.text().upper() in ("FULL", "2")
    return offset.integer(), emptied


def _spec(settings: dict[FieldPath, Setting], leaf: Node) -> JournalSpec:
    fields = nested_fields({path: setting.value for path, setting in settings.items()})
    try:
        fields["fragment"] = FragmentSpec(**fields.get("fragment", {}))
        return JournalSpec(**fields)
    except InvalidSpecError as error:
        node = node_at_fault(error, settings) or leaf
        raise node.error(str(error).removeprefix(f"{error.field}: ")) from None


def node_at_fault(error: InvalidSpecError, settings: dict[FieldPath, Setting]) -> Node | None:
    """Where the value was written, which may be in a directory above its journal."""
    if error.field == "labels":
        # A rule between labels names the one at fault.
        paths = [path for path in settings if path[0] == "labels" and path[1] in str(error)]
    else:
        paths = [tuple(error.field.split("."))]
    return next((settings[path].node for path in paths if path in settings), None)


def nested_fields(values: dict[FieldPath, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for path, value in values.items():
        within = fields.setdefault(path[0], {}) if len(path) > 1 else fields
        within[path[-1]] = value
    return fields


class _Tree(NamedTuple):
    name: str
    values: dict[FieldPath, Any]
    children: list["_Tree"] | None = None


def format_specs(journals: Sequence[Journal]) -> str:
    """A tree that `parse_specs` reads back, with what siblings share lifted to their directory."""
    leaves = [_Tree(journal.name, _values(journal)) for journal in journals]
    tree = _grouped(sorted(leaves, key=lambda leaf: leaf.name)) if leaves else _Tree("", {}, [])
    return dump_yaml(_document(tree))


def _values(journal: Journal) -> dict[FieldPath, Any]:
    spec = journal.spec
    values: dict[FieldPath, Any] = {("labels", name): value for name, value in spec.labels.items()}
    for key in FragmentSpec.__struct_fields__:
        if value := getattr(spec.fragment, key):
            values["fragment", key] = format_duration(value) if key in _DURATIONS else value
    default = JournalSpec(spec.name)
    for key in JournalSpec.__struct_fields__:
        if key not in ("labels", "fragment") and getattr(spec, key) != getattr(default, key):
            values[key,] = getattr(spec, key)
    return values | {("revision",): journal.revision}


def _grouped(leaves: list[_Tree]) -> _Tree:
    if len(leaves) == 1:
        return leaves[0]
    shared = posixpath.commonpath([posixpath.dirname(leaf.name) for leaf in leaves])
    name = shared and f"{shared}/"
    groups = itertools.groupby(leaves, lambda leaf: leaf.name[len(name) :].partition("/")[:2])
    children = [_grouped(list(group)) for _, group in groups]
    common = {
        path: value
        for path, value in children[0].values.items()
        # By repr, because equal schemas also have their columns in the same order.
        if path != ("revision",) and all(repr(c.values.get(path)) == repr(value) for c in children)
    }
    for child, path in itertools.product(children, common):
        del child.values[path]
    return _Tree(name, common, children)


def _document(tree: _Tree) -> dict[str, Any]:
    document = ({"name": tree.name} if tree.name else {}) | nested_fields(tree.values)
    if tree.children is None:
        return document
    return document | {"children": [_document(child) for child in tree.children]}


_TEXT_DIRECTION = re.compile("[\u202a-\u202e\u2066-\u2069]")


def dump_yaml(document: dict[str, Any]) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.width = 1 << 30
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.representer.add_representer(_Escaped, _represent_escaped)
    text = io.StringIO()
    yaml.dump(_plain(document), text)
    # ruamel leaves these as they are, even in the double quotes that they always stand in.
    return _TEXT_DIRECTION.sub(lambda mark: f"\\u{ord(mark[0]):04x}", text.getvalue())


class _Escaped(str):
    """Text with characters that only double quotes carry safely."""


def _represent_escaped(representer: Any, text: _Escaped) -> Any:
    return representer.represent_scalar("tag:yaml.org,2002:str", str(text), style='"')


def _plain(value: Any) -> Any:
    """A copy in YAML's own types. Nothing in it is shared, so the text needs no anchors."""
    if isinstance(value, dict):
        return {_plain(key): _plain(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(one) for one in value]
    if isinstance(value, str):
        return str(value) if value.isprintable() else _Escaped(value)
    return value
