"""The broker's work on stores: uploads, listings, notes and retention."""
