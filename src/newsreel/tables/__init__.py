"""Creating, altering and deleting tables."""
