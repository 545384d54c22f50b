"""Which releases of Spark this package has been checked against, and which one is here.

It imports nothing of PySpark, since another release may fail at any import.
"""

import functools
import importlib.machinery
import importlib.util
import re
import shlex
import sys
from pathlib import Path
from typing import Any

from newsreel import extras
from newsreel.spark.errors import SparkError

# Each release line, with the Javas that it runs on. The extra `spark` allows the same lines.
_JAVAS = {"4.1": ("17", "21"), "4.2": ("17", "21", "25"), "4.3": ("17", "21", "25")}
LINES = tuple(_JAVAS)

_SUPPORTED = f"Spark {', '.join(LINES[:-1])} or {LINES[-1]}"
_NUMBERS = re.compile(r"\d+\.\d+\.\d+")


def require() -> None:
    """Refuse all but a whole PySpark of a supported release."""
    if folders := _folders():
        here, install = f"PySpark {version()} in {folders[0]}", extras.install_command("spark")
        if line() not in LINES:
            raise SparkError(
                f"newsreel needs {_SUPPORTED}, but found {here}. See that PYTHONPATH names no "
                f"other, and run: {install}"
            )
        if not _module("core"):
            raise SparkError(
                f"newsreel needs {_SUPPORTED} with a JVM, but {here} is only pyspark-client, "
                f"which is for Spark Connect. Uninstall that, and run: {install}"
            )
    extras.SPARK._replace(name=_SUPPORTED).require()


@functools.cache
def version() -> str:
    """PySpark's. The copy in a Spark distribution is a zip file with no metadata."""
    names: dict[str, Any] = {}
    if spec := _module("version"):
        loader: Any = spec.loader
        exec(loader.get_code(spec.name), names)
    return str(names.get("__version__", "of no known release"))


@functools.cache
def line() -> str:
    """Such as 4.1."""
    return _line_of(version())


def javas() -> tuple[str, ...]:
    return _JAVAS[line()]


def is_older_than(other: str) -> bool:
    """Whether this PySpark's line came before that one."""
    return [*map(int, line().split("."))] < [*map(int, other.split("."))]


def check_jvm(found: str, where: str) -> None:
    """Refuse a Spark that is not PySpark's own. Vendors add a suffix to the numbers."""
    numbers = _NUMBERS.findall(found)[:1]
    if numbers == _NUMBERS.findall(version())[:1]:
        return
    remedy = f"Point SPARK_HOME at a Spark {version()}, or unset it"
    if numbers and _line_of(found) in LINES:
        install = shlex.join([sys.executable, "-m", "pip", "install", f"pyspark=={numbers[0]}"])
        remedy += f", or run: {install}"
    raise SparkError(
        f"{where} has Spark {found}, but PySpark is {version()}. newsreel needs both to be the "
        f"same release of {_SUPPORTED}. {remedy}"
    )


def check_home(home: str) -> None:
    """The same for a SPARK_HOME, before its JVM starts."""
    for jar in Path(home, "jars").glob("spark-core_*-*.jar"):
        check_jvm(jar.stem.split("-", 2)[2], f"SPARK_HOME, {home},")


def _line_of(release: str) -> str:
    return ".".join(release.split(".")[:2])


def _folders() -> list[str]:
    spec = importlib.util.find_spec("pyspark")
    return list(spec.submodule_search_locations or ()) if spec else []


def _module(name: str) -> importlib.machinery.ModuleSpec | None:
    return importlib.machinery.PathFinder.find_spec(f"pyspark.{name}", _folders())
