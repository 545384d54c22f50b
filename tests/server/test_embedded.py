"""Commands and clients that name no broker, and so share one through a data folder."""

import concurrent.futures
import gzip
import os
import random
import resource
import subprocess
import sys
import time
import urllib.request

import psutil
import pytest

import newsreel
from newsreel.client.folder import attach
from newsreel.testing import BrokerProcess, wait_until

NAME = "notes/today"


@pytest.fixture
def folder(tmp_path):
    yield tmp_path / ".newsreel"
    wait_until(lambda: not brokers(tmp_path / ".newsreel"), what="the embedded broker to exit")


def brokers(folder):
    """The live embedded brokers of this folder."""
    processes = psutil.process_iter(["cmdline"])
    wanted = {"newsreel.server.embedded", str(folder)}
    return [process for process in processes if wanted <= set(process.info["cmdline"] or ())]


def stored(folder):
    files = sorted((folder / "store" / NAME).rglob("*.gz"), key=lambda file: file.name)
    return b"".join(gzip.decompress(file.read_bytes()) for file in files)


def test_the_files_are_in_the_store_when_a_command_returns(alone, folder):
    (alone.cwd / "notes.yaml").write_text(f"name: {NAME}")
    _, said = alone.run("journals", "apply", "-f", "notes.yaml")
    assert said == f"Made the data folder {folder}.\n"
    assert alone.run("journals", "append", NAME, input=b"hello\n")[1] == ""
    assert stored(folder) == b"hello\n"


def test_looking_leaves_no_folder_behind(alone):
    listing, warning = alone.run("journals", "list")
    assert listing.split() == [b"NAME", b"STATE", b"ROUTE", b"LABELS"]
    assert "no data folder" in warning
    assert list(alone.cwd.iterdir()) == []


def test_a_data_folder_further_up_is_pointed_out(alone, folder):
    newsreel.connect(data=folder).close()
    # The store between them has a .newsreel too, which is no data folder.
    (folder / "store/.newsreel").mkdir(exist_ok=True)
    alone.cwd = folder / "store/notes"
    alone.cwd.mkdir()
    hint = f"To use {folder} instead"
    assert hint in alone.run("journals", "list")[1]
    assert hint not in alone.run("journals", "list", "--data", "other")[1]
    assert hint in alone.run("journals", "apply", input=f"name: {NAME}".encode())[1]


@pytest.mark.parametrize("variable", ["NEWSREEL_STORE", "NEWSREEL_ETCD"])
def test_a_cluster_s_variable_without_its_broker_is_warned_of(
    alone, folder, newsreel_broker, variable
):
    alone.env[variable] = str(alone.cwd / "unused")
    warning = f"ignores {variable}. To reach your cluster, set NEWSREEL_BROKER."
    assert warning in alone.run("journals", "list")[1]
    assert warning in alone.run("journals", "apply", input=f"name: {NAME}".encode())[1]
    for served in (f"--broker={newsreel_broker.url}", f"--data={newsreel_broker.data}"):
        assert alone.run("brokers", "list", served)[1] == ""


def test_users_who_come_and_go_at_once_all_work(folder):
    def use(number):
        for _ in range(2):
            with newsreel.connect(data=folder) as client:
                client.apply(newsreel.JournalSpec(NAME))
                client.append(NAME, b"%d\n" % number)
            # Some return before the last one leaves, and others while the broker stops.
            time.sleep(random.Random(number).uniform(0, 0.2))

    with concurrent.futures.ThreadPoolExecutor(20) as pool:
        list(pool.map(use, range(20)))
    assert sorted(map(int, stored(folder).split())) == sorted([*range(20)] * 2)


def test_the_broker_outlives_its_starter_and_stops_when_the_last_user_is_killed(alone, folder):
    with newsreel.connect(data=folder) as client:
        client.apply(newsreel.JournalSpec(NAME))
        client.append(NAME, b"one\n")
        tail = alone.start("journals", "read", NAME, "--follow")
        assert tail.stdout.readline() == b"one\n"
    alone("journals", "append", NAME, input=b"two\n")
    assert tail.stdout.readline() == b"two\n"
    tail.kill()
    wait_until(lambda: not brokers(folder))
    assert stored(folder) == b"one\ntwo\n"


