"""From values to frames in the right partitions."""
