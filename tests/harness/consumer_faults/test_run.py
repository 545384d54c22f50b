import pytest

from tests.harness.consumer_faults.applications import add_event
from tests.harness.consumer_faults.run import FAULTS, Run, compare


@pytest.mark.timeout(900)
@pytest.mark.long
def test_chained_consumers_give_each_result_once_through_every_fault(tmp_path):
    run = Run(tmp_path, ["RocksDB", "Postgres"], messages=20_000, seed=1, rounds=1)
    run.perform()
    assert sorted(run.landed) == sorted(FAULTS)


def test_the_check_finds_each_kind_of_wrong_result():
    inputs = [{"id": id, "key": "k", "amount": id + 1} for id in range(2)]
    state, one = add_event(0, inputs[0])
    state, two = add_event(state, inputs[1])
    compare("It", inputs, [two, one], {"k": state})
    for outputs, final, why in [
        ([one, two, two], {"k": state}, "twice"),
        ([one], {"k": state}, "never published"),
        ([one, add_event(0, inputs[1])[1]], {"k": state}, ", not "),
        ([one, two], {}, "wrong state"),
    ]:
        with pytest.raises(AssertionError, match=why):
            compare("It", inputs, outputs, final)
