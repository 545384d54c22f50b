"""Checking a pipeline's queries and putting them in order. Nothing is written."""
