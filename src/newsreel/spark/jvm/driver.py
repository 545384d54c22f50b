"""Starting a Spark driver that is quiet and quick, and leaves nothing in the user's folder."""

import contextlib
import logging
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pyspark import SparkConf, SparkContext
from pyspark.errors import PySparkRuntimeError
from pyspark.find_spark_home import _find_spark_home
from pyspark.java_gateway import launch_gateway
from pyspark.logger import PySparkLogger
from pyspark.sql import SparkSession

from newsreel.programs.machine import usable_cores, usable_memory
from newsreel.spark.errors import SparkError
from newsreel.spark.jvm import early_start, release
from newsreel.spark.jvm.errors import last_words, plain_errors

_EXIT_SECONDS = 30
_DYING_SECONDS = 0.3
_KEPT_LOGS = 20
_STREAM_MODULE = "pyspark.sql.streaming.python_streaming_source_runner"
_JVM_OPTIONS = (
    "-Duser.timezone=UTC",
    "-XX:+UseParallelGC",
    # By default the optimising compiler spends more time on start-up code than running it takes.
    # These thresholds keep it for the loops that process rows.
    "-XX:Tier4InvocationThreshold=200000",
    "-XX:Tier4MinInvocationThreshold=50000",
    "-XX:Tier4CompileThreshold=500000",
    "-XX:Tier4BackEdgeThreshold=1000000",
)


@contextlib.contextmanager
def start_spark(
    logs: Path,
    *,
    java_home: Path | None = None,
    master: str | None = None,
    conf: Mapping[str, str] | None = None,
    end_on_ctrl_c: bool = True,
) -> Iterator[SparkSession]:
    """A session in a JVM of its own, whose output all goes to a new file under `logs`.

    Spark's errors leave the block as NewsreelErrors.
    """
    master = master or "local[*]"
    log = _new_log(logs)
    _silence_python_logs()
    with contextlib.ExitStack() as stack:
        scratch = Path(
            stack.enter_context(
                tempfile.TemporaryDirectory(prefix="newsreel-spark-", ignore_cleanup_errors=True)
            )
        )
        settings = SparkConf(loadDefaults=False)
        settings.setAll(list((_settings(master, scratch) | dict(conf or {})).items()))
        with _environment(_variables(master, java_home, scratch)):
            gateway = stack.enter_context(_jvm(settings, log))
            if end_on_ctrl_c:
                stack.enter_context(_ended_by_ctrl_c(gateway))
            with plain_errors(log):
                session = SparkSession(_context(settings, gateway))
        stack.callback(_stop, session)
        # Spark's errors ask the JVM for their text, so they are put into words before it stops.
        stack.enter_context(plain_errors(log))
        yield session


def has_ended(spark: SparkSession) -> bool:
    gateway: Any = spark.sparkContext._gateway
    with contextlib.suppress(subprocess.TimeoutExpired):
        gateway.proc.wait(_DYING_SECONDS)
    return gateway.proc.poll() is not None


def is_local(master: str) -> bool:
    return master.partition("[")[0] == "local"


