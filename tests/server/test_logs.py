import datetime
import json
import subprocess
import sys

from newsreel.testing import BrokerProcess
from tests.support.site import HOSTILE, SPELT_OUT, newsreel_command

NOISY = """
import logging, sys, threading, warnings
from newsreel.server.logs import LogFormat, LogLevel, start_logging
start_logging(LogLevel.DEBUG, LogFormat(sys.argv[1]))
logging.getLogger("botocore.auth").debug("Signature: secret")
logging.getLogger("app").debug("%s", sys.argv[2], extra={"shard": "a", "level": 1, "odd": {1}})
warnings.warn("careful")
thread = threading.Thread(target=lambda: 1 / 0)
thread.start()
thread.join()
raise ValueError(sys.argv[2])
"""


def noisy_log(format):
    command = [sys.executable, "-c", NOISY, format, f"{HOSTILE}\nforged"]
    return subprocess.run(command, capture_output=True, text=True).stderr


def test_warnings_and_crashes_are_json_too_and_libraries_keep_their_secrets():
    event, warning, thread, crash = map(json.loads, noisy_log("json").splitlines())
    assert datetime.datetime.fromisoformat(event.pop("time")).tzinfo == datetime.UTC
    expected = {"level": "debug", "logger": "app", "msg": f"{HOSTILE}\nforged"}
    assert event == expected | {"shard": "a", "odd": "{1}"}
    assert "careful" in warning["msg"]
    assert "ZeroDivisionError" in thread["error"]
    assert crash["error"].endswith("\nforged")


def test_text_can_neither_forge_an_event_nor_act_on_a_terminal():
    lines = noisy_log("text").splitlines()
    assert lines[0].endswith(f" DEBUG app: {SPELT_OUT}")
    assert lines[1] == lines[-1] == "    forged"
    assert len([line for line in lines if not line.startswith(" ")]) == 4
    assert all(line.isprintable() for line in lines)


def test_a_broker_s_log_is_json_from_its_first_line_to_its_last(tmp_path):
    with BrokerProcess(tmp_path / "broker", env={"NEWSREEL_LOG_FORMAT": "json"}) as broker:
        second = newsreel_command(
            "serve", f"--listen={broker.listen}", f"--data={tmp_path}/other", "--log-format=json"
        )
        assert broker.terminate() == 0
    assert broker.url in [json.loads(line).get("url") for line in broker.output().splitlines()]
    failure = json.loads(second.stderr)
    assert (second.returncode, failure["level"], "in use" in failure["msg"]) == (1, "error", True)


def test_a_consumer_s_log_is_json(site):
    events = [json.loads(line) for line in site.consumer.output().splitlines()]
    assert site.consumer.url in [event.get("url") for event in events]
    assert any("RuntimeError" in json.dumps(event) for event in events)
