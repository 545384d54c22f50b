"""What counts as done, and where a group starts."""

import asyncio
import contextlib
import datetime
import gc
import json
import signal
import threading
import time

import pytest

import newsreel
from newsreel.formats import uuids
from newsreel.testing import eventually, wait_until


def test_a_group_resumes_where_it_left_off_and_another_does_not(make_rows):
    rows = make_rows(3)
    first = rows.add(50)
    assert rows.rest() == first
    assert rows.rest() == []
    later = rows.add(5)
    assert rows.rest() == later
    assert rows.rest(group=f"other-{rows.name}") == first + later


def _fail_inside(subscription):
    with pytest.raises(KeyError), subscription:
        raise KeyError


def _close_while_failing(subscription):
    try:
        raise KeyError
    except KeyError:
        subscription.close()


@pytest.mark.parametrize(
    ("end", "resumes_at"),
    [
        (lambda subscription: subscription.close(), 3),
        (lambda subscription: subscription.__exit__(None, None, None), 3),
        (_fail_inside, 2),
        (_close_while_failing, 2),
        (lambda subscription: None, 2),
    ],
    ids=["close", "with", "exception", "finally", "garbage"],
)
def test_the_message_in_hand_is_done_only_after_a_clean_close(make_rows, end, resumes_at, caplog):
    rows = make_rows()
    rows.add(5)
    subscription = rows.subscribe(lease_seconds=300)
    assert [next(subscription).number for _ in range(3)] == [0, 1, 2]
    end(subscription)
    del subscription
    gc.collect()
    wait_until(lambda: not rows.status().members)
    assert rows.rest() == list(range(resumes_at, 5))
    assert "has lost" not in caplog.text


def test_a_client_that_closes_leaves_its_groups(make_rows, newsreel_broker):
    rows = make_rows()
    rows.add(5)
    with newsreel.connect(newsreel_broker.url) as client:
        subscription = client.subscribe(rows.selector, group=rows.group)
        next(subscription), next(subscription)
    assert rows.status().members == []
    with pytest.raises(newsreel.ClosedError):
        next(subscription)
    subscription.close()
    assert rows.rest() == [1, 2, 3, 4]


def _close_from_a_thread(subscription):
    closer = threading.Thread(target=subscription.close)
    closer.start()
    closer.join()


def _close_from_a_signal(subscription):
    before = signal.signal(signal.SIGUSR1, lambda *_: subscription.close())
    signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("close", [_close_from_a_thread, _close_from_a_signal])
def test_a_close_from_elsewhere_waits_for_the_message_in_hand(make_rows, close):
    rows = make_rows()
    rows.add(5)
    subscription = rows.subscribe()
    next(subscription)
    close(subscription)
    assert rows.status().lag_records == 5
    assert list(subscription) == []
    assert rows.rest() == [1, 2, 3, 4]


def test_the_message_of_a_thread_that_has_ended_comes_again(make_rows):
    rows = make_rows()
    rows.add(3)
    with rows.subscribe() as subscription:
        worker = threading.Thread(target=lambda: (next(subscription), next(subscription)))
        worker.start()
        worker.join()
    assert rows.rest() == [1, 2]


@pytest.mark.parametrize(
    ("fate", "rest"),
    [
        ("returns", [1]),
        ("raises", [0, 1]),
        ("is cancelled", [0, 1]),
        ("is cancelled later", [0, 1]),
        ("returns later", [1]),
        ("asks again", [1]),
    ],
)
async def test_the_message_of_another_task_is_done_only_if_that_says_so(
    make_rows, newsreel_broker, fate, rest
):
    rows, has_one, go_on = make_rows(), asyncio.Event(), asyncio.Event()
    rows.add(2)

    async def work():
        async for _ in subscription:
            has_one.set()
            await go_on.wait()
            if fate == "raises":
                raise KeyError
            if fate.startswith("returns"):
                return

    async with newsreel.aio.connect(newsreel_broker.url) as client:
        async with client.subscribe(rows.selector, group=rows.group) as subscription:
            worker = asyncio.create_task(work())
            await has_one.wait()
            if fate in ("returns", "raises", "is cancelled"):
                worker.cancel() if fate == "is cancelled" else go_on.set()
                await asyncio.wait([worker])
        worker.cancel() if fate == "is cancelled later" else go_on.set()
        await asyncio.wait([worker])
        await eventually(lambda: not rows.status().members)
    assert rows.rest() == rest


async def test_a_backlog_whose_work_never_awaits_keeps_its_lease(make_rows, newsreel_broker):
    rows, seen = make_rows(), []
    ids = rows.add(30)
    options = {"group": rows.group, "follow": False, "lease_seconds": 2}
    async with newsreel.aio.connect(newsreel_broker.url) as client:
        async for message in client.subscribe(rows.selector, **options):
            assert message.number not in seen
            seen.append(message.number)
            time.sleep(0.08)
    assert seen == ids


