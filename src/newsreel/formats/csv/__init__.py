"""CSV, by rows and by columns."""
