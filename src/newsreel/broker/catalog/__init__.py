"""Journals and tables in the keyspace: changing, listing and restoring them."""
