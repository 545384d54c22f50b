"""Gazette's brokers on an etcd of their own, with a folder as their store.

They listen on every interface, so the benchmark moves to a private network before it starts them.
"""

import os
from pathlib import Path

from benchmarks.peers.servers.base import Deployment
from tests.gateway.gazette.programs import Gazette, GazettesEtcd

# The paths of the programs, which the command line puts here for every process to see.
PROGRAM, ETCD = "BENCH_GAZETTE", "BENCH_GAZETTE_ETCD"


def deploy(folder: Path, replicas: int) -> Deployment:
    etcd = GazettesEtcd(os.environ[ETCD], folder / "etcd")
    (store := folder / "store").mkdir(parents=True)
    brokers = []
    for number in range(replicas):
        env = {"BROKER_FILE_ROOT": str(store), "BROKER_ZONE": f"zone-{number}"}
        broker = Gazette(os.environ[PROGRAM], folder, etcd.url, env, f"gazette-{number}")
        broker.args = ["--etcd.prefix=/bench"]
        brokers.append(broker)
    return Deployment(",".join(broker.url for broker in brokers), [[etcd], brokers])
