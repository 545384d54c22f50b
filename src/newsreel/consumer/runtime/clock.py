"""The time of day, as a process's shards see it."""

import dataclasses
import time


@dataclasses.dataclass
class Clock:
    """What timers go by, in microseconds. A test may put it `ahead`, and raise watermarks."""

    ahead: int = 0
    watermarks: dict[str, int] = dataclasses.field(default_factory=dict)

    def now(self) -> int:
        return time.time_ns() // 1000 + self.ahead
