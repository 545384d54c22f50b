"""Row counts and lags, in records and seconds."""

import time

from newsreel.client.counts import Lag, count_records, lag_at
from newsreel.client.journals import JournalClient
from newsreel.formats import uuids
from newsreel.formats.json.rows import JsonFraming
from tests.support.journals import make_journal

FRAMING = JsonFraming()


def rows(producer, count):
    return b"".join(FRAMING.encode({}, producer.next(uuids.CONTINUE_TXN)) for _ in range(count))


def ack(producer):
    return FRAMING.acknowledgement(producer.next(uuids.ACK_TXN))


async def test_only_committed_records_that_can_be_read_count(newsreel_broker):
    async with JournalClient(newsreel_broker.url) as client:
        name, cut, later = await make_journal(client), uuids.Producer(), uuids.Producer()

        async def count():
            return await count_records(client, [await client.journal(name)])

        assert await count() == 0
        ends = []
        for data in (b"{}\n" + rows(cut, 2), rows(cut, 200) + b"{}\n" + rows(later, 3) + ack(cut)):
            ends.append((await client.append(name, data)).end)
            await client.flush(name)
        assert await count() == 204
        began = time.time()
        head = (await client.append(name, b"{}\n" + ack(later))).end
        lag = await lag_at(client, await client.journal(name), ends[1], head)
        assert lag[:2] == (head - ends[1], 4)
        assert 0 < lag.seconds <= time.time() - began
        assert await lag_at(client, await client.journal(name), head, head) == Lag()

        # The second file stays for one transaction, and has only the end of the other.
        assert [file.end for file in await client.prune(name, end=ends[1])] == ends[:1]
        assert await count() == 5


def test_a_lag_is_told_in_records_time_and_bytes():
    both = Lag.of_all([Lag(1000, 1, 61.2), Lag(24, 1200, 3.0)])
    assert str(both) == "1,201 records, 1m1s, 1.0 KiB"
    assert str(Lag.of_all([Lag(1000, 1, 61.2), Lag(24, None, None)])) == "1.0 KiB"
    assert str(Lag.of_all([])) == "0 records"
