"""The kinds of fault, and a schedule of them that follows from a seed alone."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass

from tests.harness.chaos.servers import LEASE_SECONDS, PORT

# etcd looks for expired leases twice a second.
_PAST_THE_LEASE = LEASE_SECONDS + 1


def _kill_one(site, machines, rng, alone):
    machines[0].kill()
    return machines[:1]


def _kill_several(site, machines, rng, alone):
    victims = machines[: rng.randrange(2, len(machines))]
    for machine in victims:
        machine.kill()
    return victims


def _kill_all(site, machines, rng, alone):
    # Frozen first, so that none has the time to react to another's death.
    for machine in machines:
        machine.broker.pause()
    for machine in machines:
        machine.kill()
    return machines


def _lose_disk(site, machines, rng, alone):
    machines[0].kill()
    machines[0].disk_is_lost = True
    machines[0].keeps_id = rng.random() < 0.5
    return machines[:1]


def _lose_last_disk(site, machines, rng, alone):
    """Whatever the last broker acknowledged by itself, or took over alone, goes with its disk."""
    for machine in machines[1:]:
        machine.kill()
    time.sleep(_PAST_THE_LEASE + 2 * rng.random())
    return _lose_disk(site, machines, rng, alone)


def _fill_disk(site, machines, rng, alone):
    machines[0].disk.fill()
    return machines[:1]


def _cut_power_of_one(site, machines, rng, alone):
    site.cut_power(machines[:1])
    return machines[:1]


def _cut_power_of_several(site, machines, rng, alone):
    victims = machines[: rng.randint(2, len(machines))]
    site.cut_power(victims)
    return victims


def _cut_all_power(site, machines, rng, alone):
    site.cut_power(machines, etcd=True)
    return machines


def _replace(site, machines, rng, alone):
    machines[0].ask_to_stop(may_fail=not alone)
    machines[0].keeps_id = rng.random() < 0.5
    return machines[:1]


def _pause(site, machines, rng, alone):
    machines[0].broker.pause()
    return machines[:1]


def _split_brokers(site, machines, rng, alone):
    count = rng.randrange(1, len(machines) // 2 + 1)
    sever = rng.choice((site.network.cut, site.network.drop))
    for one in machines[:count]:
        for other in machines[count:]:
            sever(one.host, other.host)
    return machines[:count]


def _split_pair(site, machines, rng, alone):
    """A journal's primary and one of its followers. Both still reach everybody else."""
    primary, *followers = rng.choice(site.routes)
    by_id = {machine.broker.id: machine for machine in machines}
    pair = [by_id[primary], by_id[rng.choice(followers)]]
    rng.choice((site.network.cut, site.network.drop))(*(one.host for one in rng.sample(pair, 2)))
    return pair


def _block_calls_in(site, machines, rng, alone):
    """Its peers cannot call it. It still calls them and etcd, and clients reach it."""
    for other in machines[1:]:
        site.network.block(other.host, machines[0].host, PORT)
    return machines[:1]


def _block_calls_out(site, machines, rng, alone):
    """It cannot call its peers, so it can follow but not lead."""
    for other in machines[1:]:
        site.network.block(machines[0].host, other.host, PORT)
    return machines[:1]


def _deafen(site, machines, rng, alone):
    """It keeps its lease, and no packet from a peer reaches it. Clients' may not either."""
    for host in [other.host for other in machines[1:]] + [site.network.here] * rng.randrange(2):
        site.network.drop(host, machines[0].host)
    return machines[:1]


def _cut_from_etcd(site, machines, rng, alone):
    # With only etcd's answers lost, the broker's writes apply without its knowing.
    rng.choice((site.network.cut, site.network.drop))(site.etcd_host, machines[0].host)
    return machines[:1]


def _cut_from_clients(site, machines, rng, alone):
    # With only its answers lost, the broker commits appends that the clients must send again.
    rng.choice((site.network.cut, site.network.drop))(machines[0].host, site.network.here)
    return machines[:1]


