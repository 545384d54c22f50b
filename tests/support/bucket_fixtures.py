"""Fixtures for the folders whose brokers store in a bucket. Each starts its own S3 server."""

import io
import secrets
import sys

import pytest

import newsreel
from newsreel.cli import main
from newsreel.testing import BrokerProcess
from tests.support.s3_server import S3Server


@pytest.fixture
def name():
    return f"t{secrets.token_hex(5)}"


@pytest.fixture(scope="session")
def local(newsreel_broker):
    """A client of a broker whose store is a folder."""
    with newsreel.connect(newsreel_broker.url) as client:
        yield client


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs a command in this process against a URL. Returns what it printed.

    `fails` is True for the exit status 1, or another status.
    """

    def run(url, *arguments, fails=False):
        monkeypatch.setattr(sys, "argv", ["newsreel", *map(str, arguments), "--broker", url])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO()))
        with pytest.raises(SystemExit) as exited:
            main()
        printed = capsys.readouterr()
        assert exited.value.code == int(fails), printed
        return printed

    return run


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    """The S3 server, whose keys this process and its children have."""
    for variable, value in s3_server.environment.items():
        monkeypatch.setenv(variable, value)
    return s3_server


@pytest.fixture(scope="session")
def s3_broker(s3_server, tmp_path_factory):
    store = s3_server.new_url()
    data = tmp_path_factory.mktemp("lake") / "broker"
    with BrokerProcess(data, args=["--store", store], env=s3_server.environment) as broker:
        broker.bucket = store
        yield broker


@pytest.fixture
def client(s3, s3_broker):
    with newsreel.connect(s3_broker.url) as client:
        yield client
