"""Gazette's Shard service."""
