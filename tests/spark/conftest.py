import contextlib
import io
import secrets
import sys
import textwrap

import pytest

from newsreel.cli import main
from newsreel.cli.sql.session import spark_session
from newsreel.client.blocking import BlockingJournalClient
from newsreel.spark.jvm.errors import plain_errors
from newsreel.store.urls import open_store
from newsreel.testing import BrokerProcess
from tests.spark.support import WRONG_KEYS
from tests.support.s3_server import S3Server


@pytest.fixture(scope="session")
def spark(newsreel_broker):
    """It has keys that no bucket accepts and an odd time zone. Each task gets two tries."""
    with contextlib.ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            for variable, value in {**WRONG_KEYS, "TZ": "Asia/Kolkata"}.items():
                patch.setenv(variable, value)
            session = stack.enter_context(spark_session(newsreel_broker.url, "local[2,2]"))
        yield session


@pytest.fixture(scope="session")
def client(newsreel_broker):
    with BlockingJournalClient(newsreel_broker.url) as client:
        yield client


@pytest.fixture(scope="session")
def _lake(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lake")
    with S3Server(folder / "s3") as server:
        url = server.new_url()
        with (
            BrokerProcess(folder / "data", args=["--store", url], env=server.environment) as broker,
            BlockingJournalClient(broker.url) as client,
        ):
            yield server, url, client


@pytest.fixture
def s3(_lake, monkeypatch):
    for variable, value in _lake[0].environment.items():
        monkeypatch.setenv(variable, value)
    return _lake[0]


@pytest.fixture
def bucket(s3, _lake):
    return open_store(_lake[1])


@pytest.fixture
def lake(s3, _lake):
    """A client of a broker whose store is the bucket."""
    return _lake[2]


@pytest.fixture
def name():
    """A name for a table that no other test uses."""
    return f"t{secrets.token_hex(5)}"


@pytest.fixture
def run(command, name, tmp_path):
    """Runs a pipeline of these tables. Returns the lines of its report, or else its error.

    In all of them, @ stands for the test's `name`.
    """

    def run(tables, *flags, fails=False):
        text = "tables:\n" + textwrap.indent(textwrap.dedent(tables).strip("\n"), "  ")
        (tmp_path / "p.yaml").write_text(text.replace("@", name))
        flags = [flag.replace("@", name) for flag in flags]
        printed = command("run", tmp_path / "p.yaml", *flags, fails=fails)
        if fails:
            return printed.err.replace(name, "@").replace(f"{tmp_path}/", "")
        return [" ".join(line.split()) for line in printed.out.replace(name, "@").splitlines()[1:]]

    return run


@pytest.fixture
def command(spark, newsreel_broker, monkeypatch, capsys):
    """Runs a command in this process, where it gets the shared Spark instead of starting one."""

    @contextlib.contextmanager
    def shared_session(*_):
        with plain_errors():
            yield spark

    def run(*arguments, input="", fails=False):
        monkeypatch.setattr(sys, "argv", ["newsreel", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(input.encode())))
        with pytest.raises(SystemExit) as exited:
            main()
        printed = capsys.readouterr()
        assert exited.value.code == int(fails), printed.err
        return printed

    monkeypatch.setenv("NEWSREEL_BROKER", newsreel_broker.url)
    for module in ("sql", "run"):
        monkeypatch.setattr(f"newsreel.cli.{module}.spark_session", shared_session)
    return run
