import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from newsreel.testing import wait_until
from tests.harness.chaos import faults
from tests.harness.chaos.disks import Disk
from tests.harness.chaos.network import Network

ROOT = Path(__file__).parents[3]
CHAOS = [sys.executable, "-m", "tests.harness.chaos"]
# Four brokers and a brief schedule, in which SIGTERM, isolation and one power cut come alone.
SHORT_SEED = "--seed=7871"

PARTITION_SCRIPT = """
import socket, subprocess, sys
from tests.harness.chaos import network

PROBE = '''
import socket, sys
try:
    socket.create_connection((sys.argv[1], 7000), float(sys.argv[2]))
    print("connected")
except OSError as error:
    print(type(error).__name__)
'''

def probe(host, seconds):
    command = [*host.prefix, sys.executable, "-c", PROBE, lan.here.address, str(seconds)]
    subprocess.run(command, check=True)

if not network.is_private():
    network.become_private()
with network.Network() as lan, socket.create_server((lan.here.address, 7000)):
    one, other = lan.add_host(), lan.add_host()
    for sever in (
        lambda: lan.drop(one, lan.here),
        lambda: lan.drop(lan.here, one),
        lambda: lan.block(one, lan.here, 7000),
    ):
        sever()
        probe(one, 0.2)
        probe(other, 30)
        lan.heal()
        probe(one, 30)
    lan.block(lan.here, one, 7000)
    probe(one, 30)
"""

DISK_SCRIPT = """
import errno, os, sys
from pathlib import Path
from tests.harness.chaos import disks, network

if not network.is_private():
    network.become_private()
with disks.Disk(Path(sys.argv[1])) as disk:
    with (path := disk.folder / "file").open("wb", buffering=0) as file:
        file.write(b"synced")
        os.fsync(file.fileno())
        file.write(b"-and-not")
    disk.lose_power()
    print(path.read_text())
    disk.fill()
    try:
        (disk.folder / "more").write_bytes(bytes(8192))
    except OSError as error:
        print(errno.errorcode[error.errno])
    disk.free()
    print((disk.folder / "more").write_bytes(bytes(8192)))
"""


def _run(command, **env):
    return subprocess.run(command, cwd=ROOT, env=os.environ | env, capture_output=True, text=True)


@pytest.mark.timeout(600)
@pytest.mark.long
def test_every_promise_holds_through_every_kind_of_fault(tmp_path):
    done = _run([*CHAOS, "--minutes=0", SHORT_SEED], TMPDIR=str(tmp_path))
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith("PASSED\n")
    for kind in faults.KINDS:
        assert f"{kind.name} 1" in done.stdout
    assert re.search(r"refused [1-9].* in doubt [1-9]", done.stdout)


@pytest.mark.long
def test_without_sync_a_power_cut_fails_the_run(tmp_path):
    options = ["--minutes=0", "--only=cut all power", "--no-sync", "--timeout=15"]
    done = _run([*CHAOS, *options], TMPDIR=str(tmp_path))
    assert done.returncode == 1, done.stdout + done.stderr
    assert re.search(r"^FAILED: .*lost [1-9]", done.stdout, re.MULTILINE), done.stdout


@pytest.mark.long
def test_a_disk_loses_what_was_not_synced_and_fills_up(tmp_path):
    done = _run([sys.executable, "-c", DISK_SCRIPT, tmp_path / "disk"])
    assert done.stdout.split() == ["synced", "ENOSPC", "8192"], done.stderr
    wait_until(lambda: not _loop_devices_under(tmp_path))


def _loop_devices_under(folder):
    listing = _run(["losetup", "--list", "--output=BACK-FILE"]).stdout
    return [line for line in listing.splitlines() if str(folder) in line]


def test_a_partition_drops_packets_silently_and_only_between_its_hosts():
    done = _run([sys.executable, "-c", PARTITION_SCRIPT])
    expected = ["TimeoutError", "connected", "connected"] * 3 + ["connected"]
    assert done.stdout.split() == expected, done.stderr


@pytest.mark.long
def test_a_killed_run_leaves_no_process_and_so_no_namespace_or_loop_device(tmp_path):
    with subprocess.Popen(CHAOS, cwd=ROOT, env=os.environ | {"TMPDIR": str(tmp_path)}) as run:
        try:
            wait_until(lambda: run.poll() or any(tmp_path.glob("*/broker-2.log")), 240)
            children = psutil.Process(run.pid).children(recursive=True)
            namespaces = {os.readlink(f"/proc/{one.pid}/ns/net") for one in children}
            devices = _loop_devices_under(tmp_path)
        finally:
            run.kill()
    assert len(namespaces) >= 5
    assert len(devices) >= 5
    assert os.readlink("/proc/self/ns/net") not in namespaces
    wait_until(lambda: not any(map(_is_alive, children)), what="the run's processes to end")
    wait_until(lambda: not _loop_devices_under(tmp_path), what="its loop devices to be freed")


def _is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_the_machines_own_network_and_mounts_are_never_changed(tmp_path):
    with pytest.raises(RuntimeError, match="own network"):
        Network()
    with pytest.raises(RuntimeError, match="own filesystems"):
        Disk(tmp_path / "disk")


@pytest.mark.parametrize(
    ("program", "remedy"),
    [("unshare", "Allow unprivileged user namespaces"), ("mkfs.ext4", "Run it as root")],
)
def test_a_machine_that_refuses_gets_the_cause_and_the_remedy(tmp_path, program, remedy):
    (tmp_path / program).write_text("#!/bin/sh\necho 'Operation not permitted' >&2\nexit 1\n")
    (tmp_path / program).chmod(0o755)
    done = _run(CHAOS, PATH=f"{tmp_path}:{os.environ['PATH']}", TMPDIR=str(tmp_path))
    assert done.returncode == 1
    assert f"Operation not permitted. {remedy}" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("seed", range(5))
def test_a_seed_fixes_a_schedule_that_stays_within_the_promises(seed):
    schedule = list(itertools.islice(faults.rounds(seed), 50))
    assert schedule == list(itertools.islice(faults.rounds(seed), 50))
    kinds = [step.kind for steps in schedule for step in steps]
    assert set(kinds[: len(faults.KINDS)]) == set(faults.KINDS)
    alone = {steps[0].kind for steps in schedule if len(steps) == 1}
    assert alone >= {kind for kind in faults.KINDS if kind.subtle}
    for steps in schedule:
        assert sum(step.kind.loses_disk for step in steps) <= 1
        for at, step in enumerate(steps):
            assert sum(later.seconds for later in steps[at:]) >= step.kind.least_seconds - 1e-9
