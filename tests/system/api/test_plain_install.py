"""The wheel, outside the checkout, with only the libraries that it always requires."""

import importlib.metadata
import json
import os
import shlex
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from newsreel import extras

ROOT = Path(__file__).parents[3]


def required_by(distribution):
    for requirement in map(Requirement, distribution.requires or ()):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            needed = importlib.metadata.distribution(requirement.name)
            yield needed
            yield from required_by(needed)


def link_into(site, distribution):
    for file in distribution.files:
        if ".." not in file.parts and not (site / file).exists():
            (site / file).parent.mkdir(parents=True, exist_ok=True)
            (site / file).symlink_to(file.locate())


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    [wheel] = folder.iterdir()
    return wheel


@pytest.fixture(scope="module")
def python(wheel, tmp_path_factory):
    """Installed as pip would, but from what is here already, so that no network is needed."""
    folder = tmp_path_factory.mktemp("plain")
    venv.create(folder, symlinks=True)
    [site] = folder.glob("lib/*/site-packages")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    [record] = site.glob("newsreel-*.dist-info")
    (record / "direct_url.json").write_text(json.dumps({"url": wheel.as_uri(), "archive_info": {}}))
    needed = required_by(importlib.metadata.PathDistribution(record))
    for distribution in {each.name: each for each in needed}.values():
        link_into(site, distribution)
    return folder / "bin/python"


@pytest.fixture(scope="module")
def run(python, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / "rides.csv").write_text("id\n1\n")
    (home / "pipeline.yaml").write_text("tables: {rides: {files: [rides.csv]}}")
    (home / "app.py").write_text(
        "import newsreel\n"
        "class App(newsreel.consumer.Application):\n"
        "    sources, store = 'table=rides', newsreel.consumer.RocksDB()\n"
        "    def consume(self, shard, messages): pass\n"
    )

    def run(*arguments, input=""):
        environment = {"HOME": str(home), "PATH": os.devnull}
        command = [python, *arguments]
        return subprocess.run(
            command, cwd=home, env=environment, input=input, capture_output=True, text=True
        )

    spec = "{name: rides/part=000, labels: {table: rides}, schema: {id: bigint}}"
    assert run("-m", "newsreel", "journals", "apply", input=spec).returncode == 0
    return run


def test_the_wheel_has_every_file_of_the_package(wheel):
    files = {file for file in (ROOT / "src").rglob("*") if file.is_file()}
    expected = {str(file.relative_to(ROOT / "src")) for file in files if file.suffix != ".pyc"}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if name.startswith("newsreel/")} == expected
    assert {"newsreel/py.typed", "newsreel/cli/demo.yaml"} <= expected


def test_a_broker_a_client_and_the_commands_need_no_extra(run):
    done = run(
        "-c",
        """if True:
        import subprocess, sys, urllib.request, newsreel
        with newsreel.connect() as client:
            with client.publisher("table=rides") as publisher, publisher.transaction():
                publisher.publish({"id": 7}, key="oslo")
            print([each.value["id"] for each in client.subscribe("table=rides", follow=False)])
            for words in ("--help", "journals read -l table=rides", "tables list", "shards list"):
                subprocess.run([sys.executable, "-m", "newsreel", *words.split()], check=True)
        """,
    )
    assert done.returncode == 0, done.stderr
    assert "[7]" in done.stdout
    assert '"id":7' in done.stdout


@pytest.mark.parametrize(
    ("words", "extra"),
    [
        ("demo", "demo"),
        ("ingest rides.csv --table more", "arrow"),
        ("sql 'SELECT 1'", "spark"),
        ("run pipeline.yaml", "spark"),
        ("tables export rides parquet", "arrow"),
        ("consume app:App", "consumer"),
        ("journals list --broker hdfs://127.0.0.1:1/news/", "hdfs"),
    ],
)
def test_a_command_names_the_extra_that_it_lacks(run, python, wheel, words, extra):
    done = run("-m", "newsreel", *shlex.split(words))
    assert done.returncode == 1
    assert done.stderr.startswith("error: ")
    assert f"Run: {python} -m pip install '{wheel}[{extra}]'" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("code", "extra"),
    [
        ("newsreel.spark", "spark"),
        ("next(newsreel.connect().subscribe('table=rides').arrow())", "arrow"),
        ("newsreel.connect().publisher('table=rides').publish_batch(None)", "arrow"),
        ("newsreel.consumer.SQLite()", "consumer"),
        ("newsreel.consumer.Postgres()", "consumer"),
    ],
)
def test_python_code_names_the_extra_that_it_lacks(run, code, extra):
    catch = "except newsreel.MissingExtraError as error: print(error.extra)"
    done = run("-c", f"import newsreel\ntry: {code}\n{catch}")
    assert done.stdout == f"{extra}\n", done.stderr


def test_every_part_names_an_extra_that_brings_its_modules():
    def closure(name, extra):
        for needed in map(Requirement, importlib.metadata.requires(name) or ()):
            if needed.marker and needed.marker.evaluate({"extra": extra}):
                yield importlib.metadata.distribution(needed.name).name
                for more in needed.extras:
                    yield from closure(needed.name, more)

    owners = importlib.metadata.packages_distributions()
    for part in (each for each in vars(extras).values() if isinstance(each, extras.Part)):
        brought = set(closure("newsreel", part.extra))
        assert all(brought & set(owners[module]) for module in part.modules), part


@pytest.mark.parametrize(
    ("origin", "target"),
    [
        ({"url": "file:///", "dir_info": {}}, "'/[spark]'"),
        ({"url": "file:///", "dir_info": {"editable": True}}, "--editable '/[spark]'"),
        (
            {"url": "https://git.example/n.git", "vcs_info": {"vcs": "git", "commit_id": "ab12"}},
            "'newsreel[spark] @ git+https://git.example/n.git@ab12'",
        ),
        ({"url": "https://n.example/n.whl"}, "'newsreel[spark] @ https://n.example/n.whl'"),
        ({"url": "file:///gone.whl"}, "'.[spark]' (in a clone of newsreel)"),
        ({}, "'.[spark]' (in a clone of newsreel)"),
    ],
)
def test_the_command_names_where_this_copy_came_from(tmp_path, origin, target):
    (tmp_path / "direct_url.json").write_text(json.dumps(origin))
    command = extras.install_command("spark", importlib.metadata.PathDistribution(tmp_path))
    assert command == f"{shlex.quote(sys.executable)} -m pip install {target}"
