"""Groups at their coordinator. `state`, `assignment` and `core` decide, with no I/O or clock."""
