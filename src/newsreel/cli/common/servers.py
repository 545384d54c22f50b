"""What `serve` and `consume` share: their options, and the start of their log."""

from typing import Annotated

from newsreel.cli.common.etcd_options import etcd_options
from newsreel.cli.common.options import Command, option_group, shared_option
from newsreel.cli.common.security import security_options
from newsreel.server.logs import LogFormat, LogLevel, start_logging

ZoneOption = Annotated[
    str, shared_option("zone", "ZONE", "The failure zone. Replicas are spread over zones.")
]
HostOption = Annotated[
    str | None, shared_option("host", "NAME", "This machine's name. Replicas avoid sharing one.")
]


def server_options(command: Command) -> Command:
    """Starts the log, and gives the command `security` and `etcd_config`."""
    return option_group(_start_log)(security_options(etcd_options(command)))


def _start_log(
    log_level: Annotated[
        LogLevel,
        shared_option("log-level", None, "The least grave events to log.", case_sensitive=False),
    ] = LogLevel.INFO,
    log_format: Annotated[
        LogFormat,
        shared_option("log-format", None, "JSON has one object a line.", case_sensitive=False),
    ] = LogFormat.TEXT,
) -> None:
    start_logging(log_level, log_format)
