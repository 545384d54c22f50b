"""Only spark/jvm uses Spark's internals. The import rules in pyproject.toml cover Py4J."""

import ast
import re
from pathlib import Path

import pytest

import newsreel

SOURCE = Path(newsreel.__file__).parent
# What Spark's API reference documents, and of the top package only these names.
PUBLIC = re.compile(
    r"pyspark\.(SparkConf|SparkContext|TaskContext"
    r"|(errors|sql\.(datasource|functions|types|streaming\.(datasource|query)))\.[A-Za-z]\w*"
    r"|sql\.([A-Z]\w*|functions))"
)
# PySpark keeps each object of the JVM in such an attribute, as in _jdf, _jsq and _jvm.
PRIVATE = re.compile(
    r"_j(?!o|u|son|it)\w+|_sc|_gateway|_instantiatedSession|_active_spark_context|pythonExec"
)


def internals_in(code):
    for node in ast.walk(ast.parse(code)):
        match node:
            case ast.Import(names=names):
                yield from (each.name for each in names if each.name.startswith("pyspark"))
            case ast.ImportFrom(module=str(module), names=names) if module.startswith("pyspark"):
                paths = (f"{module}.{each.name}" for each in names)
                yield from (path for path in paths if not PUBLIC.fullmatch(path))
            case ast.Attribute(attr=name) | ast.Constant(value=str(name)):
                if PRIVATE.fullmatch(name):
                    yield name


def test_nothing_else_uses_sparks_internals():
    files = [path for folder in ("cli", "spark") for path in (SOURCE / folder).rglob("*.py")]
    outside = [path for path in files if not path.is_relative_to(SOURCE / "spark/jvm")]
    assert outside
    assert [(path, use) for path in outside for use in internals_in(path.read_text())] == []


@pytest.mark.parametrize(
    "code",
    [
        "frame._jdf.queryExecution()",
        "self._running._jsq",
        "hasattr(spark, '_jsparkSession')",
        "SparkSession._instantiatedSession",
        "from pyspark import cloudpickle",
        "from pyspark.sql.pandas import types",
        "from pyspark.sql.types import _parse_datatype_string",
        "import pyspark.serializers",
    ],
)
def test_each_kind_of_use_is_found(code):
    assert any(internals_in(code))
