"""One shard in one process: its inputs, transactions and outputs."""
