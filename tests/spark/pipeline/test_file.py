import glob

import pytest

from newsreel.ingest.options import IngestOptions
from newsreel.model.errors import InvalidInputError
from newsreel.spark.pipeline.definition.file import read_pipeline
from newsreel.spark.pipeline.definition.transforms import Function, Sql
from newsreel.spark.pipeline.planning.plan import PipelinePlan, PlannedQuery, Shape

GOOD = """\
tables:
  rides:
    files: [rides.csv, "${MORE}/*.csv"]
    key: station
    partitions: 4
    options: {separator: ";", null: [NA, "-"], skip_rows: 2, header: no, types: {zip: string},
      round: [at]}
  no: {selector: "app=web"}
  long:
    from: rides
    max_bytes_per_trigger: 1MiB
    sql: |
      SELECT * FROM rides
      WHERE minutes > 60
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    def read(text, encoding="utf-8"):
        (tmp_path / "p.yaml").write_bytes(text.encode(encoding))
        return read_pipeline(tmp_path / "p.yaml")

    monkeypatch.setenv("MORE", "/more")
    (tmp_path / "steps.py").write_text("def clean(rides): ...\ndef nothing(): ...\n")
    (tmp_path / "broken.py").write_text("def clean(rides)\n")
    return read


def test_a_pipeline_reads_as_written(read, tmp_path):
    rides, alias, long = read(GOOD).tables.values()
    assert rides.files == [str(tmp_path / "rides.csv"), "/more/*.csv"]
    assert (rides.key, rides.partitions) == ("station", 4)
    assert rides.options == IngestOptions(
        separator=";",
        null=("NA", "-"),
        skip_rows=2,
        round=("at",),
        header=False,
        types={"zip": "string"},
    )
    assert (alias.name, alias.selector) == ("no", "app=web")
    assert (long.streams, long.max_bytes_per_trigger) == (["rides"], 1 << 20)
    assert long.transform == Sql("SELECT * FROM rides\nWHERE minutes > 60\n")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(read, encoding):
    assert read(GOOD.replace("\n", "\r\n"), encoding) == read(GOOD)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("sql: x\n    form: b", "4: tables.a.form: unknown key. Did you mean 'from'?"),
        ("key: k", "2: tables.a: say what the table is made of"),
        ("sql: x\n    files: f", "4: tables.a.files: the table already has sql"),
        ("files: f\n    from: b", "4: tables.a.from: this has no meaning beside files"),
        ("files: []", "3: tables.a.files: this is empty"),
        ("sql:", "3: tables.a.sql: this is empty"),
        ("files: ${UNSET}/f", "3: tables.a.files: the environment variable UNSET is not set"),
        ("files: f\n    partitions: 0", "4: tables.a.partitions: a table has 1 to"),
        ("files: f\n    options: {seperator: x}", "4: tables.a.options.seperator: unknown key"),
        ("files: f\n    options: {decimal: dot}", "4: tables.a.options: "),
        ("files: f\n    options: {start_over: true}", "options.start_over: unknown key"),
        ("files: f\n    options: {dead_letters: d}", "options.dead_letters: unknown key"),
        ("selector: a=", "3: tables.a.selector: the selector"),
        ("sql: x\n    from: a", "4: tables.a.from: these tables form a cycle: a reads a."),
        (
            "{sql: x, from: b}\n  b: {sql: x, from: c}\n  c: {sql: x, from: [z, a]}",
            "3: tables.a.from: these tables form a cycle: a reads b reads c reads a.",
        ),
        ("files: f\n  A: {files: f}", "4: tables.A: SQL cannot tell this table from 'a'"),
        ("files: f\n  b c: {files: f}", "4: tables.b c: table name"),
        ("files: f\nversion: 2", "4: version: this release reads only version 1"),
        ("sql: x\n    watermark: 10m", "4: tables.a.watermark: write this as in `watermark: {time"),
        ("sql: x\n    watermark: {t: 10}", "4: tables.a.watermark.t: '10' is not a duration"),
        ("sql: x\n    watermark: {t: -1m}", "give a delay from 0"),
        ("sql: x\n    emit: append", "4: tables.a.emit: write changes or final, not 'append'"),
        ("sql: x\n    expect: [a > 0]", "4: tables.a.expect: write this as in `expect: {"),
        ("sql: x\n    expect: {a: {otherwise: drop}}", "4: tables.a.expect.a: give the condition"),
        ("sql: x\n    expect: {a: {check: b, otherwise: no}}", "write warn or drop or fail"),
        ("sql: x\n    expect: {a: {chek: b}}", "Did you mean 'check'?"),
        ("files: f\n    expect: {a: b}", "Put it on a table that reads this one"),
        ("sql: x\n    dead_letters: A", "4: tables.a.dead_letters: the pipeline already has"),
        ("{sql: x, dead_letters: d}\n  b: {files: f, dead_letters: d}", "cannot share their"),
        ("python: steps.py", "3: tables.a.python: write 'steps.py' as file.py:function"),
        ("python: steps:claen", "Did you mean 'clean'?"),
        ("python: steps.py:nothing", "a parameter for each table"),
        ("python: absent.py:clean", "absent.py: No such file"),
        ("python: broken.py:clean", "broken.py is not valid Python"),
    ],
)
def test_a_mistake_is_named_with_its_line(read, tmp_path, table, message):
    with pytest.raises(InvalidInputError) as raised:
        read(f"tables:\n  a:\n    {table}\n")
    assert str(raised.value).startswith(f"{tmp_path / 'p.yaml'}:")
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("SELECT a,b FROM t", "SELECT a, b -- why\n  FROM /* here */ t;", True),
        ("SELECT 'a  b'", "SELECT 'a b'", False),
        ("SELECT '-- a'", "SELECT '-- b'", False),
        (r"SELECT '\' -- a'", r"SELECT '\' -- b'", False),
        (r"SELECT r'\', '-- a'", r"SELECT r'\', '-- b'", False),
        ("SELECT `a b`", "SELECT `a  b`", False),
    ],
)
def test_only_layout_and_comments_leave_sql_unchanged(one, other, same):
    assert (Sql(one).essence() == Sql(other).essence()) == same


def test_the_digests_that_builds_record_never_change(read, tmp_path):
    (tmp_path / "f.py").write_text("LIMIT = 60\ndef late(t): return t.where(t.delay > LIMIT)\n")
    pipeline = read("""
        tables:
          a: {sql: SELECT * FROM t, key: k, partitions: 2, watermark: {at: 1m}, deduplicate: [k]}
          b: {python: "f.py:late", emit: final}
    """)
    plan = PipelinePlan([], [], {"t": "table=t", "u": "table=u"})
    queries = [
        PlannedQuery(table, Shape({}, ["k"]), ["t"], ["u"]) for table in pipeline.tables.values()
    ]
    assert [(plan.logic(query), plan.layout(query)) for query in queries] == [
        ("1254f6a7f7be84db97b4286a70fbef1e", "a18209e4c8a6370eff20787ec9653510"),
        ("e9e3035d123b632a75cfc55db838a18b", "aadb686977630784ec9883eb5e84ff42"),
    ]


def test_a_function_changes_with_what_it_uses(tmp_path):
    source = (
        "from math import floor as whole\nLIMIT = 60\n"
        "def limit(): return whole(LIMIT)\ndef other(t): return 1\n"
        "def late(t): return t.where(t.delay > limit())\n"
    )

    def essence(old="", new=""):
        (tmp_path / "f.py").write_text(source.replace(old, new))
        return Function.find("f.py:late", tmp_path).essence()

    assert essence() == essence("return 1", "return 2") == essence("= 60", "=  60  # minutes")
    assert len({essence(), essence("60", "90"), essence(">", ">="), essence("floor", "ceil")}) == 4


def test_the_pipelines_folder_is_not_a_glob(tmp_path):
    folder = tmp_path / "[old]"
    folder.mkdir()
    (folder / "a.csv").touch()
    (folder / "p.yaml").write_text("tables: {a: {files: ['*.csv', a.csv]}}")
    pattern, plain = read_pipeline(folder / "p.yaml").tables["a"].files
    assert glob.glob(pattern) == [plain] == [str(folder / "a.csv")]
