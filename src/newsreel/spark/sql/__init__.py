"""Tables by name, for SQL and DataFrames."""
