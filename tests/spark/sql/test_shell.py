"""The shell of `newsreel sql`, on a terminal, and sessions for notebooks."""

import os
import pty
import re
import select
import subprocess
import sys
import time

import psutil
import pytest

import newsreel.spark
from newsreel.cli.sql.text import on_one_line, split_statements
from newsreel.model.errors import InvalidInputError, TableNotFoundError
from newsreel.programs.tools import java_home
from newsreel.testing import wait_until
from tests.spark.support import ids, lines, make_table, store

# Only the session's leader can make a terminal its own, and so get its Ctrl-C.
ON_TERMINAL = "import os; os.login_tty(0); from newsreel.cli import main; main()"


class Terminal:
    def __init__(self, arguments, environment):
        self._end, theirs = pty.openpty()
        command = [sys.executable, "-c", ON_TERMINAL, *arguments]
        streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
        self.process = subprocess.Popen(command, env=os.environ | environment, **streams)
        os.close(theirs)
        self._unread = ""

    def expect(self, pattern):
        """All that was printed up to the end of the next match."""
        deadline = time.monotonic() + 200
        while not (match := re.search(pattern, self._unread)):
            ready = select.select([self._end], [], [], max(0, deadline - time.monotonic()))[0]
            assert ready, f"no {pattern!r} in {self._unread!r}"
            try:
                printed = os.read(self._end, 1 << 16)
            except OSError:
                pytest.fail(f"the shell ended after {self._unread!r}")
            self._unread += printed.decode(errors="replace").replace("\r", "")
        printed, self._unread = self._unread[: match.end()], self._unread[match.end() :]
        return printed

    def type(self, keys, until="\nnewsreel> "):
        os.write(self._end, keys.encode())
        return self.expect(until)

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._end)


@pytest.mark.timeout(900)
@pytest.mark.long
def test_the_shell(client, name, tmp_path):
    [journal] = make_table(client, f"{name}.x", {"id": "bigint", "station": "string"})
    store(client, journal, lines([1, 2]))
    (tmp_path / "sql_history").write_text("SELECT 'from before' AS old;\n")
    variables = {"NEWSREEL_CACHE": str(tmp_path), "JAVA_HOME": str(java_home()), "TERM": "dumb"}
    arguments = ["sql", "--broker", client.url, "--master", "local[1]"]
    shell = Terminal(arguments, variables | {"INPUTRC": os.devnull})
    try:
        shell.expect("newsreel> ")
        assert "old\nfrom before\n1 row in" in shell.type("\x10\n")

        shell.type("SELECT sum(id) AS `a;b` -- a comment;\n", until=r"\.\.\.> ")
        shell.type(f"FROM {name[:-1]}\t", until=rf"`{name}\.x`")
        shell.type(" WHERE stat\t", until="station")
        assert "a;b\n  3\n1 row in" in shell.type(" IS NULL;\n")

        store(client, journal, lines([10]))
        assert "a;b\n 13\n" in shell.type("\x10\n")

        failed = shell.type("SELECT * FROM nowhere; SELECT 40 + 2;\n")
        assert "error: there is no table 'nowhere'" in failed
        assert "1 row in" not in failed

        # Its first rows show that its job runs. That takes the only core until it is cancelled.
        shell.type("\\o jsonl\n")
        sleep = "java_method('java.lang.Thread', 'sleep', id * 99)"
        slow = f"SELECT id + 7 n, {sleep} FROM range(0, 200000, 1, 2) WHERE id % 100000 = 0;\n"
        shell.type(slow, until='\n{"n":7,')
        assert "Cancelled." in shell.type("\x03")
        shell.type("SELECT 'half typed\n", until=r"\.\.\.> ")
        # Python's readline overlooks a signal that comes before it is back to waiting for a key.
        shell.type("!", until="!")
        wait_until(lambda: psutil.Process(shell.process.pid).status() == psutil.STATUS_SLEEPING)
        shell.type("\x03")
        shell.type(f"CREATE TEMP VIEW v AS SELECT id FROM `{name}.x`;\n")
        assert '{"n":3}\n' in shell.type("SELECT count(*) n FROM v;\n")

        shell.type("\x04", until="\n")
        assert shell.process.wait(100) == 0
    finally:
        shell.close()
    remembered = f"SELECT sum(id) AS `a;b` FROM `{name}.x` WHERE station IS NULL;"
    assert remembered in (tmp_path / "sql_history").read_text().splitlines()


@pytest.mark.parametrize(
    ("typed", "statements", "rest"),
    [
        ("a; b;c", ["a", "b"], "c"),
        (";; -- only a comment;\n", [], ""),
        (r"""';\';' ";" `;``;`; x""", [r"""';\';' ";" `;``;`"""], "x"),
        (r"r'\'; for'\';'", [r"r'\'"], r"for'\';'"),
        ("a /* ; /* ; */ ; */;", ["a /* ; /* ; */ ; */"], ""),
        ("/* a;\n", [], "/* a;\n"),
        ("'a;\n", [], "'a;\n"),
    ],
)
def test_statements_end_at_a_semicolon_outside_quotes_and_comments(typed, statements, rest):
    assert split_statements(typed) == (statements, rest)


def test_history_keeps_a_statements_meaning():
    assert on_one_line("a -- b\n  /*+ c\n d */ '--\n'") == "a /*+ c d */ '--\n'"


def test_a_session_knows_every_table_as_it_is_now(spark, client, name, tmp_path):
    session = newsreel.spark.session(client.url)
    [journal] = make_table(client, name)
    store(client, journal, lines([1, 2]))
    assert ids(session.table(name).where("part = 0").collect()) == [1, 2]
    store(client, journal, lines([3]))
    assert ids(session.sql(f"SELECT id FROM {name} WHERE id > :n", {"n": 1}).collect()) == [2, 3]
    joined = session.sql(f"SELECT id FROM {name} JOIN {{few}} USING (id)", few=session.range(2))
    assert ids(joined.collect()) == [1]
    with pytest.raises(TableNotFoundError, match=f"Did you mean '{name}'"):
        session.table(f"{name}s")

    absent = f"FROM VALUES '000', '007' AS v(part) WHERE part NOT IN (SELECT part FROM {name})"
    session.sql(f"CREATE TEMP VIEW {name}v AS SELECT int(part) id {absent}")
    assert ids(session.table(f"{name}v").collect()) == [7]
    (tmp_path / "few.csv").write_text("2\n")
    session.sql(f"CREATE TEMP VIEW {name}f (id INT) USING csv OPTIONS (path '{tmp_path}/few.csv')")
    session.sql(f"DECLARE {name}n = 5")
    joined = session.sql(f"SELECT id + {name}n id FROM {name} JOIN {name}f USING (id)")
    assert ids(joined.collect()) == [7]

    session.range(1).createTempView(name)
    assert ids(session.table(name).collect()) == ids(session.sql(f"TABLE {name}").collect()) == [0]
    session.catalog.dropTempView(name)
    with pytest.raises(InvalidInputError, match="running already"):
        newsreel.spark.session(client.url, master="local[7]")
    with pytest.raises(InvalidInputError, match="register first"):
        newsreel.spark.table(spark.newSession(), name)


@pytest.mark.timeout(900)
@pytest.mark.long
def test_a_session_starts_spark_and_ends_with_its_process(client, name, tmp_path):
    store(client, *make_table(client, name), lines([1, 2]))
    script = f"import newsreel.spark as s; print(s.session().table('{name}').count())"
    variables = os.environ | {"NEWSREEL_BROKER": client.url, "TMPDIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", script], env=variables, cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "2\n", "")
    assert list(tmp_path.iterdir()) == []
