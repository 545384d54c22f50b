"""Processes: a broker or a consumer on this machine, and its data folder."""
