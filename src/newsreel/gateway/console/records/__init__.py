"""Committed records as the console shows them: paged across partitions, searched, and singly."""
