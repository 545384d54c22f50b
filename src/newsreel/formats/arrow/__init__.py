"""What every framing shares when it works by columns. All of it needs Arrow."""
