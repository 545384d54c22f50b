"""Tokens, keys and TLS."""
