"""Subscriptions that share their journals with the other members of a group."""
