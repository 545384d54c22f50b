"""Release 0.1.0 recorded no size, so an upgraded broker goes by what its keyspace shows."""

import asyncio

import pytest

import newsreel
from newsreel import JournalSpec
from newsreel.cluster.keyspace.base import Delete, Put
from newsreel.cluster.keyspace.etcd.client import EtcdConfig, EtcdKeyspace
from newsreel.model import envelope
from newsreel.model.errors import InsufficientBrokersError
from newsreel.server.folder.identity import read_identity
from newsreel.store import notes
from newsreel.testing import Cluster


async def leave_as_the_first_release(cluster, founder, last):
    """What that leaves when all its brokers have drained, `last` after the others."""
    identity = read_identity(founder.data)
    record = {"id": identity.cluster, "founder": identity.folder}
    keyspace = await EtcdKeyspace.open(EtcdConfig((cluster.etcd.url,)))
    route = Put("assignments/brokers/rides", envelope.encode({"members": [last]}))
    await keyspace.transact({}, [Put("cluster", envelope.encode(record)), route, Delete("disks")])
    await keyspace.close()
    notes.write_cluster_claim(cluster.store.as_uri(), notes.ClusterClaim(identity.cluster))


def test_a_broker_goes_on_alone_only_with_no_sign_of_others(tmp_path):
    def append_alone(broker, last):
        asyncio.run(leave_as_the_first_release(cluster, founder, last))
        try:
            with newsreel.connect(broker.start().url, timeout=2) as client:
                return client.append("rides", b"x")
        finally:
            assert broker.terminate() == 0

    with Cluster(tmp_path, brokers=2) as cluster:
        founder, other = cluster.brokers
        with newsreel.connect(cluster.url) as client:
            client.apply(JournalSpec("rides"))
        assert (other.terminate(), founder.terminate()) == (0, 0)
        for broker in (other, founder):
            with pytest.raises(InsufficientBrokersError):
                append_alone(broker, last=other.id)
        assert append_alone(founder, last=f"{founder.id}.1").end == 1
