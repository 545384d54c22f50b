"""Which process runs which shard, as the keyspace records it."""
