import pytest

from tests.harness.chaos.transactions import ROWS, Transaction, check_transactions

WHOLE = [(0, row) for row in range(ROWS)]


@pytest.mark.parametrize(
    ("shows", "rows", "expected"),
    [
        (True, WHOLE, []),
        (None, WHOLE, []),
        (None, [], []),
        (None, WHOLE[1:], ["torn transaction"]),
        (True, WHOLE * 2, ["torn transaction"]),
        (True, [], ["commit lost"]),
        (False, WHOLE, ["rollback shows"]),
    ],
)
def test_the_check_names_what_is_wrong(shows, rows, expected):
    assert [one.rule for one in check_transactions([Transaction(shows)], rows)] == expected
