"""The releases of Spark other than the pinned one. `make test-spark` runs every test on one."""

import subprocess
import sys

import pytest

from tests.harness.older_spark import ROOT, python_with
from tests.spark.support import lines, make_table, read_table

pytestmark = [pytest.mark.long, pytest.mark.timeout(3600)]

# Between them these use every module of spark/jvm.
EACH_RELEASE = [
    "jvm/test_admission.py",
    "test_format.py::test_every_type_makes_the_round_trip",
    "test_format.py::test_a_stream_writes_each_row_once_through_a_replay_and_empty_batches",
    "pipeline/test_quality.py::test_dead_letters_are_written_once_with_their_batch",
    "jvm/test_lineage.py",
    "pipeline/test_time_model.py::test_each_row_takes_effect_or_is_set_aside",
    "sql/test_files.py::test_pruning_changes_no_answer",
    "sql/test_sql.py::test_values_are_exact",
]
ADAPTED = [
    "test_format.py::test_a_stream_starts_though_pyspark_is_slow_to_import",
    "test_format.py::test_errors_in_workers_come_back_typed_and_short",
    "source/test_planning.py",
    "pipeline/test_time.py",
    "pipeline/test_pipelines.py::test_follow_handles_new_rows_and_changed_static_tables",
    "pipeline/test_checkpoints.py::test_a_driver_lost_at_any_step_resumes_from_the_bucket_alone",
    "pipeline/test_keeping.py::test_state_is_kept_only_where_it_means_the_same",
    "pipeline/test_status.py",
    "pipeline/test_released_pipelines.py",
    "sql/test_shell.py",
]


@pytest.mark.parametrize(
    ("release", "tests"), [("4.1.4", EACH_RELEASE + ADAPTED), ("4.2.1", EACH_RELEASE)]
)
def test_a_share_of_the_tests_passes(release, tests, tmp_path):
    pytest_there = [python_with(release, tmp_path / "python"), "-m", "pytest", "--tb=short"]
    command = [*pytest_there, "--basetemp", tmp_path / "t", *(f"tests/spark/{t}" for t in tests)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_pipeline_goes_on_under_a_later_spark_but_not_back(client, name, tmp_path):
    def run(python):
        command = [python, "-m", "newsreel", "run", tmp_path / "p.yaml", "--broker", client.url]
        return subprocess.run(command, capture_output=True, text=True)

    def sums():
        return sorted((row["odd"], row["total"]) for row in read_table(client, f"{name}out"))

    query = f"SELECT id % 2 odd, sum(id) total FROM {name} GROUP BY odd"
    (tmp_path / "p.yaml").write_text(f'tables: {{{name}out: {{sql: "{query}"}}}}')
    older = python_with("4.1.4", tmp_path / "python")
    [journal] = make_table(client, name)
    for python, new in ((older, [1, 2]), (sys.executable, [10, 11])):
        client.append(journal, lines(new))
        done = run(python)
        assert done.returncode == 0, done.stderr
    assert sums() == [(0, 12), (1, 12)]

    client.append(journal, lines([100]))
    assert "Spark 4.3 wrote this checkpoint, and Spark 4.1 could misread it" in run(older).stderr
    assert sums() == [(0, 12), (1, 12)]
    assert run(sys.executable).returncode == 0
    assert sums() == [(0, 112), (1, 12)]
