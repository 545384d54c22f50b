"""Where each kind of store keeps the timers that are too many for a checkpoint."""
