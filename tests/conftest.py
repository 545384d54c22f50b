import gc
import os
import signal
from pathlib import Path

import hypothesis
import pytest

pytest_plugins = ["newsreel.testing"]

_TESTS = Path(__file__).parent
# Each of these folders starts servers or a JVM once for all the files below it.
_KEPT_TOGETHER = (
    "consumer/state",
    "gateway/gazette",
    "lake",
    "system/buckets",
    "spark",
    "store",
    "system/ops",
    "system/security",
)
# These share the servers of the fixture `site`.
_ON_THE_SITE = (
    "cli/test_terminal_text",
    "gateway/console/",
    "gateway/metrics/",
    "server/test_logs",
)
# A test's JVM runs start-up code, on which profiling and optimising cost more than they save.
_BRIEF_JVM = "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=240m"

hypothesis.settings.register_profile(
    "steady",
    derandomize=True,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("steady")


def pytest_configure():
    os.environ.setdefault("JAVA_TOOL_OPTIONS", _BRIEF_JVM)
    # A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Or grpcio runs handlers of its own in every fork that follows its first test on a worker.
    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"


@pytest.fixture(scope="session", autouse=True)
def _steady_brokers():
    from newsreel.testing import BrokerProcess

    BrokerProcess._entry_point = ("-P", str(_TESTS / "support/steady_broker.py"))


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    from tests.support.site import running

    with running(tmp_path_factory.mktemp("site")) as made:
        yield made


def pytest_collection_finish():
    """Collecting garbage among all that was imported would stall clients and lease holders."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tells pytest-xdist what must run in one worker: a file, or those that share servers."""
    for item in items:
        file = item.path.relative_to(_TESTS).with_suffix("").as_posix()
        group = next((folder for folder in _KEPT_TOGETHER if file.startswith(f"{folder}/")), file)
        item.add_marker(pytest.mark.xdist_group("site" if file.startswith(_ON_THE_SITE) else group))
