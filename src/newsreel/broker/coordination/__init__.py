"""Coordinators: state machines whose logs are internal journals, run by those primaries."""
