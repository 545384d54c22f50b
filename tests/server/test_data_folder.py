"""A data folder that a broker cannot understand is refused, and left as it is."""

import json
import shutil

import pytest

import newsreel
from newsreel.testing import BrokerProcess

NAME = "notes/today"


@pytest.fixture
def folder(tmp_path):
    """That of a killed broker, whose one append is in no store."""
    with BrokerProcess(tmp_path / "data") as broker:
        with newsreel.connect(broker.url) as client:
            client.apply(newsreel.JournalSpec(NAME))
            client.append(NAME, b"precious\n")
        broker.kill()
    return broker.data


def files_of(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in found if path.parent.name != "embedded"}


def later(**record):
    return lambda path: path.write_text(json.dumps(record))


REFUSALS = {
    "a later layout": (
        later(version=1, value={"layout": 99}),
        newsreel.NewerFormatError,
        "is a data folder of format version 99",
    ),
    "a later record": (later(version=2), newsreel.NewerFormatError, "Upgrade newsreel"),
    "damage": (lambda path: path.write_text("{"), newsreel.DamagedDataError, "put back a copy"),
    "no identity": (lambda path: path.unlink(), newsreel.DamagedDataError, "Put that file back"),
}


@pytest.mark.parametrize(("change", "error", "message"), REFUSALS.values(), ids=list(REFUSALS))
def test_a_refused_folder_keeps_its_unstored_bytes(alone, folder, change, error, message):
    identity = folder / "identity.json"
    original = identity.read_bytes()
    change(identity)
    before = files_of(folder)
    with pytest.raises(error, match=message):
        newsreel.connect(data=folder)
    assert message in alone.fails("serve", "--data", folder, "--listen=127.0.0.1:0")
    assert files_of(folder) == before

    identity.write_bytes(original)
    assert alone("journals", "read", NAME, "--data", folder) == "precious\n"


def test_a_folder_that_is_behind_its_store_names_a_remedy_that_works(alone, tmp_path):
    def append(line, **options):
        return alone.run("journals", "append", NAME, input=line, **options)[1]

    alone("journals", "apply", input=f"name: {NAME}".encode())
    append(b"one\n")
    shutil.copytree(tmp_path / ".newsreel", tmp_path / "backup")
    append(b"two\n")
    shutil.copytree(tmp_path / ".newsreel/store", tmp_path / "backup/store", dirs_exist_ok=True)

    alone.env["NEWSREEL_DATA"] = "backup"
    assert "`newsreel brokers accept-backup" in alone.fails("journals", "read", NAME)
    assert "Add --yes" in alone.fails("brokers", "accept-backup", "backup", status=2)
    assert "not a data folder" in alone.fails("brokers", "accept-backup", "backup/store", "--yes")
    alone("brokers", "accept-backup", "backup", "--yes")
    alone("journals", "restore")
    append(b"three\n")
    assert alone("journals", "read", NAME) == "one\ntwo\nthree\n"
