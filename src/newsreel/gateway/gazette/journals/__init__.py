"""Gazette's Journal service."""
