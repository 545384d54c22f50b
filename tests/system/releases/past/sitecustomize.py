"""Puts every Python process that has this folder on its path on another host, years ago."""

import socket
import time

_SECONDS = 3 * 365 * 86400
_time, _time_ns = time.time, time.time_ns

time.time = lambda: _time() - _SECONDS
time.time_ns = lambda: _time_ns() - _SECONDS * 10**9
socket.gethostname = lambda: "example"
