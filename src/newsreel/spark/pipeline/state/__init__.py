"""What a pipeline remembers between runs: each table's build, and Spark's checkpoint of it."""
