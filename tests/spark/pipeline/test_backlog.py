"""When the times that a query has read move its watermark. None of this needs Spark."""

import random

import pytest

from newsreel.spark.pipeline.running.backlog import Backlog
from newsreel.spark.source.offsets import StreamOffset
from tests.spark.support import Stream, alter_table, lines, make_table
from tests.support.journals import append_unchecked


@pytest.mark.parametrize("seed", range(20))
def test_a_time_counts_once_all_input_of_its_moment_is_read_even_if_more_keeps_coming(seed):
    chance, backlog = random.Random(seed), Backlog()
    heads, offsets, heads_at, counts = {"a": 30, "b": 10}, {"a": 0, "b": 0}, {}, [-1]
    for batch in range(200):
        for name in heads:
            heads[name] += chance.randint(1, 5)
            offsets[name] = min(heads[name] - 1, offsets[name] + chance.randint(1, 6))
        heads_at[batch] = dict(heads)
        released = backlog.released({0: batch}, offsets, is_partial=True, heads=heads.copy)
        counts.append(released.get(0, -1))
        assert all(offsets[name] >= head for name, head in heads_at.get(counts[-1], {}).items())
    assert counts == sorted(counts)
    assert counts[-1] > 150
    assert backlog.released({0: 200}, heads, is_partial=False, heads=heads.copy) == {0: 200}


def test_a_batch_is_partial_at_its_limit_and_at_a_cut_but_not_at_half_a_record(client, name):
    def are_partial(**options):
        stream = Stream(client, name, **options)
        return [StreamOffset.load(stream.offset).is_partial for _ in iter(stream.next_batch, None)]

    [journal] = make_table(client, name)
    client.append(journal, lines([1, 2]))
    assert are_partial(maxBytesPerTrigger=9) == [True, False]
    added = alter_table(client, name, partitions=2)[1]
    client.append(added, lines([3]))
    append_unchecked(client, added, b'{"id":')
    assert are_partial() == [True, False]
