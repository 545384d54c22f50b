"""Who should read which of a group's partitions."""

import collections
from collections.abc import Mapping, Sequence


def assign(candidates: Mapping[str, Sequence[str]], owners: Mapping[str, str]) -> dict[str, str]:
    """For each partition one of its candidates, of which it must have some.

    In the end none could go to a candidate that has two fewer than its own. Partitions stay with
    their `owners` as far as that allows.
    """
    targets = {name: owners[name] for name, some in candidates.items() if owners.get(name) in some}
    load = collections.Counter(targets.values())
    # Those with the least choice go first, and those that have no owner are the first to move.
    loose = sorted(candidates.keys() - targets, key=lambda name: (len(candidates[name]), name))
    for name in loose:
        targets[name] = min(candidates[name], key=load.__getitem__)
        load[targets[name]] += 1
    order = loose + _interleaved(sorted(targets.keys() - set(loose)))
    while _level(order, candidates, targets, load):
        pass
    return targets


def _level(
    order: Sequence[str],
    candidates: Mapping[str, Sequence[str]],
    targets: dict[str, str],
    load: collections.Counter[str],
) -> bool:
    """Move partitions off the busiest members first, so that none gives one up to get another."""
    held = collections.defaultdict(list)
    for name in reversed(order):
        held[targets[name]].append(name)
    has_moved = False
    while held:
        giver = max(held, key=load.__getitem__)
        name = held[giver].pop()
        if not held[giver]:
            del held[giver]
        taker = min(candidates[name], key=load.__getitem__)
        if load[taker] + 1 < load[giver]:
            targets[name], has_moved = taker, True
            load[giver] -= 1
            load[taker] += 1
    return has_moved


def _interleaved(names: Sequence[str]) -> list[str]:
    """One of each folder in turn, so that a new member gets a share of every table."""
    taken: collections.Counter[str] = collections.Counter()

    def turn(name: str) -> int:
        folder = name.partition("/")[0]
        taken[folder] += 1
        return taken[folder]

    return sorted(names, key=turn)
