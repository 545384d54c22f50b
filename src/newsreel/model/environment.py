"""Where brokers and clients get the time and chance, so that a simulator can give its own."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from random import Random


@dataclass(frozen=True, slots=True)
class Environment:
    """The loop's own clock will not do: uvloop's counts in milliseconds."""

    monotonic: Callable[[], float]
    time: Callable[[], float]
    random: Random

    def token_hex(self, size: int) -> str:
        return self.random.randbytes(size).hex()


SYSTEM = Environment(time.monotonic, time.time, random.SystemRandom())
