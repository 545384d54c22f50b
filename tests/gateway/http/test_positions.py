import random

import pytest

from newsreel.gateway.http.server import MAX_LINE_BYTES
from newsreel.gateway.http.tables.positions import TablePosition
from newsreel.model.errors import InvalidInputError, NewerFormatError
from newsreel.tables.names import MAX_PARTITIONS, journal_name

ID = "0123456789abcdef01234567"


def text_of(numbers):
    position = TablePosition(ID)
    position.move_all(numbers)
    return bytes(position).decode()


@pytest.mark.parametrize("seed", range(20))
def test_each_partition_keeps_its_number_whichever_others_come_and_go(seed):
    chance = random.Random(seed)
    names = [f"t/part={n:03}" for n in range(6)] + ["t/part=1", "t/part=01", "t/a", "t/b", "7"]
    position, numbers = TablePosition(ID, since=seed), {}
    for _ in range(30):
        name = chance.choice(names[: chance.randint(1, len(names))])
        numbers[name] = chance.getrandbits(chance.randint(0, 63))
        position.move(name, numbers[name])
        parsed = TablePosition.parse(bytes(position).decode())
        listed = chance.sample(names, 7)
        assert parsed.numbers(listed) == {one: numbers[one] for one in listed if one in numbers}
        assert (parsed.table_id, parsed.since) == (ID, seed)


def test_the_stated_sizes_hold():
    names = [journal_name("rides", n) for n in range(MAX_PARTITIONS)]
    assert len(text_of(dict.fromkeys(names, 4_000_000_000))) <= 40 + 9 * len(names)
    apart = dict.fromkeys((f"{name}/x" for name in names), 2**63 - 1)
    assert len(text_of(apart)) < MAX_LINE_BYTES - 1000


def test_what_is_no_position_is_refused():
    good = text_of({"t/part=000": 5})
    for text in ("", "7", good + ".", good.replace("_", " "), good.rpartition(".")[0]):
        with pytest.raises(InvalidInputError, match="not a position"):
            TablePosition.parse(text)
    with pytest.raises(NewerFormatError):
        TablePosition.parse("2" + good[1:])
