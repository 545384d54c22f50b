"""Appending rows exactly once."""
