"""Spark's failures as one plain sentence, with no stack of JVM or worker frames."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from py4j.protocol import Py4JError
from pyspark.errors import PySparkException

from newsreel.model.errors import NewsreelError, rebuild_error
from newsreel.spark.errors import SparkError

_MAX_MESSAGE = 2000
_FRAME = re.compile(r"^\s+(at \S+\(|\.\.\. \d+ more)", re.MULTILINE)
_OUR_ERROR = re.compile(r"^newsreel\.[\w.]*\.(\w+Error): (.*)$", re.MULTILINE)
_TRACEBACK = re.compile(r"Traceback \(most recent call last\):\n(?:[ \t].*\n|\n)+")
_SPARKS_EXCEPTION = re.compile(r"(?:pyspark|py4j)\.[\w.]+: ")
_SPARK_ERROR = re.compile(r"\[[A-Z][A-Z_.\d]+\] ")
_JAVA_ERROR = re.compile(r"^(?:: |Caused by: )([\w.$]+(?:: .*)?)$", re.MULTILINE)
_JAVA_PACKAGE = re.compile(r"^([a-z]\w*\.)+")
_PLAN = re.compile(r";\n|\n+JVM stacktrace:|\n=== Streaming Query ===")
_SQLSTATE = re.compile(r" ?SQLSTATE: \w{5}")

# Spark gives the process of a stream's source a fixed ten seconds, which a busy machine can miss.
# Only local Spark avoids that, through `early_start`.
SLOW_START = "Python worker failed to connect back"
SPARK_FAILURES: tuple[type[Exception], ...] = (PySparkException, Py4JError)


@contextlib.contextmanager
def plain_errors(log: Path | None = None) -> Iterator[None]:
    """Raise what went wrong inside Spark as a NewsreelError."""
    try:
        yield
    except SPARK_FAILURES as error:
        raise explain(error, log) from None


def explain(error: Exception, log: Path | None = None) -> NewsreelError:
    try:
        text = str(error)
    except Exception:  # It asks the JVM, which may have died of the same cause.
        return _failure("its process ended", log)
    # An error that a Python worker raised arrives only as the text of its traceback.
    if ours := _OUR_ERROR.findall(text):
        name, message = ours[-1]
        return rebuild_error(name, message, {})
    *tracebacks, text = _TRACEBACK.split(text)
    # A batch's callback passes on what Spark raised in it, which is explained like any other.
    if passed_on := _SPARKS_EXCEPTION.match(text):
        text = text[passed_on.end() :]
    elif tracebacks:
        return SparkError(text.partition("\n")[0][:_MAX_MESSAGE])
    sentence = _FRAME.split(text)[0]
    if (isinstance(error, PySparkException) and not passed_on) or _SPARK_ERROR.search(sentence):
        return SparkError(_innermost(sentence))
    cause = (_JAVA_ERROR.findall(text) or ["its process ended"])[-1][:_MAX_MESSAGE]
    if _SPARK_ERROR.search(cause):
        return SparkError(_innermost(cause))
    return _failure(_JAVA_PACKAGE.sub("", cause).rstrip("."), log)


def _failure(cause: str, log: Path | None) -> SparkError:
    return SparkError(f"Spark failed: {cause}." + (f" Its log is {log}." if log else ""))


def last_words(output: str) -> str:
    """Why a JVM that printed `output` did not start."""
    thrown = re.search(r'^Exception in thread "main" [\w.$]+: (.*)', output, re.MULTILINE)
    lines = (line for line in output.splitlines() if not line.startswith("WARNING"))
    return (thrown[1] if thrown else next(lines, "it printed nothing")).rstrip(".")


def _innermost(text: str) -> str:
    if text.startswith("[STREAM_FAILED]"):
        text = text.partition("terminated with exception: ")[2] or text
    if condition := _SPARK_ERROR.search(text):
        text = text[condition.start() :]
    return _SQLSTATE.sub("", _PLAN.split(text)[0]).strip()[:_MAX_MESSAGE]