@pytest.mark.parametrize("way", ["batches", "poll", "arrow"])
def test_a_batch_is_done_when_the_next_is_asked_for(make_rows, way):
    rows = make_rows()
    rows.add(5)
    subscription = rows.subscribe()
    batches = (
        iter(lambda: subscription.poll(30), []) if way == "poll" else getattr(subscription, way)()
    )
    assert len(next(batches)) == 5
    later = rows.add(1)
    assert len(next(batches)) == 1
    wait_until(lambda: rows.status().lag_records == 1)
    _fail_inside(subscription)
    assert rows.rest() == later


def test_without_auto_commit_only_commit_counts(make_rows):
    rows = make_rows()
    rows.add(5)
    with rows.subscribe(auto_commit=False, follow=False) as subscription:
        next(subscription), next(subscription)
        subscription.commit()
        assert rows.status().partitions[0].number == 2
        assert len(list(subscription)) == 3
    with pytest.raises(newsreel.ClosedError, match="Commit before"):
        subscription.commit()
    with rows.subscribe(auto_commit=False, follow=False) as subscription:
        assert [one.number for one in subscription] == [2, 3, 4]
        subscription.commit()
    assert rows.rest() == []


def test_a_group_resumes_inside_a_transaction(make_rows, client):
    rows = make_rows()
    with client.publisher(rows.selector) as publisher:
        with contextlib.suppress(KeyError), publisher.transaction():
            publisher.publish({"id": -1})
            raise KeyError
        with publisher.transaction():
            for id in range(5):
                publisher.publish({"id": id})
    with rows.subscribe() as subscription:
        next(subscription), next(subscription)
    assert rows.status().lag_records == 3
    assert rows.rest() == [2, 3, 4]


def test_head_is_fixed_at_first_and_later_partitions_are_read_whole(make_rows, client):
    rows = make_rows(2)
    rows.add(20)
    rows.subscribe(start="head").close()
    later = rows.add(20)
    client.alter_table(rows.name, partitions=4)
    later += rows.add(20)
    assert (rows.status().lag_records, len(rows.status().partitions)) == (40, 4)
    assert rows.rest(selector=f"prefix={rows.name}/", start="head") == later


def test_lag_and_rewinds_cover_just_what_the_groups_selectors_choose(make_rows, client):
    rows = make_rows()
    first, second = (f"{rows.name}-raw/{part}" for part in "ab")
    client.apply(newsreel.JournalSpec(first))
    rows.subscribe(selector=f"name={rows.journals[0]}").close()
    rows.subscribe(selector=f"prefix={rows.name}-raw/").close()
    client.alter_table(rows.name, partitions=2)
    client.apply(newsreel.JournalSpec(second))
    client.append(second, b'{"id": 0}\n')
    lags = {one.journal: one.lag_records for one in rows.status().partitions}
    assert lags == {rows.journals[0]: 0, first: 0, second: 1}
    assert client.rewind_group(rows.group, to="head") == lags
    assert rows.rest(selector=f"prefix={rows.name}-raw/") == []


def test_other_starts_are_exact(make_rows):
    rows = make_rows()
    rows.add(5)
    between = datetime.datetime.now(datetime.UTC)
    later = rows.add(3)
    for start in (between, newsreel.Last(3), newsreel.Numbers(5)):
        assert rows.rest(group=f"{rows.group}-{type(start).__name__}", start=start) == later
    with pytest.raises(newsreel.InvalidInputError, match="yet to come"):
        rows.subscribe(start=between + datetime.timedelta(days=1))
    with pytest.raises(newsreel.GroupNotFoundError):
        rows.status()


def _frame(producer, flags, **fields):
    return json.dumps({"_uuid": uuids.to_text(producer.next(flags)), **fields}).encode() + b"\n"


def test_a_start_within_a_transaction_leaves_it_out_also_after_a_restart(make_rows, client):
    rows, producer = make_rows(), uuids.Producer()
    one, other = names = [f"{rows.name}-raw/{part}" for part in "ab"]
    client.apply(*map(newsreel.JournalSpec, names))
    for name in names:
        client.append(name, _frame(producer, uuids.CONTINUE_TXN, id=-1))
    client.append(other, _frame(producer, uuids.ACK_TXN))
    start = datetime.datetime.now(datetime.UTC)
    client.append(one, b'{"id": 0}\n' + _frame(producer, uuids.ACK_TXN) + b'{"id": 1}\n')
    selector = f"prefix={rows.name}-raw/"
    with rows.subscribe(selector=selector, start=start) as subscription:
        assert next(subscription).value == {"id": 0}
    assert rows.rest(selector=selector) == [1]
    assert rows.status().lag_records == 0


