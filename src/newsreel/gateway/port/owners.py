"""Asks Linux which user holds the other end of a loopback connection. See sock_diag(7)."""

import contextlib
import os
import socket
import struct

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_LOOPBACK_INTERFACE = 1
_ALL = 0xFFFFFFFF
# nlmsghdr and inet_diag_req_v2. Ports and addresses are in the network's order.
_REQUEST = struct.Struct("=IHH8x BB2xI 4s16s16sIII")
# Of nlmsghdr its type, and of inet_diag_msg the ports, the uid and the inode.
_ANSWER = struct.Struct("=4xH10x 4x4s44x 12xII")
_ERROR = struct.Struct("=16xi")


def user_at_other_end(connection: socket.socket) -> int | None:
    """None if no process holds that end any longer, or the kernel could not be asked."""
    with contextlib.suppress(OSError):
        user = _owner(connection.family, connection.getpeername(), connection.getsockname())
        # This fails if the caller has reset it, and so left its port for another to take.
        connection.getpeername()
        return user
    return None


def check_users_are_known(listener: socket.socket) -> None:
    """Raises OSError on a kernel that does not answer, such as a sandbox's."""
    with socket.socket(listener.family) as probe:
        probe.bind((listener.getsockname()[0], 0))
        probe.listen()
        _owner(probe.family, probe.getsockname(), (probe.getsockname()[0], 0))


def _owner(family: int, own: tuple[str, int], other: tuple[str, int]) -> int | None:
    """The user of the socket that has the address `own` and is connected to `other`."""
    ports = struct.pack("!HH", own[1], other[1])
    request = _REQUEST.pack(
        *(_REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST),
        *(family, socket.IPPROTO_TCP, _ALL),
        *(ports, socket.inet_pton(family, own[0]), socket.inet_pton(family, other[0])),
        *(_LOOPBACK_INTERFACE, _ALL, _ALL),
    )
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(request)
        answer = kernel.recv(4096, socket.MSG_DONTWAIT)
    if len(answer) < _ANSWER.size or _ANSWER.unpack_from(answer)[0] != _SOCK_DIAG_BY_FAMILY:
        [code] = _ERROR.unpack_from(answer)
        raise OSError(-code, os.strerror(-code))
    _, found, user, inode = _ANSWER.unpack_from(answer)
    # For a connection that is gone, the kernel may answer with a listener on its port.
    # One that was closed has no inode, and passes for root's.
    return user if found == ports and inode else None
