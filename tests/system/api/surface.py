"""Lists the public names, for review. `python -m tests.system.api.surface` rewrites surface.txt."""

import ast
import dataclasses
import enum
import importlib
import inspect
import re
import tempfile
import textwrap
from pathlib import Path

import msgspec
from typer.core import TyperGroup, TyperOption

from newsreel import gateway
from newsreel.cli.app import _build
from newsreel.model import formats
from newsreel.model.errors import InvalidInputError
from tests.system.api.metrics import metrics

SNAPSHOT = Path(__file__).with_name("surface.txt")
MODULES = ("", ".aio", ".consumer", ".export", ".ingest", ".spark", ".testing")


def surface():
    parts = (python, commands, yaml_keys, other_options, routes, metrics, stored_formats)
    return [line for part in parts for line in part()]


def python():
    for module in (importlib.import_module(f"newsreel{name}") for name in MODULES):
        for name in sorted(module.__all__):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield from a_class(path, value) if inspect.isclass(value) else [member(path, value)]


def a_class(path, kind):
    if issubclass(kind, Exception):
        yield f"class {path}: {', '.join(base.__name__ for base in kind.__bases__)}"
    elif issubclass(kind, enum.Enum):
        yield f"enum {path}: {', '.join(each.name for each in kind)}"
        return
    else:
        # Users get these from a function, and never make one.
        is_given = "Made by" in (kind.__doc__ or "")
        yield f"class {path}{'' if is_given else parameters(kind)}"
    members = {}
    for owner in reversed(kind.__mro__):
        if owner.__module__.startswith("newsreel") and (
            owner is kind or not issubclass(kind, Exception)
        ):
            members |= dict.fromkeys([*inspect.get_annotations(owner), *assigned_in(owner)])
            members |= vars(owner)
    for name in sorted(name for name in members if is_public(name)):
        yield member(f"{path}.{name}", members[name] and getattr(kind, name))


def is_public(name):
    protocols = ("enter", "iter", "next", "aenter", "aiter", "anext", "await")
    # StoreContract's tests may grow stricter, as they find what was always wrong.
    return not name.startswith(("_", "test_")) or name in (f"__{each}__" for each in protocols)


def assigned_in(kind):
    """The attributes that its methods give to an instance."""
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kind)))):
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def member(path, value):
    if not inspect.isroutine(value):
        return f"  {path}"
    is_async = inspect.iscoroutinefunction(value) or inspect.isasyncgenfunction(value)
    return f"  {'async ' if is_async else ''}{path}{parameters(value)}"


def parameters(function):
    signature = inspect.signature(function)
    shown = [
        each.replace(annotation=each.empty, default=plain(each.default))
        for each in signature.parameters.values()
        if each.name != "self" and not each.name.startswith("_")
    ]
    return str(signature.replace(parameters=shown, return_annotation=signature.empty))


def plain(default):
    """A default whose spelling is the same in every process and version of Python."""
    if isinstance(default, enum.Enum):
        return default.value
    if default is inspect.Parameter.empty:
        return default
    is_rich = dataclasses.is_dataclass(default) or isinstance(default, msgspec.Struct)
    return ... if is_rich or callable(default) or repr(default).startswith("<") else default


def commands(command=None, path="newsreel"):
    command = command or _build("")
    yield path
    for each in command.params:
        if not isinstance(each, TyperOption):
            many = "..." if each.nargs == -1 else ""
            yield f"  {path} {'<{}>' if each.required else '[{}]'}{many}".format(each.name)
            continue
        words = ["/".join([*each.opts, *each.secondary_opts])]
        words += [] if each.is_flag else ["VALUE..." if each.multiple else "VALUE"]
        words += ["required"] if each.required else []
        words += [f"default={plain(each.default)}"] if each.default else []
        words += [f"${each.envvar}"] if each.envvar else []
        yield f"  {path} {' '.join(words)}"
    if isinstance(command, TyperGroup):
        for name in sorted(command.commands):
            yield from commands(command.commands[name], f"{path} {name}")


def offered(refuse, *arguments):
    """The names that are offered in place of an unknown one."""
    try:
        refuse(*arguments)
    except InvalidInputError as error:
        if listed := re.search(r"(?:one of|options are) ([\w, -]+)", str(error)):
            return ", ".join(sorted(set(listed[1].split(", "))))
        raise
    raise AssertionError(f"{refuse} accepted {arguments}")


def yaml_keys():
    from newsreel.consumer.spec_yaml import parse_shards
    from newsreel.model.spec_yaml import parse_specs
    from newsreel.spark.pipeline.definition.file import read_pipeline

    def pipeline(text, name):
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, name)).write_text(text)
            Path(folder, "a.csv").touch()
            read_pipeline(file)

    for place, parse, text in (
        ("journal", parse_specs, "{?}"),
        ("journal.fragment", parse_specs, "{name: a/bc, fragment: {?}}"),
        ("shards", parse_shards, "{?}"),
        ("shards.shard", parse_shards, "{shards: [{?}]}"),
        ("pipeline", pipeline, "{?}"),
        ("pipeline.table", pipeline, "tables: {ab: {?}}"),
        ("pipeline.table.options", pipeline, "tables: {ab: {files: [a.csv], options: {?}}}"),
        ("pipeline.table.expect", pipeline, "tables: {ab: {from: cd, sql: x, expect: {e: {?}}}}"),
    ):
        yield f"yaml {place}: {offered(parse, text.replace('?', 'zzzz: 1'), 'a.yaml')}"


def other_options():
    from newsreel.spark.options import SinkOptions, SourceOptions
    from newsreel.store.address import parse_address

    yield f"spark source: {offered(SourceOptions.parse, {'zzzz': '1'}, '')}"
    yield f"spark sink: {offered(SinkOptions.parse, {'zzzz': '1'}, '')}"
    for url in ("file:///a/", "s3://a/", "gs://a/", "azure://a/", "hdfs://a/"):
        yield f"store {url.partition(':')[0]}: {offered(parse_address, url + '?zzzz=1')}"


def routes():
    """Besides these, any other path is a journal's on a broker, and a query's on a consumer."""
    from newsreel.gateway.gazette import messages

    source = "".join(file.read_text() for file in Path(gateway.__file__).parent.rglob("*.py"))
    for path in sorted(
        set(re.findall(r'"(/(?:debug|v1)/[\w/]+|/~tables|/~openapi.json)"', source))
    ):
        yield f"route {path}"
    for file in sorted(Path(messages.__file__).parent.glob("*.proto")):
        for method in re.findall(r"rpc (\w+)", file.read_text()):
            yield f"grpc {file.stem} {method}"


def stored_formats():
    for name, value in sorted(vars(formats).items()):
        if isinstance(value, formats.Format):
            yield f"format {name} {value.version}"


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(surface()) + "\n")
