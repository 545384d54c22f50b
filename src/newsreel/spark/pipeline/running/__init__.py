"""The `runner` gives each query a Spark stream (`streams`), which ends in `output`."""
