"""The two ways to say how a table follows from others: SQL, and a Python function."""

import ast
import dataclasses
import functools
import importlib.util
import re
import sys
import traceback
from collections.abc import Callable, Collection
from pathlib import Path
from types import ModuleType
from typing import Self, TypeAlias

from pyspark.sql import DataFrame, SparkSession

from newsreel.model.errors import InvalidInputError, NewsreelError, suggestion
from newsreel.spark.jvm.catalyst import is_query
from newsreel.spark.jvm.errors import SPARK_FAILURES, explain
from newsreel.spark.jvm.sessions import send_as_code
from newsreel.spark.pipeline.definition.imports import code_behind, read_statements
from newsreel.spark.pipeline.definition.syntax import describe
from newsreel.spark.sql.catalog import table_named, with_views

FrameOf: TypeAlias = Callable[[str], DataFrame]

_SQL_TOKEN = re.compile(
    r"""(?P<comment>--[^\n]*|/\*(?!\+).*?\*/)
      | [rR]'[^']*' | [rR]"[^"]*"
      | '(?:[^'\\]|\\.)*' | "(?:[^"\\]|\\.)*" | `[^`]*` | \w+ | [^\s;]""",
    re.VERBOSE | re.DOTALL,
)


@dataclasses.dataclass(frozen=True)
class Sql:
    text: str

    def essence(self) -> str:
        """The query without its comments and layout, to tell whether it has changed."""
        return " ".join(m[0] for m in _SQL_TOKEN.finditer(self.text) if not m["comment"])

    def surroundings(self) -> list[str]:
        return []

    def apply(self, spark: SparkSession, names: Collection[str], frame_of: FrameOf) -> DataFrame:
        if not is_query(spark, self.text):
            raise InvalidInputError("this is not a query. Write one that begins SELECT or WITH.")
        return with_views(spark, self.text, names, frame_of)


@dataclasses.dataclass(frozen=True)
class Function:
    """Its parameters are named after tables and get their DataFrames. It returns one."""

    file: Path
    name: str

    @classmethod
    def find(cls, reference: str, folder: Path) -> Self:
        """Read `file.py:function` or `module:function`, without running any of it."""
        file, _, name = reference.strip().rpartition(":")
        if not file or not name.isidentifier():
            raise InvalidInputError(f"write {reference!r} as file.py:function.")
        path = folder / (file if file.endswith(".py") else file.replace(".", "/") + ".py")
        function = cls(path, name)
        if not function.parameters:
            raise InvalidInputError(f"give {name} a parameter for each table that it reads.")
        return function

    @functools.cached_property
    def _statements(self) -> list[ast.stmt]:
        return read_statements(self.file)

    @functools.cached_property
    def parameters(self) -> list[str]:
        functions = {s.name: s for s in self._statements if isinstance(s, ast.FunctionDef)}
        if self.name not in functions:
            raise InvalidInputError(
                f"{self.file} has no function {self.name!r}.{suggestion(self.name, functions)}"
            )
        arguments = functions[self.name].args
        positional = [argument.arg for argument in (*arguments.posonlyargs, *arguments.args)]
        return positional[: len(positional) - len(arguments.defaults)]

    def essence(self) -> str:
        """The function, and whatever else of its file it uses, without comments and layout."""
        needed, used = {self.name}, set[ast.stmt]()
        while more := [s for s in self._statements if s not in used and _defined(s) & needed]:
            used.update(more)
            needed |= {n.id for s in more for n in ast.walk(s) if isinstance(n, ast.Name)}
        return describe([s for s in self._statements if s in used])

    def surroundings(self) -> list[str]:
        """All the user's code that it depends on. Checkpoints of 0.1.0 know only the `essence`."""
        return code_behind(self.file, self.name)

    def apply(self, spark: SparkSession, names: Collection[str], frame_of: FrameOf) -> DataFrame:
        frames = [frame_of(table_named(name, names)) for name in self.parameters]
        try:
            result = getattr(_module(self.file.resolve()), self.name)(*frames)
        except NewsreelError:
            raise
        except Exception as error:
            raise InvalidInputError(self._failure(error)) from error
        if not isinstance(result, DataFrame):
            raise InvalidInputError(f"{self.name} returned {result!r:.60}. Return a DataFrame.")
        return result

    def _failure(self, error: Exception) -> str:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(self.file.resolve())]
        from_spark = isinstance(error, SPARK_FAILURES)
        what = explain(error) if from_spark else f"{type(error).__name__}: {error}"
        return f"{self.file}:{lines[-1]}: {what}" if lines else f"{self.file}: {what}"


def _defined(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {(alias.asname or alias.name).partition(".")[0] for alias in statement.names}
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


@functools.cache
def _module(file: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_newsreel_pipeline_{len(sys.modules)}", file)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    send_as_code(module)
    sys.path.append(str(file.parent))
    # Compiling it here leaves no __pycache__ in the user's folder.
    exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), module.__dict__)
    return module
