"""The `newsreel` command, with no flush interval that ends while a test runs.

Intervals end by the wall clock, every ten minutes by default. Whichever test was then running
would find a fragment cut in two, or stored before its flush. The simulator covers intervals.
"""

from newsreel.broker.replication.core.pacing import Pacing
from newsreel.cli import main

_DAY_SECONDS = 86400


def postpone_intervals():
    interval_end = Pacing.interval_end
    Pacing.interval_end = lambda *arguments: interval_end(*arguments) + _DAY_SECONDS


if __name__ == "__main__":
    postpone_intervals()
    main()
