import decimal
import signal
import socket
import urllib.request

import psutil
import pytest

from newsreel.cli.app import _with_shared_options_last
from newsreel.cli.common.output import print_json, print_table


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--broker U journals list -l x", "journals list --broker U -l x"),
        ("journals --data=D read a/bc", "journals read --data=D a/bc"),
        ("--data journals serve", "serve --data journals"),
        ("sql -- --data", "sql -- --data"),
        ("--help", "--help"),
    ],
)
def test_shared_options_work_before_the_command_too(typed, meant):
    assert _with_shared_options_last(typed.split()) == meant.split()


def test_help_lists_every_command_and_loads_no_engine(alone):
    shown, imports = alone.run("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    for command in ("ingest", "sql", "run", "serve", "journals", "tables", "brokers"):
        assert f"\n  {command} ".encode() in shown
    loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"pyspark", "pyarrow", "numpy", "aiohttp", "uvloop"}


INTERRUPT_AT_IMPORT = """
import os, signal, sys

def interrupt(event, arguments):
    if event == "import" and arguments[0] == os.environ["INTERRUPT_AT"]:
        signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(interrupt)
"""


@pytest.mark.parametrize("module", ["msgspec", "datetime", "typer", "newsreel.blocking"])
def test_ctrl_c_during_an_import_is_quiet(alone, module):
    (alone.cwd / "sitecustomize.py").write_text(INTERRUPT_AT_IMPORT)
    env = {"PYTHONPATH": str(alone.cwd), "INTERRUPT_AT": module}
    assert alone.fails("journals", "list", env=env, status=130) == ""


def test_tables_align_and_keep_text_as_text(capsys):
    print_table(("NAME", "N"), [("東京", 5), ("[red]\x1b[0m\n", decimal.Decimal("12.5"))])
    assert capsys.readouterr().out.splitlines() == [
        "NAME               N",
        "東京               5",
        "[red]\\x1b[0m\\n  12.5",
    ]


def test_json_escapes_what_a_terminal_would_act_on(capsys):
    print_json({"å": "\x1b\x9b\u202e"})
    assert capsys.readouterr().out == '{"å":"\\u001b\\u009b\\u202e"}\n'


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_serve_is_small_answers_ready_and_stops_on_a_signal(alone, stop):
    serve = alone.start("serve", "--listen=127.0.0.1:0", env={"NEWSREEL_LOG_LEVEL": "warning"})
    url = serve.stderr.readline().split()[-1].decode()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{url}/debug/ready") as response:
        assert response.status == 200
    assert psutil.Process(serve.pid).memory_info().rss < 80e6
    serve.send_signal(stop)
    assert (serve.communicate(timeout=60), serve.returncode) == ((b"", b""), 0)


def test_serve_names_a_port_in_use(alone):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        message = alone.fails("serve", "--listen", f"127.0.0.1:{port}")
    assert str(port) in message
    assert "in use" in message
