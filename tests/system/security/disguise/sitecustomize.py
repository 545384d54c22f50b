"""Without root there is no other user to be, so servers take calls from 127.0.0.2 for one's."""

from newsreel.gateway.port import owners

_real = owners.user_at_other_end


def _disguised(connection):
    user = _real(connection)
    return user if user is None or connection.getpeername()[0] != "127.0.0.2" else 65534


owners.user_at_other_end = _disguised
