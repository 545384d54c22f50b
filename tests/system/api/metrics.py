"""The servers' metrics, read from their source: a scrape shows labels only where it has samples."""

import ast
from pathlib import Path

from newsreel.gateway import metrics as package

KINDS = ("counter", "gauge", "histogram")


def metrics():
    files = Path(package.__file__).parent.glob("*.py")
    return sorted({line for file in files for line in declared_in(ast.parse(file.read_text()))})


def metric_line(name, kind, labels):
    return f"metric {name}{{{','.join(sorted(labels))}}} {kind}"


def declared_in(scope, names=(), assigned=None):
    """`names` are the keys of the dict that a loop around `scope` goes through."""
    assigned = dict(assigned or {})
    for node in ast.iter_child_nodes(scope):
        match node:
            case ast.Assign([ast.Name(variable)], value) | ast.AnnAssign(
                ast.Name(variable), _, value
            ):
                assigned[variable] = value
            case ast.For(iter=ast.Call(ast.Attribute(ast.Name(variable), "items"))):
                keys = getattr(assigned.get(variable), "keys", ())
                yield from declared_in(node, [key.value for key in keys], assigned)
            case ast.Call(ast.Attribute(attr=kind), [name, _, _, *labels]) if kind in KINDS:
                found = [name.value] if isinstance(name, ast.Constant) else names
                assert found, f"cannot tell the name of {ast.unparse(node)}"
                for each in found:
                    yield metric_line(each, kind, texts(labels, assigned))
            case _:
                yield from declared_in(node, names, assigned)


def texts(arguments, assigned):
    for argument in arguments:
        match argument:
            case ast.Starred(ast.Name(variable)):
                yield from ast.literal_eval(assigned[variable])
            case ast.Starred(several):
                yield from ast.literal_eval(several)
            case _:
                yield ast.literal_eval(argument)
