"""Carries out what `core` decides: calls to peers, and writes to the keyspace."""
