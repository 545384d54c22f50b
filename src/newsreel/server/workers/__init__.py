"""Further brokers of one `serve`, as processes that share its keyspace."""
