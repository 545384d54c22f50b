"""Replication and takeover as decisions, with no I/O, clock or randomness."""
