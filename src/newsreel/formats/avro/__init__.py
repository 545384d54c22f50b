"""Avro, by rows and by columns."""
