import pytest

import newsreel
from newsreel.testing import Cluster, wait_until
from newsreel.testing.consumer import ConsumerProcess
from newsreel.testing.security import Secrets
from tests.system.ops import site as sites


@pytest.fixture(scope="package")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    secrets = Secrets(folder / "secrets")
    args = ["--lease=60s", f"--host={sites.HOSTILE}"]
    with (
        Cluster(folder, secrets=secrets, args=args) as cluster,
        newsreel.connect(cluster.url, credentials=secrets.credentials()) as client,
    ):
        sites.fill(client)
        with ConsumerProcess(
            "tests.system.ops.site:Counts",
            folder / "consumer",
            broker=cluster.url,
            id="counter",
            args=["--lease=60s", "--log-format=json"],
            env={"PYTHONPATH": str(sites.ROOT)},
            secrets=secrets,
        ) as consumer:
            made = sites.Site(cluster, secrets, client, consumer)
            settled = {"failed": 1, "running": 2}
            wait_until(lambda: made.data("lag")["states"] == settled, timeout=120)
            yield made
