"""The servers under test: etcd and the brokers, each with a host and a disk of its own."""

import contextlib
import itertools
import secrets
import signal

from newsreel.testing import BrokerProcess, EtcdProcess, wait_until
from tests.harness.chaos.checker import Violation
from tests.harness.chaos.disks import Disk

ZONES = ("a", "b", "c")
LEASE_SECONDS = 2.0
PORT = 8080


class Machine:
    """A host and its disk, and the broker that now runs there."""

    def __init__(self, host, disk, zone):
        self.host = host
        self.disk = disk
        self.zone = zone
        self.broker = None
        # The exit statuses that the faults since the last healing would explain.
        self.explained = set()
        self.disk_is_lost = False
        self.keeps_id = True

    def kill(self):
        self.explained.add(-signal.SIGKILL)
        self.broker.kill()

    def ask_to_stop(self, *, may_fail):
        self.explained |= {0, 1} if may_fail else {0}
        self.broker.send_signal(signal.SIGTERM)

    def reboot(self):
        self.broker.env["_NEWSREEL_BOOT_ID"] = secrets.token_hex(8)


class Site(contextlib.ExitStack):
    """The store stands for a bucket elsewhere, so no fault touches it."""

    def __init__(self, folder, network, violations):
        super().__init__()
        self.network = network
        self.store = folder / "store"
        self.store.mkdir()
        self.machines = []
        self.logs = []
        # The brokers' ids for each journal, primary first, as they were before this round.
        self.routes = []
        self._folder = folder
        self._violations = violations
        self._numbers = itertools.count()

    @property
    def brokers(self):
        return [machine.broker for machine in self.machines]

    def build(self, brokers):
        self.etcd_host = host = self.network.add_host()
        self._etcd_disk = self.enter_context(Disk(self._folder / "disk-etcd"))
        data = self._etcd_disk.folder / "etcd"
        self.etcd = EtcdProcess(data, host=host.address, prefix=host.prefix)
        self.etcd.log = self._folder / "etcd.log"
        self.callback(self.etcd.kill)
        for number, zone in zip(range(brokers), itertools.cycle(ZONES)):
            disk = self.enter_context(Disk(self._folder / f"disk-{number}"))
            self.machines.append(machine := Machine(self.network.add_host(), disk, zone))
            self._install_broker(machine)
            self.callback(lambda machine=machine: machine.broker.kill())

    def start(self):
        """Start whatever is not running."""
        if not self.etcd.running:
            self.etcd.start()
        for broker in [one.start(wait=False) for one in self.brokers if not one.running]:
            broker.wait_ready()

    def cut_power(self, machines, *, etcd=False):
        """All at one moment, and with no last packet to tell anybody."""
        hosts = [machine.host for machine in machines] + [self.etcd_host] * etcd
        for server in [machine.broker for machine in machines] + [self.etcd] * etcd:
            server.send_signal(signal.SIGSTOP)
        for host in hosts:
            self.network.unplug(host)
        for machine in machines:
            machine.kill()
            machine.disk.lose_power()
            machine.reboot()
        if etcd:
            self.etcd.kill()
            self._etcd_disk.lose_power()

    def heal(self, seconds):
        """Returns once every broker says that it is ready, also one that was sick."""
        self.network.heal()
        for machine in self.machines:
            machine.disk.free()
        for server in (self.etcd, *self.brokers):
            server.resume()
        if not self.etcd.running:
            self.etcd.start()
        for machine in self.machines:
            if machine.broker.running and not machine.explained:
                continue
            # After any end but a clean one, the folder may hold the only copy of something.
            if self._collect(machine) == 0 or machine.disk_is_lost:
                machine.disk.replace()
                self._install_broker(machine)
        self.start()
        for broker in self.brokers:
            wait_until(broker.is_ready, seconds, f"{broker.data.name} to be ready again")

    def stop(self, *, together):
        for machine in self.machines:
            machine.ask_to_stop(may_fail=False)
            if not together:
                machine.broker.wait()
        for machine in self.machines:
            self._collect(machine)

    def _collect(self, machine):
        status = machine.broker.wait()
        if status not in machine.explained:
            last_words = machine.broker.output().rstrip().rpartition("\n")[2]
            detail = f"{machine.broker.log} ended with status {status}: {last_words}"
            self._violations.append(Violation("broker failed", detail))
        machine.explained = set()
        return status

    def _install_broker(self, machine):
        name, address = f"broker-{next(self._numbers)}", machine.host.address
        machine.broker = BrokerProcess(
            machine.disk.folder / name,
            listen=f"{address}:{PORT}",
            etcd=self.etcd.url,
            zone=machine.zone,
            id=machine.broker.id if machine.broker and machine.keeps_id else name,
            store=self.store,
            args=[
                "--insecure",
                f"--host={address}",
                f"--lease={LEASE_SECONDS}",
                "--log-level=debug",
            ],
            prefix=machine.host.prefix,
        )
        machine.broker.log = self._folder / f"{name}.log"
        machine.disk_is_lost = False
        self.logs.append(machine.broker.log)