def test_a_table_that_is_made_again_is_read_from_its_beginning(make_rows, client):
    rows = make_rows(2)
    rows.add(20)
    running = rows.subscribe(group=f"running-{rows.name}")
    assert len([next(running) for _ in range(20)]) == 20
    with rows.subscribe() as subscription:
        next(subscription)
    client.delete_table(rows.name)
    rows.make(2)
    later = rows.add(6)
    assert (rows.status().lag_records, rows.status().partitions[0].problem) == (6, "")
    assert rows.rest(start="head") == later
    with running:
        assert sorted(next(running).value["id"] for _ in later) == later


def test_progress_behind_retention_is_a_gap(make_rows, client):
    rows = make_rows()
    rows.subscribe().close()
    rows.add(5)
    client.flush(journal := rows.journals[0])
    client.prune(journal, end=client.head(journal).offset)
    later = rows.add(2)
    (partition,) = rows.status().partitions
    assert ("0 to 4 are gone" in partition.problem, partition.lag_records) == (True, 2)
    with pytest.raises(newsreel.GapError), rows.subscribe() as subscription:
        next(subscription)
    assert rows.rest(skip_gaps=True) == later
    assert rows.rest() == []


def test_a_bad_record_stops_the_group_until_it_is_skipped(client, make_rows):
    rows = make_rows()
    client.apply(newsreel.JournalSpec(name := f"{rows.name}-raw"))
    client.append(name, b'{"id": 0}\nnot json\n{"id": 2}\nnor this\n')
    with (
        pytest.raises(newsreel.BadRecordError),
        rows.subscribe(selector=f"name={name}") as messages,
    ):
        list(messages)
    assert rows.rest(selector=f"name={name}", bad_records="skip") == [2]
    assert rows.status().lag_records == 0


async def test_asyncio_members_commit_and_lose_nothing_when_cancelled(make_rows, newsreel_broker):
    rows = make_rows(2)
    ids, seen = rows.add(20), []
    async with newsreel.aio.connect(newsreel_broker.url) as client:

        async def work():
            async with client.subscribe(rows.selector, group=rows.group) as subscription:
                async for message in subscription:
                    if len(seen) == 5:
                        asyncio.current_task().cancel()
                        await asyncio.sleep(30)
                    seen.append(message.value["id"])

        await asyncio.wait([asyncio.create_task(work())])
        assert (await client.group(rows.group)).lag_records == 15
        subscription = client.subscribe(rows.selector, group=rows.group, follow=False)
        seen.append((await anext(subscription)).value["id"])
        await subscription.commit()
        assert (await client.group(rows.group)).lag_records == 14
        async for batch in subscription.batches():
            seen += [one.value["id"] for one in batch]
        assert sorted(seen) == ids
        await client.rewind_group(rows.group, to="beginning")
        subscription = client.subscribe(rows.selector, group=rows.group, follow=False)
        assert sum([len(batch) async for batch in subscription.arrow()]) == 20
        await client.delete_group(rows.group)
        assert rows.group not in [one.name for one in await client.groups()]


async def test_a_member_that_is_closed_while_it_joins_is_not_left_behind(
    make_rows, newsreel_broker
):
    rows = make_rows()
    assert rows.rest() == []
    async with newsreel.aio.connect(newsreel_broker.url) as client:
        for turns in range(0, 60, 4):
            subscription = client.subscribe(rows.selector, group=rows.group, lease_seconds=300)
            reading = asyncio.create_task(anext(subscription, None))
            for _ in range(turns):
                await asyncio.sleep(0.0001)
            await subscription.close()
            assert await reading is None
            assert (await client.group(rows.group)).members == []


def test_misuse_is_refused(make_rows, client, newsreel_broker):
    rows = make_rows()
    for options in (
        {"group": ""},
        {"group": "a b"},
        {"lease_seconds": 0},
        {"max_idle_seconds": 0},
        {"auto_commit": "false"},
    ):
        with pytest.raises(newsreel.InvalidInputError):
            rows.subscribe(**options)
    with pytest.raises(newsreel.InvalidInputError, match="for groups"):
        client.subscribe(rows.selector, auto_commit=False)
    with pytest.raises(newsreel.InvalidInputError, match="only a group"):
        client.subscribe(rows.selector).commit()
    with rows.subscribe() as subscription, pytest.raises(newsreel.InvalidInputError):
        subscription.position()
    with newsreel.connect(newsreel_broker.store.as_uri()) as bucket:
        for use in (bucket.groups, lambda: bucket.subscribe(rows.selector, group="any")):
            with pytest.raises(newsreel.InvalidInputError, match="need brokers"):
                use()
