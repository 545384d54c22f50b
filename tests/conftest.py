import gc
import os
import signal
from pathlib import Path

import hypothesis
import pytest

pytest_plugins = ["newsreel.testing"]

# Each of these starts servers or a JVM once for all its files.
_KEPT_TOGETHER = ("spark", "store", "lake", "ops", "security", "state", "gazette")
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

    BrokerProcess._entry_point = ("-P", str(Path(__file__).parent / "support/steady_broker.py"))


def pytest_collection_finish():
    """Collecting garbage among all that was imported would stall clients and lease holders."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tells pytest-xdist what must run in one worker: a file, or one of those folders."""
    for item in items:
        folder = item.path.parent.name
        group = folder if folder in _KEPT_TOGETHER else f"{folder}/{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))
