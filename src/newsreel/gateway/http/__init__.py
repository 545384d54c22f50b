"""The HTTP door: journals, and applications' queries."""
