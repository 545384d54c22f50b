"""Recovery logs: how the files of embedded state outlive the machine that they are on."""

from newsreel.consumer.recovery.log import RecoveryLog
from newsreel.consumer.recovery.operations import (
    Restored,
    discard,
    prune,
    restore,
    start_over,
    write_off,
)

__all__ = ["RecoveryLog", "Restored", "discard", "prune", "restore", "start_over", "write_off"]
