"""The user's code that a Python function depends on, in its own file and in those it imports."""

import ast
import sys
import sysconfig
from collections.abc import Collection, Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path

from newsreel.model.errors import InvalidInputError
from newsreel.spark.pipeline.definition.syntax import describe

_EVERYTHING = "*"
_INSTALLED = {"site-packages", "dist-packages"}


def read_statements(file: Path) -> list[ast.stmt]:
    try:
        return ast.parse(file.read_bytes(), file).body
    except OSError as error:
        raise InvalidInputError(f"cannot read {file}: {error.strerror}.") from None
    except (SyntaxError, ValueError) as error:
        raise InvalidInputError(f"{file} is not valid Python: {error}.") from None


def code_behind(file: Path, name: str) -> list[str]:
    """Of each module that is not installed, the statements that may affect this name of `file`."""
    file, path = file.resolve(), [*sys.path, str(file.resolve().parent)]
    wanted, waiting, used = {file: {name}}, [file], {}
    while waiting:
        module = waiting.pop()
        used[module], needed = _affecting(read_statements(module), wanted[module])
        for other, names in _imported(module, used[module], needed, path):
            if other not in wanted or not names <= wanted[other]:
                wanted.setdefault(other, set()).update(names)
                waiting.append(other)
    return sorted(describe(statements) for statements in used.values() if statements)


def _affecting(statements: list[ast.stmt], names: set[str]) -> tuple[list[ast.stmt], set[str]]:
    """Those that set or may change these names, or any that those use; and all such names."""
    needed, used = set(names), set[ast.stmt]()
    touched = {each: _touched(each) for each in statements if not _has_no_effect(each)}
    while more := [
        each
        for each, its_names in touched.items()
        if each not in used and (_EVERYTHING in names or its_names & {*needed, _EVERYTHING})
    ]:
        used.update(more)
        needed |= {n.id for each in more for n in ast.walk(each) if isinstance(n, ast.Name)}
    return [each for each in statements if each in used], needed


def _touched(node: ast.AST) -> set[str]:
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return {node.name}
        case ast.alias():
            return {(node.asname or node.name).partition(".")[0]}
        case ast.Name(ctx=ast.Store() | ast.Del()):
            return {node.id}
        case (
            ast.Expr(value=ast.Call() as changed)
            | ast.Subscript(ctx=ast.Store() | ast.Del(), value=changed)
            | ast.Attribute(ctx=ast.Store() | ast.Del(), value=changed)
        ):
            return {each.id for each in ast.walk(changed) if isinstance(each, ast.Name)}
    return {name for child in ast.iter_child_nodes(node) for name in _touched(child)}


def _has_no_effect(statement: ast.stmt) -> bool:
    match statement:
        case (
            ast.If(test=ast.Compare(left=ast.Name(id="__name__"), ops=[ast.Eq()]), orelse=[])
            | ast.Expr(value=ast.Constant())
        ):
            return True
    return False


def _imported(
    module: Path, statements: list[ast.stmt], needed: Collection[str], path: Sequence[str]
) -> Iterator[tuple[Path, set[str]]]:
    """The files that the statements import, each with the names that they take of it."""
    for node in (node for statement in statements for node in ast.walk(statement)):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from ((file, {_EVERYTHING}) for file in _files(alias.name, path))
        elif isinstance(node, ast.ImportFrom):
            places = [str(module.parents[node.level - 1])] if node.level else path
            names = {
                alias.name
                for alias in node.names
                if _EVERYTHING in (alias.name, *needed) or (alias.asname or alias.name) in needed
            }
            package = _files(node.module, places) if node.module else _files("__init__", places)
            yield from ((file, names) for file in package)
            for name in names:
                inner = _files(".".join(filter(None, (node.module, name))), places)
                yield from ((file, {_EVERYTHING}) for file in inner if file not in package)


def _files(module: str, path: Sequence[str]) -> list[Path]:
    """Those of the user's that importing it runs. Nothing is imported to find them."""
    files = []
    for part in () if module.partition(".")[0] == "newsreel" else module.split("."):
        if (spec := PathFinder.find_spec(part, path)) is None:
            break
        if spec.origin and spec.origin.endswith(".py") and _is_users(file := Path(spec.origin)):
            files.append(file.resolve())
        path = list(spec.submodule_search_locations or ())
    return files


def _is_users(file: Path) -> bool:
    in_python = file.is_relative_to(sysconfig.get_path("stdlib"))
    return not in_python and _INSTALLED.isdisjoint(file.parts) and file.is_file()