def test_a_killed_brokers_url_is_not_trusted(folder, newsreel_broker):
    with newsreel.connect(data=folder) as client:
        client.apply(newsreel.JournalSpec(NAME))
        client.append(NAME, b"kept\n")
        [broker] = brokers(folder)
        broker.kill()
    # As if another broker had since been given the dead one's port.
    (folder / "broker.url").write_text(newsreel_broker.url)
    with newsreel.connect(data=folder) as client:
        assert client.url != newsreel_broker.url
        assert [chunk.data for chunk in client.read(NAME)] == [b"kept\n"]


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")
def test_a_forked_copy_neither_ends_the_broker_nor_keeps_it(folder):
    parent_is_done, done = os.pipe()
    with newsreel.connect(data=folder) as client:
        if (child := os.fork()) == 0:
            try:
                client.close()
                os.read(parent_is_done, 1)
                os._exit(0)
            finally:
                os._exit(1)  # Or it would go on to run the other tests.
        client.apply(newsreel.JournalSpec(NAME))
        client.append(NAME, b"parent\n")
    os.write(done, b"x")
    os.close(done)
    os.close(parent_is_done)
    assert os.waitpid(child, 0)[1] == 0
    assert stored(folder) == b"parent\n"


def test_a_served_folder_is_reached_through_its_broker(folder, monkeypatch):
    monkeypatch.setenv("NEWSREEL_BROKER", "http://127.0.0.1:1")
    with BrokerProcess(folder) as served:
        with attach(data=folder) as url:
            assert url == served.url
        assert served.running
    assert not (folder / "embedded").exists()


def test_a_broker_that_takes_the_folder_first_is_used(folder, monkeypatch, caplog):
    served, start = BrokerProcess(folder), newsreel.client.folder._start

    def start_too_late(folder):
        served.start()
        return start(folder)

    monkeypatch.setattr("newsreel.client.folder._start", start_too_late)
    try:
        with attach(data=folder) as url:
            assert url == served.url
    finally:
        served.kill()
    assert caplog.records == []


def test_arguments_win_over_the_environment(monkeypatch, newsreel_broker):
    monkeypatch.delenv("NEWSREEL_BROKER", raising=False)
    monkeypatch.setenv("NEWSREEL_DATA", str(newsreel_broker.data))
    with attach() as by_folder:
        monkeypatch.setenv("NEWSREEL_BROKER", "http://from-environment")
        with attach() as by_variable, attach("http://given") as given:
            assert by_folder == newsreel_broker.url
            assert (by_variable, given) == ("http://from-environment", "http://given")
    with pytest.raises(newsreel.InvalidInputError, match="Choose one"):
        newsreel.connect("http://given", data="folder")


def test_a_folder_that_cannot_be_made_is_a_disk_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(newsreel.DiskError, match="Not a directory"):
        newsreel.connect(data=tmp_path / "file" / "data")


def test_a_broker_that_cannot_write_says_so_through_its_user(alone, folder):
    def allow_no_bytes():
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

    spec = f"name: {NAME}".encode()
    [message] = alone.fails("journals", "apply", input=spec, preexec_fn=allow_no_bytes).splitlines()
    assert str(folder) in message
    assert "did not start" not in message
    assert "created" in alone("journals", "apply", input=spec)


def test_the_broker_loads_http_only_for_a_caller(folder):
    program = "import sys, newsreel.server.embedded; print(*sys.modules)"
    assert b"aiohttp" not in subprocess.check_output([sys.executable, "-c", program]).split()
    with newsreel.connect(data=folder) as client:
        client.apply(newsreel.JournalSpec(NAME))
        put = urllib.request.Request(f"{client.url}/{NAME}", b"put\n", method="PUT")
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(put).close()
    assert stored(folder) == b"put\n"
    assert (folder / "embedded/broker.log").read_text() == ""
