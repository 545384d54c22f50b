"""Refusing the releases of Spark that are not supported."""

import os
import subprocess
import sys
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement

from newsreel.spark import CheckpointError, SparkError, register
from newsreel.spark.jvm import release
from newsreel.spark.jvm.driver import start_spark
from tests.harness.older_spark import ROOT
from tests.spark.support import Stream, ids, lines, make_table

SUPPORTED = "Spark 4.1, 4.2 or 4.3"
IMPORT = """
import newsreel
try: import newsreel.spark
except newsreel.NewsreelError as error: raise SystemExit(f"error: {error}")
"""


@pytest.mark.parametrize(
    ("version", "words", "cause"),
    [
        ("3.5.10", ["-c", IMPORT], "but found PySpark 3.5.10 in"),
        ("4.0.5", ["-m", "newsreel", "sql", "SELECT 1"], "but found PySpark 4.0.5 in"),
        ("5.0.0.dev0", ["-m", "newsreel", "run", "p.yaml"], "but found PySpark 5.0.0.dev0 in"),
        ("4.10.0", ["-m", "newsreel", "demo"], "but found PySpark 4.10.0 in"),
        ("4.3.0", ["-c", IMPORT], "is only pyspark-client"),
    ],
)
def test_another_pyspark_is_named_and_never_imported(version, words, cause, tmp_path):
    with zipfile.ZipFile(tmp_path / "pyspark.zip", "w") as archive:
        archive.writestr("pyspark/__init__.py", "import something_that_is_gone")
        archive.writestr("pyspark/version.py", f"__version__: str = {version!r}")
    (tmp_path / "p.yaml").write_text("tables: {}")
    variables = os.environ | {"PYTHONPATH": archive.filename}
    done = subprocess.run(
        [sys.executable, *words], cwd=tmp_path, env=variables, capture_output=True, text=True
    )
    [line] = done.stderr.splitlines()
    assert line.startswith(f"error: newsreel needs {SUPPORTED}")
    assert cause in line
    assert " install " in line
    assert done.returncode == 1


def test_the_extra_allows_exactly_the_supported_lines():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    [pyspark] = (each for each in map(Requirement, extras["spark"]) if each.name == "pyspark")
    candidates = [f"{major}.{minor}" for major in range(3, 6) for minor in range(12)]
    assert tuple(pyspark.specifier.filter(candidates)) == release.LINES


def test_a_spark_home_of_another_release_is_refused_before_it_starts(tmp_path, monkeypatch):
    (tmp_path / "jars").mkdir()
    (tmp_path / "jars/spark-core_2.12-3.5.1.jar").touch()
    monkeypatch.setenv("SPARK_HOME", str(tmp_path))
    refusal = f"has Spark 3.5.1, but PySpark is {release.version()}.*{SUPPORTED}.*unset it$"
    with (
        pytest.raises(SparkError, match=refusal),
        start_spark(tmp_path, master="spark://127.0.0.1:1"),
    ):
        pass


def test_a_session_of_another_release_is_refused(spark, client, monkeypatch):
    monkeypatch.setattr(spark, "version", "4.2.99-vendor-1")
    with pytest.raises(SparkError, match=r"JVM has Spark 4.2.99-vendor-1.* pyspark==4.2.99$"):
        register(spark, client.url)
    release.check_jvm(f"{release.version()}-vendor-1", "the JVM")


def test_a_checkpoint_of_a_later_spark_is_refused_and_an_earlier_ones_goes_on(client, name):
    [journal] = make_table(client, name)
    stream = Stream(client, name)
    stream.drain()
    client.append(journal, lines([1]))
    stream.offset["spark"] = "4.10"
    with pytest.raises(CheckpointError, match=r"^Spark 4.10 wrote this checkpoint"):
        stream.next_batch()
    with pytest.raises(CheckpointError, match=r"^Spark 4.10 wrote this checkpoint"):
        stream.reader.partitions(stream.previous, stream.offset)
    stream.offset["spark"] = "4.1"
    assert ids(stream.drain()) == [1]
    assert stream.offset["spark"] == release.line()
