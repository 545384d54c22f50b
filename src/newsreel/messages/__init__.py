"""Messages over journals: publishing, and read-committed subscriptions."""
