import pytest

from newsreel.broker.replication.core.pacing import Pacing
from newsreel.model.errors import StoreError
from newsreel.model.spec import FragmentSpec, JournalSpec

DOWN = StoreError("the bucket answers 503")


def test_a_rate_is_kept_on_average_after_one_second_of_burst():
    pacing = Pacing(JournalSpec("a/rate", max_append_rate=1000), None)
    now = 50.0
    for _ in range(101):
        now += max(0, pacing.delay(now, 0, None))
        pacing.took(now, 100)
    assert now == pytest.approx(59)


def test_a_failing_store_slows_appends_and_then_refuses_them():
    pacing = Pacing(JournalSpec("a/store"), 1000)
    pacing.took(1.0, 10)
    assert pacing.delay(1.0, 400, DOWN) <= 0
    assert pacing.delay(1.0, 600, None) <= 0
    assert pacing.delay(1.0, 600, DOWN) > 0
    with pytest.raises(StoreError, match="503"):
        pacing.delay(1.0, 1000, DOWN)


def test_a_slow_store_holds_appends_and_then_asks_for_a_retry():
    pacing = Pacing(JournalSpec("a/store"), 1000)
    wait = pacing.delay(1.0, 1000, None)
    with pytest.raises(StoreError, match="too slow") as refused:
        pacing.delay(1.0 + wait, 1000, None)
    assert refused.value.transient


def test_journals_on_one_interval_end_together_but_upload_apart():
    fragment = FragmentSpec(flush_interval="1h")
    pacings = [Pacing(JournalSpec(f"a/{n:04}", fragment=fragment), None) for n in range(2000)]
    assert {pacing.interval_end(3601 + n) for n, pacing in enumerate(pacings)} == {7200}
    per_second = [int(pacing.flush_spread()) for pacing in pacings]
    assert max(per_second.count(second) for second in set(per_second)) < 2000 / 15
