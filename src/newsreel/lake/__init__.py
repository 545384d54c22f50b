"""Tables for other engines: their statements, and exports."""
