import pytest

from tests.harness.chaos.groups import Ledger


def _commit_after_another_took_over(ledger, refused):
    ledger.handed("one", "rows")
    ledger.handed("two", "rows")
    ledger.end_commit("one", ledger.begin_commit("one"), refused)


@pytest.mark.parametrize(
    ("events", "rules"),
    [
        (lambda ledger: (ledger.listed("rows", 1), ledger.check_all_came(1)), []),
        (lambda ledger: _commit_after_another_took_over(ledger, ["rows"]), []),
        (lambda ledger: _commit_after_another_took_over(ledger, []), ["deposed commit"]),
        (lambda ledger: (ledger.listed("rows", 1), ledger.listed("rows", 0)), ["progress fell"]),
        (lambda ledger: ledger.handled("rows", 1, -1), ["rolled-back row"]),
        (lambda ledger: ledger.listed("rows", 2), ["record skipped"]),
        (lambda ledger: ledger.check_all_came(2), ["record skipped"]),
    ],
)
def test_each_broken_promise_is_named(events, rules):
    ledger = Ledger(violations := [])
    ledger.handled("rows", 0, 0)
    events(ledger)
    assert [one.rule for one in violations] == [f"group: {rule}" for rule in rules]
