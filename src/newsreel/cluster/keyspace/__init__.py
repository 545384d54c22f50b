"""The keyspace: its interface, its homes, and mirrors of it."""