def _settings(master: str, scratch: Path) -> dict[str, str]:
    mebibytes = usable_memory() >> 20
    # Python's workers need the rest. Spark does not start with much under 512 MiB.
    heap = max(512, min(1024, mebibytes // 2), mebibytes // 4)
    settings = {
        "spark.master": master,
        "spark.app.name": "newsreel",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.driver.memory": f"{heap}m",
        "spark.driver.defaultJavaOptions": " ".join(_JVM_OPTIONS),
        "spark.sql.catalogImplementation": "in-memory",
        "spark.sql.warehouse.dir": str(scratch / "warehouse"),
        "spark.sql.session.timeZone": "UTC",
        # Or Spark silently removes any ${name}, even from a quoted string.
        "spark.sql.variable.substitute": "false",
        "spark.sql.streaming.pollingDelay": "100ms",
        "spark.sql.streaming.numRecentProgressUpdates": "1000",
        "spark.python.sql.dataFrameDebugging.enabled": "false",
        # How long the JVM and Python wait for each other. A busy machine can miss the usual 15s.
        "spark.python.authenticate.socketTimeout": "5min",
    }
    if is_local(master):
        settings |= {
            "spark.driver.host": "127.0.0.1",
            "spark.driver.bindAddress": "127.0.0.1",
            # Rows are shuffled and spilled there, and the default is open to every user.
            "spark.local.dir": str(scratch),
            # Each partition of a stateful query writes files in every batch. The default is 200.
            "spark.sql.shuffle.partitions": str(usable_cores()),
            # Or Spark looks at each file in a task of its own, as soon as there are more than 32.
            "spark.sql.sources.parallelPartitionDiscovery.threshold": str(1 << 30),
            "spark.sql.artifact.isolation.enabled": "false",
        }
    return settings


def _variables(master: str, java_home: Path | None, scratch: Path) -> dict[str, str]:
    variables = {"JAVA_HOME": str(java_home)} if java_home else {}
    if is_local(master):
        variables |= {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": _local_python(scratch)}
        spark_home = _installed_home()
    else:
        variables["PYSPARK_PYTHON"] = os.environ.get("PYSPARK_PYTHON", sys.executable)
        spark_home = str(_find_spark_home())
        release.check_home(spark_home)
        if not master.startswith("spark://"):
            return variables  # YARN sends its executors the zip file of that home.
    # Given its usual home, Spark makes every Python worker compile PySpark anew from a zip file.
    home = scratch / "home"
    home.mkdir()
    for folder in ("bin", "jars") if is_local(master) else ("bin", "jars", "conf"):
        (home / folder).symlink_to(Path(spark_home, folder))
    return variables | {
        "SPARK_HOME": str(home),
        "PYSPARK_DRIVER_PYTHON": sys.executable,
        # Workers start in the user's folder, where a stray `json.py` must not shadow a library.
        "PYTHONSAFEPATH": "1",
    }


def _local_python(scratch: Path) -> str:
    """This Python, behind a script that starts a stream's process through `early_start`."""
    python, early = shlex.quote(sys.executable), shlex.quote(early_start.__file__)
    script = scratch / "python"
    script.write_text(
        "#!/bin/sh\n"
        f'if [ "$2" = {_STREAM_MODULE} ] && [ "$PYTHON_WORKER_FACTORY_PORT" ]; then\n'
        f'  shift; exec {python} -P {early} "$@"\n'
        "fi\n"
        f'exec {python} "$@"\n'
    )
    script.chmod(0o700)
    # A temporary folder may allow no programs.
    return str(script) if os.access(script, os.X_OK) else sys.executable


def _installed_home() -> str:
    """The Spark that came with this PySpark, whichever other one SPARK_HOME names."""
    with _environment({"SPARK_HOME": None}):
        return str(_find_spark_home())


@contextlib.contextmanager
def _environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    def assign(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in variables}
    assign(variables)
    try:
        yield
    finally:
        assign(before)


@contextlib.contextmanager
def _jvm(settings: SparkConf, log: Path) -> Iterator[Any]:
    with log.open("ab") as output:
        try:
            streams = {"stdout": output, "stderr": output}
            gateway = launch_gateway(settings, streams)  # type: ignore[no-untyped-call]
        except PySparkRuntimeError:
            said = last_words(log.read_text(errors="replace"))
            raise SparkError(f"Spark did not start: {said}. See {log}.") from None
    try:
        yield gateway
    except Exception:
        # A dying JVM drops its connections a moment before it can be seen to have ended.
        with contextlib.suppress(subprocess.TimeoutExpired):
            gateway.proc.wait(_DYING_SECONDS)
        if (status := gateway.proc.poll()) is None:
            raise
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        raise SparkError(f"Spark's JVM {how}. Run this again, or see why in {log}.") from None
    finally:
        gateway.proc.stdin.close()  # The JVM exits when its input ends.
        try:
            gateway.proc.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            gateway.proc.kill()
            gateway.proc.wait()
        gateway.close()
        SparkContext._gateway = SparkContext._jvm = None


@contextlib.contextmanager
def _ended_by_ctrl_c(gateway: Any) -> Iterator[None]:
    """End the JVM on Ctrl-C. Otherwise PySpark's own clean-up waits for the job to finish."""
    interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        gateway.proc.stdin.close()
        raise KeyboardInterrupt

    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    except Exception:
        if interrupted:
            raise KeyboardInterrupt from None
        raise
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _context(settings: SparkConf, gateway: Any) -> SparkContext:
    handler = signal.getsignal(signal.SIGINT)
    context = SparkContext(conf=settings, gateway=gateway)
    # This server would print a traceback of its own if the JVM died.
    accumulators: Any = context._accumulatorServer
    accumulators.handle_error = lambda *_: None
    # Spark's own handler calls the JVM from inside the call that it interrupted.
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, handler)
    return context


def _stop(session: SparkSession) -> None:
    # After a crash of the JVM this fails too, and would hide the first error.
    with contextlib.suppress(Exception):
        session.stop()


def _new_log(folder: Path) -> Path:
    folder.mkdir(0o700, parents=True, exist_ok=True)
    for old in sorted(folder.glob("spark-*.log"))[:-_KEPT_LOGS]:
        old.unlink(missing_ok=True)
    log = folder / f"spark-{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{os.getpid()}.log"
    log.touch(0o600)
    return log


def _silence_python_logs() -> None:
    """PySpark and Py4J print each error, with its JVM trace, before they raise it."""
    for name in ("SQLQueryContextLogger", "DataFrameQueryContextLogger"):
        PySparkLogger.getLogger(name).disabled = True
    # It warns of pandas on calls that take only Arrow.
    warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas", FutureWarning)
    # A JVM that ends while its session stops was told to by Ctrl-C, or is reported by `_jvm`.
    warnings.filterwarnings("ignore", "Unable to cleanly shutdown Spark JVM", RuntimeWarning)
    logging.getLogger("py4j").setLevel(logging.CRITICAL)
    logging.getLogger().addFilter(_is_not_from_py4j)


def _is_not_from_py4j(record: logging.LogRecord) -> bool:
    return "py4j" not in Path(record.pathname).parts
