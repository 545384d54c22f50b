"""JSON lines, by rows and by columns."""
