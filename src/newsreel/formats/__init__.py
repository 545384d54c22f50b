"""Records as bytes: framings, UUIDs and keys. It needs no client, so brokers can use it."""
