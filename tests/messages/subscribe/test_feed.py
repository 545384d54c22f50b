"""A feed that joins chunks changes where they are cut, and nothing else."""

import random

import pytest

from newsreel.messages.subscribe import feed as feed_module
from newsreel.messages.subscribe.feed import Feed, Ports
from newsreel.model.values import Chunk


def stretches(events):
    """For each journal its bytes by offset and its ends, with every listing where it came."""
    seen = {"a": [], "b": []}
    for event in events:
        if isinstance(event, list):
            for history in seen.values():
                history.append("listing")
        elif event[1] is None:
            seen[event[0]].append("end")
        else:
            seen[event[0]] += enumerate(event[1].data, event[1].offset)
    return seen


def taken_from(events):
    feed = Feed(Ports(None, None, lambda: None, False), join=True)
    for event in events:
        feed._put(event)
    return list(iter(feed.take, None))


@pytest.mark.parametrize("seed", range(20))
def test_order_gaps_and_ends_are_kept(seed, monkeypatch):
    monkeypatch.setattr(feed_module, "JOINED_BYTES", 12)
    generator, heads, events = random.Random(seed), {"a": 0, "b": 0}, []
    for kind in generator.choices(["chunk", "gap", "end", "listing"], [20, 1, 1, 1], k=80):
        name = generator.choice("ab")
        if kind in ("chunk", "gap"):
            chunk = Chunk(heads[name] + (kind == "gap"), generator.randbytes(4))
            events.append((name, chunk))
            heads[name] = chunk.end
        else:
            events.append((name, None) if kind == "end" else [])
    taken = taken_from(events)
    assert stretches(taken) == stretches(events)
    assert max(len(event[1].data) for event in taken if event and event[1]) == 12
