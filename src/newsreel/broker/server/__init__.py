"""The native protocol: connections, their rights, and the calls that they make."""
