"""Protobuf, by rows and by columns."""
