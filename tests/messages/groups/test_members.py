"""Several members of one group."""

import concurrent.futures
import contextlib
import signal
import subprocess
import sys
import time

import pytest

import newsreel
from newsreel.testing import Cluster, wait_until

HOLDER = """
import sys, newsreel
url, selector, group = sys.argv[1:]
with newsreel.connect(url) as client:
    with client.subscribe(selector, group=group, lease_seconds=1) as subscription:
        next(subscription)
        subscription.commit()
        print(next(subscription).number, flush=True)
        input()
        try:
            subscription.commit()
        except newsreel.PartitionsLostError as error:
            print(*error.journals, flush=True)
        print(next(subscription).number, flush=True)
"""


def owners(rows):
    return [one.member for one in rows.status().partitions]


def gather(subscriptions, into, count):
    """Poll each in turn, until there are so many messages."""

    def poll():
        for subscription in subscriptions:
            into.extend(subscription.poll(0.01))
        return len(into) >= count

    wait_until(poll)


@contextlib.contextmanager
def holder(url, rows):
    command = [sys.executable, "-c", HOLDER, url, rows.selector, rows.group]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            assert process.stdout.readline() == "1\n"
            yield process
        finally:
            process.kill()


def test_members_that_come_and_go_repeat_nothing_and_keep_each_keys_order(make_rows, client):
    rows, seen = make_rows(3), []
    rows.add(200)
    first = rows.subscribe()
    seen += [next(first) for _ in range(30)]
    second = rows.subscribe()
    wait_until(lambda: seen.extend(first.poll(0.01)) or len(set(owners(rows)) - {None}) == 2)
    rows.add(200)
    client.alter_table(rows.name, partitions=5)
    rows.add(200)
    gather([second, first], seen, 500)
    first.close()
    rows.add(50)
    gather([second], seen, rows.count)
    second.close()
    for key in range(16):
        ids = [one.value["id"] for one in seen if one.value["key"] == key]
        assert ids == list(range(key, rows.count, 16))
    assert rows.status().lag_records == 0


def test_nobody_passes_a_cut_while_another_member_is_before_it(make_rows, client):
    rows = make_rows(2)
    slow, quick = rows.subscribe(), rows.subscribe()
    wait_until(lambda: len(set(owners(rows)) - {None}) == 2)
    before = rows.add(32)
    client.alter_table(rows.name, partitions=3)
    rows.add(32)
    seen = [next(slow)]
    gather([quick], seen, 2)
    wait_until(lambda: seen.extend(quick.poll(0.01)) or all(owners(rows)))
    assert {one.value["id"] for one in seen + quick.poll(0.5)} < set(before)
    gather([quick, slow], seen, 64)
    assert sorted(one.value["id"] for one in seen[:32]) == before
    slow.close(), quick.close()


def test_members_that_do_not_follow_share_what_there_is(make_rows):
    rows = make_rows(4)
    ids = rows.add(100)
    members = [
        rows.subscribe(follow=False, auto_commit=automatic) for automatic in (True, False, False)
    ]

    def work(subscription):
        with subscription:
            found = [one.value["id"] for one in subscription]
            subscription.commit()
        return found

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert sorted(id for found in pool.map(work, members) for id in found) == ids


def test_each_journal_goes_to_a_member_that_selects_it(make_rows):
    rows, others = make_rows(2), make_rows()
    rows.add(32), others.add(3)
    narrow = rows.subscribe(selector=f"name={rows.journals[1]}")
    wide = rows.subscribe(selector=f"table in ({rows.name},{others.name})")
    by_narrow, by_wide = [], []
    gather([narrow], by_narrow, 1)
    gather([wide], by_wide, 35 - len(by_narrow))
    assert {one.journal for one in by_narrow} == {rows.journals[1]}
    assert {one.journal for one in by_wide} == {rows.journals[0], *others.journals}
    narrow.close(), wide.close()


@pytest.mark.long
def test_a_slow_member_keeps_its_partition_until_it_is_idle_and_another_can_take_it(make_rows):
    rows = make_rows()
    rows.add(3)
    with rows.subscribe(lease_seconds=1, max_idle_seconds=0.2) as slow:
        next(slow)
        until, (owner,) = time.monotonic() + 1.3, owners(rows)
        wait_until(lambda: owners(rows) != [owner] or time.monotonic() > until)
        slow.commit()
        assert next(slow).number == 1
        assert rows.rest() == [1, 2]
        with pytest.raises(newsreel.PartitionsLostError):
            slow.commit()
        rows.add(1)
        assert next(slow).number == 3


@pytest.mark.long
def test_a_killed_members_partition_moves_and_only_what_it_had_in_hand_repeats(make_rows, client):
    rows = make_rows()
    rows.add(4)
    with holder(client.url, rows) as process:
        process.kill()
        assert rows.rest() == [1, 2, 3]


def test_a_paused_member_cannot_commit_and_yields_nothing_that_it_lost(make_rows, client):
    rows = make_rows()
    rows.add(4)
    with holder(client.url, rows) as process:
        process.send_signal(signal.SIGSTOP)
        assert rows.rest() == [1, 2, 3]
        rows.add(1)
        process.send_signal(signal.SIGCONT)
        assert process.communicate("\n", timeout=30)[0].split() == [*rows.journals, "4"]


def test_a_live_group_can_be_rewound_but_not_deleted(make_rows, client):
    rows = make_rows()
    rows.add(4)
    with rows.subscribe(auto_commit=False) as subscription:
        messages = [next(subscription) for _ in range(3)]
        assert client.rewind_group(rows.group, to=messages[0].time) == {rows.journals[0]: 0}
        with pytest.raises(newsreel.PartitionsLostError, match="rewound"):
            subscription.commit()
        assert next(subscription).number == 0
        with pytest.raises(newsreel.ConflictError, match="live member"):
            client.delete_group(rows.group)
    client.rewind_group(rows.group, to="head")
    assert rows.rest() == []
    client.delete_group(rows.group)
    for use in (
        client.group,
        client.delete_group,
        lambda name: client.rewind_group(name, to="head"),
    ):
        with pytest.raises(newsreel.GroupNotFoundError):
            use(rows.group)
    assert rows.rest() == [0, 1, 2, 3]


@pytest.mark.long
def test_a_coordinators_failover_moves_no_partition_and_repeats_nothing(make_rows, tmp_path):
    with Cluster(tmp_path) as cluster, newsreel.connect(cluster.url) as client:
        rows, seen = make_rows(4, client), []
        members = [rows.subscribe(lease_seconds=10) for _ in range(2)]
        wait_until(lambda: all(now := owners(rows)) and len(set(now)) == 2)
        before = owners(rows)
        for broker in cluster.brokers:
            rows.add(40)
            gather(members, seen, rows.count)
            broker.kill()
            for member in members:
                member.commit()
            assert (owners(rows), rows.status().lag_records) == (before, 0)
            broker.start()
        assert sorted(one.value["id"] for one in seen) == list(range(rows.count))
