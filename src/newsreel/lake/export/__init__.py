"""Copies of a table's committed rows as Parquet."""
