"""A data folder: whose it is, how current it is, and which store it writes."""
