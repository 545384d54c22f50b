import collections
import concurrent.futures
import contextlib
import http.client
import itertools
import threading

import newsreel
from newsreel.testing import wait_until
from tests.gateway.http.caller import Caller

ROWS = 12


def test_retries_land_once_and_events_come_once_while_brokers_die(newsreel_cluster):
    cluster, stop, sent, heard = newsreel_cluster, threading.Event(), [0, 0, 0], []
    with newsreel.connect(cluster.url) as client:
        client.create_table("rides", key="id", partitions=3)
    callers = [Caller(broker.url, "rides") for broker in cluster.brokers]

    def send(writer, n, first):
        rows = [{"id": id, "request": f"{writer}-{n}"} for id in range(ROWS)]
        for caller in itertools.islice(itertools.cycle(callers), first, first + 300):
            with contextlib.suppress(OSError, http.client.HTTPException):
                answer = caller.post(rows, {"Idempotency-Key": f"{writer}-{n}"})
                if answer.status not in (503, 504):
                    assert answer.json == {"rows": ROWS}
                    return answer
        raise AssertionError("no broker took the request")

    def write(writer):
        while not stop.is_set():
            send(writer, sent[writer], writer)
            sent[writer] += 1

    def listen():
        last_id = None
        for caller in itertools.islice(itertools.cycle(callers), 300):
            with contextlib.suppress(OSError, http.client.HTTPException):  # noqa: SIM117
                with caller.events(last_id) as events:
                    for event in events:
                        last_id = event.id or last_id
                        if event.data.get("id") == "last":
                            return
                        if event.name == "message":
                            heard.append((event.data["request"], event.data["id"]))

    def wait_for_more():
        before = list(sent)
        wait_until(
            lambda: (
                all(now > was + 1 for now, was in zip(sent, before, strict=True))
                or any(writer.done() and not writer.result() for writer in writers)
            ),
            timeout=120,
        )

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        listener, writers = pool.submit(listen), [pool.submit(write, n) for n in range(3)]
        try:
            wait_for_more()
            cluster.brokers[0].kill()
            wait_for_more()
            stop.set()
            for writer in writers:
                writer.result()
            for writer, count in enumerate(sent):
                for n in {*range(min(count, 8)), count - 1}:
                    assert send(writer, n, writer + 1).headers["Idempotent-Replayed"] == "true"
            expected = collections.Counter(
                (f"{writer}-{n}", id)
                for writer, count in enumerate(sent)
                for n in range(count)
                for id in range(ROWS)
            )
            stored = collections.Counter((row["request"], row["id"]) for row in callers[1].rows())
            assert stored == expected
            wait_until(lambda: len(heard) >= len(expected))
            callers[1].add({"id": "last"})
            listener.result(60)
            assert collections.Counter(heard) == expected
        finally:
            stop.set()
            cluster.kill()
