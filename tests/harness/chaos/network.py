"""A private network: hosts in namespaces of their own, on a bridge in the run's namespace.

No namespace has a name, so the kernel removes them all when the run ends, however it ends.
"""

import contextlib
import functools
import os
import shutil
import socket
import subprocess
import sys
from dataclasses import dataclass

from pyroute2 import IPRoute
from pyroute2.netlink.rtnl.ndmsg import NUD_PERMANENT

# Set to the namespaces that the run came from, once it has left them.
_ORIGIN = "CHAOS_ORIGIN_NAMESPACE"
_DEVICE = "lan"
_NOBODYS_MAC = "02:00:00:00:ff:ff"
# Each host has a routing table of this number, which leads through a gateway that nobody is.
_TABLE_TO_NOWHERE = 100
_NOBODYS_ADDRESS = "192.0.2.254"


class NoNamespacesError(Exception):
    def __init__(self, cause):
        super().__init__(
            f"this run needs Linux network namespaces, and cannot make one: {cause}. "
            "Allow unprivileged user namespaces, or run it as root (in a container, with "
            "CAP_SYS_ADMIN and CAP_NET_ADMIN)."
        )


def _namespaces():
    return [os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "mnt")]


def is_private():
    return _ORIGIN in os.environ and set(os.environ[_ORIGIN].split()).isdisjoint(_namespaces())


def become_private():
    """Start this program again, under the same process id, with no network and private mounts."""
    for program in ("unshare", "nsenter"):
        if shutil.which(program) is None:
            raise NoNamespacesError(f"util-linux's `{program}` is not on PATH")
    unshare = ["unshare", "--net", "--mount", "--propagation=private"]
    if os.geteuid() != 0:
        unshare += ["--user", "--map-root-user"]
    trial = subprocess.run([*unshare, "true"], capture_output=True, text=True)
    if trial.returncode:
        raise NoNamespacesError(trial.stderr.strip())
    command = [*unshare, sys.executable, *sys.orig_argv[1:]]
    os.execvpe("unshare", command, os.environ | {_ORIGIN: " ".join(_namespaces())})


def raise_loopback():
    with IPRoute() as netlink:
        netlink.link("set", index=netlink.link_lookup(ifname="lo")[0], state="up")


@dataclass(frozen=True)
class Host:
    """`prefix` goes before a command that is to run there."""

    number: int
    prefix: tuple[str, ...]
    netlink: IPRoute

    @property
    def address(self):
        return f"192.0.2.{self.number}"

    @property
    def mac(self):
        return f"02:00:00:00:00:{self.number:02x}"

    @property
    def device(self):
        return self.netlink.link_lookup(ifname=_DEVICE)[0]

    def bring_up(self):
        self.netlink.link("set", index=self.netlink.link_lookup(ifname="lo")[0], state="up")
        self.netlink.link("set", index=self.device, address=self.mac, state="up")
        self.netlink.addr("add", index=self.device, address=self.address, prefixlen=24)
        self.send_to(_NOBODYS_ADDRESS, _NOBODYS_MAC)
        self.netlink.route("add", dst="default", gateway=_NOBODYS_ADDRESS, table=_TABLE_TO_NOWHERE)

    def send_to(self, address, mac):
        self.netlink.neigh(
            "replace", ifindex=self.device, dst=address, lladdr=mac, state=NUD_PERMANENT
        )


class Network(contextlib.ExitStack):
    """`here` is the host of this process, and so of the clients."""

    def __init__(self):
        super().__init__()
        if not is_private():
            raise RuntimeError("refusing to change the machine's own network")
        self.here = Host(1, (), self.enter_context(IPRoute()))
        self.here.netlink.link("add", ifname=_DEVICE, kind="bridge")
        self.here.bring_up()
        self._hosts = [self.here]
        self._repairs = []

    def add_host(self):
        # It keeps the namespace alive until its input closes, which our death does too.
        holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; read -r line"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        self.callback(holder.wait)
        self.callback(holder.terminate)
        if not holder.stdout.readline():
            raise NoNamespacesError("`unshare --net` failed inside the run's own namespace")
        number, path = len(self._hosts) + 1, f"/proc/{holder.pid}/ns/net"
        hub, port = self.here.netlink, f"port{number}"
        hub.link(
            "add", ifname=port, kind="veth", peer={"ifname": _DEVICE, "net_ns_pid": holder.pid}
        )
        hub.link("set", index=hub.link_lookup(ifname=port)[0], master=self.here.device, state="up")
        netlink = self.enter_context(IPRoute(netns=path, flags=0))
        host = Host(number, ("nsenter", f"--net={path}"), netlink)
        host.bring_up()
        for other in self._hosts:
            host.send_to(other.address, other.mac)
            other.send_to(host.address, host.mac)
        self._hosts.append(host)
        return host

    def drop(self, sender, receiver):
        """Lose the packets that go this way. Unlike a route or a firewall, it tells nobody."""
        sender.send_to(receiver.address, _NOBODYS_MAC)
        self._repairs.append(functools.partial(sender.send_to, receiver.address, receiver.mac))

    def block(self, caller, callee, port):
        """Lose only the packets to this port, so that connections the other way still work."""
        rule = functools.partial(
            caller.netlink.rule,
            table=_TABLE_TO_NOWHERE,
            priority=len(self._repairs) + 1,
            dst=callee.address,
            dst_len=32,
            ip_proto=socket.IPPROTO_TCP,
            dport_range=f"{port}:{port}",
        )
        rule("add")
        self._repairs.append(functools.partial(rule, "del"))

    def cut(self, one, other):
        self.drop(one, other)
        self.drop(other, one)

    def unplug(self, host):
        for other in self._hosts:
            if other is not host:
                self.cut(host, other)

    def heal(self):
        while self._repairs:
            self._repairs.pop()()
