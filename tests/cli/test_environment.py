import collections
import json
import os

import pytest

from newsreel import JournalSpec
from newsreel.cli.app import _build
from newsreel.cli.common.environment import options_of


@pytest.fixture(scope="module")
def options():
    return list(options_of(_build("")))


def test_every_flag_has_a_variable_that_its_help_names(options):
    assert len(options) > 100
    context = _build("serve").make_context("newsreel", [], resilient_parsing=True)
    for words, option in options:
        assert "[env var: NEWSREEL_" in option.get_help_record(context)[1], (words, option.opts)


def test_a_variable_is_shared_only_by_flags_of_one_name(options):
    flags = collections.defaultdict(set)
    for _, option in options:
        flags[option.envvar].add(max(option.opts, key=len))
    assert {name: found for name, found in flags.items() if name and len(found) > 1} == {}


def test_a_variable_sets_its_own_command_s_flag_and_says_so(cli, client, unique):
    client.apply(JournalSpec(f"{unique}/one"), JournalSpec(f"{unique}/two"))
    cli.env["NEWSREEL_JOURNALS_LIST_OUTPUT"] = "json"
    cli.env["NEWSREEL_JOURNALS_LIST_SELECTOR"] = f"name={unique}/one"
    out, err = cli.run("journals", "list")
    assert json.loads(out)["name"] == f"{unique}/one"
    assert "Taking --selector from NEWSREEL_JOURNALS_LIST_SELECTOR." in err

    out, err = cli.run("journals", "list", "-l", f"name={unique}/two")
    assert json.loads(out)["name"] == f"{unique}/two"
    assert "--selector" not in err
    assert cli("brokers", "list").startswith("ID ")


def test_a_variable_destroys_nothing_unless_its_command_is_confirmed(cli, client, unique):
    client.apply(JournalSpec(f"{unique}/one"))
    cli.env["NEWSREEL_JOURNALS_DELETE_YES"] = "1"
    delete = ("journals", "delete", "-l", f"prefix={unique}/")
    refusal = cli.fails(*delete, status=2, env={"NEWSREEL_CONFIRM": "journals prune"})
    assert "NEWSREEL_CONFIRM='journals delete'" in refusal
    assert client.journals(f"prefix={unique}/")
    cli(*delete, env={"NEWSREEL_CONFIRM": "journals delete"})
    assert not client.journals(f"prefix={unique}/")


def parsed(*words):
    command = _build(words[0]).commands[words[0]]
    return command.make_context(words[0], list(words[1:])).params


def test_a_repeatable_flag_s_variable_is_split_as_a_shell_would(monkeypatch):
    monkeypatch.setenv("NEWSREEL_SQL_CONF", "spark.a=1 'spark.b=two words'")
    assert list(parsed("sql", "SELECT 1")["conf"]) == ["spark.a=1", "spark.b=two words"]
    monkeypatch.setenv("NEWSREEL_SQL_CONF", "b='open")
    with pytest.raises(Exception, match="Quote its values"):
        parsed("sql", "SELECT 1")


def test_a_command_s_own_variable_wins_over_a_shared_one(monkeypatch):
    monkeypatch.setenv("NEWSREEL_ZONE", "shared")
    assert parsed("serve")["zone"] == "shared"
    monkeypatch.setenv("NEWSREEL_SERVE_ZONE", "own")
    assert parsed("serve")["zone"] == "own"
    assert parsed("serve", "--zone", "typed")["zone"] == "typed"


def test_variables_change_no_help_and_stay_in_the_environment(alone, monkeypatch):
    variables = {"NEWSREEL_ZONE": "shared", "NEWSREEL_SERVE_LEASE": "9s"}
    assert alone("serve", "--help", env=variables) == alone("serve", "--help")
    monkeypatch.setenv("NEWSREEL_ZONE", "shared")
    parsed("serve")
    assert os.environ["NEWSREEL_ZONE"] == "shared"
