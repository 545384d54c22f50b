"""One port for every protocol, and who may come in by it."""
