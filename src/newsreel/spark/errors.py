"""The errors of queries that Spark runs."""

from newsreel.model.errors import NewsreelError


class SparkError(NewsreelError):
    """Spark refused a query, or failed while it ran one."""


class CheckpointError(NewsreelError):
    """A query's checkpoint does not match what it has written, so going on would repeat rows."""
