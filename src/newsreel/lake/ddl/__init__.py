"""Definitions that let other engines query a table's files, with no newsreel in between."""
