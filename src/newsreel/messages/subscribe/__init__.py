"""From journals' bytes to committed messages."""