def _isolate(site, machines, rng, alone):
    """Clients still reach it, and it does not hear that it was replaced."""
    for host in (site.etcd_host, *(other.host for other in machines[1:])):
        site.network.cut(machines[0].host, host)
    return machines[:1]


def _stop_etcd(site, machines, rng, alone):
    site.etcd.kill()
    return []


def _pause_etcd(site, machines, rng, alone):
    """Unlike a restart, which renews every lease, this may expire them all at once."""
    site.etcd.pause()
    return []


@dataclass(frozen=True)
class Kind:
    """`inflict` takes the machines in a random order, and returns its victims.

    If `fails_over`, clients must get going again while the fault lasts, when it is the only one.
    If `is_replaced`, other brokers must also take all of the victim's places.
    A `subtle` fault ends no lease, so only the brokers themselves can notice it.
    """

    name: str
    inflict: Callable
    least_seconds: float = 0.0
    fails_over: bool = False
    is_replaced: bool = False
    subtle: bool = False
    loses_disk: bool = False
    cuts_power: bool = False


def _subtle(name, inflict, *, is_replaced):
    return Kind(
        name, inflict, _PAST_THE_LEASE, fails_over=True, is_replaced=is_replaced, subtle=True
    )


KINDS = (
    Kind("kill one", _kill_one, fails_over=True),
    Kind("kill several", _kill_several),
    Kind("kill all", _kill_all),
    Kind("cut power of one", _cut_power_of_one, fails_over=True, cuts_power=True),
    Kind("cut power of several", _cut_power_of_several, cuts_power=True),
    Kind("cut all power", _cut_all_power, cuts_power=True),
    Kind("lose a disk", _lose_disk, fails_over=True, loses_disk=True),
    Kind("lose the last disk", _lose_last_disk, loses_disk=True),
    _subtle("fill a disk", _fill_disk, is_replaced=True),
    _subtle("deafen", _deafen, is_replaced=True),
    _subtle("block calls in", _block_calls_in, is_replaced=True),
    _subtle("block calls out", _block_calls_out, is_replaced=False),
    _subtle("split a pair", _split_pair, is_replaced=False),
    Kind("replace", _replace, fails_over=True),
    Kind("pause", _pause, _PAST_THE_LEASE, fails_over=True),
    Kind("split brokers", _split_brokers, 1.0),
    Kind("cut from etcd", _cut_from_etcd, _PAST_THE_LEASE, fails_over=True),
    Kind("cut from clients", _cut_from_clients, 1.0),
    Kind("isolate", _isolate, _PAST_THE_LEASE, fails_over=True),
    Kind("stop etcd", _stop_etcd, 1.0),
    Kind("pause etcd", _pause_etcd, _PAST_THE_LEASE),
)


@dataclass(frozen=True)
class Step:
    """A fault, the seed that picks its victims, and the time until the next step or the healing."""

    kind: Kind
    seed: float
    seconds: float


def rounds(seed, kinds=KINDS):
    """Endless lists of faults that overlap. Every kind comes once before any comes again.

    The subtle ones come alone the first time, so that the shortest run checks their failover.
    """
    rng = random.Random(f"faults {seed}")
    for kind in kinds:
        if kind.subtle:
            yield _steps([kind], rng)
    deck = [kind for kind in kinds if not kind.subtle]
    while True:
        rng.shuffle(deck)
        while deck:
            size = rng.choice((1, 1, 2, 2, 3))
            # Two disks may hold all the copies of something.
            while sum(kind.loses_disk for kind in deck[:size]) > 1:
                size -= 1
            yield _steps(deck[:size], rng)
            del deck[:size]
        deck = list(kinds)


def _steps(kinds, rng):
    # The next fault comes at once, or about when the takeovers that this one causes are running.
    gaps = [rng.choice((0, LEASE_SECONDS - 0.5)) + rng.random() ** 2 for _ in kinds[1:]]
    owed = max(kind.least_seconds - sum(gaps[at:]) for at, kind in enumerate(kinds))
    gaps.append(max(owed, 0) + 4 * rng.random() ** 3)
    return [Step(kind, rng.random(), gap) for kind, gap in zip(kinds, gaps, strict=True)]
