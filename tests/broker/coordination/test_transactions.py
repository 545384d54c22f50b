from newsreel.broker.coordination import transactions
from newsreel.broker.coordination.transactions import Decided, Finished, Key, Transactions
from newsreel.model.transactions import Part


def decided(id, at=0.0, key=None, size=1):
    return Decided(id, at, [Part("rides", size)], b"x", key=key and Key(key, id, at, b"", id))


def test_a_key_holds_for_a_day_and_against_other_transactions_only():
    machine = Transactions()
    machine.apply(decided(b"first", key=b"k"))
    machine.apply(Finished(b"first"))
    assert machine.rival_of(decided(b"first", key=b"k")) is None
    assert machine.rival_of(decided(b"second", 86399, b"k")).answer == b"first"
    assert machine.rival_of(decided(b"second", 86400, b"k")) is None


def test_a_snapshot_has_the_unfinished_and_the_newest_keys(monkeypatch):
    monkeypatch.setattr(transactions, "MAX_KEYS", 2)
    machine, copy = Transactions(), Transactions()
    for id in (b"a", b"b", b"c"):
        machine.apply(decided(id, key=id))
    machine.apply(Finished(b"b"))
    machine.apply(Finished(b"lost"))
    for entry in machine.snapshot():
        copy.apply(entry)
    assert list(copy.unfinished) == [b"a", b"c"]
    assert [bool(copy.holder_of(key, 0)) for key in (b"a", b"b", b"c")] == [False, True, True]


def test_room_comes_back_as_transactions_finish():
    machine = Transactions()
    for _ in range(2):
        machine.apply(decided(b"large", size=transactions.MAX_UNFINISHED_BYTES))
    assert (machine.is_full, machine.has_duties) == (True, True)
    machine.apply(Finished(b"large"))
    assert (machine.is_full, machine.has_duties) == (False, False)
