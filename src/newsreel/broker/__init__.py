"""A broker: it sequences, replicates and stores appends, and keeps the catalog."""
