"""From a file's values to the types of its columns."""
