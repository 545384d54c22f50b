"""The broker's disk: spools, and the write-ahead log that makes them durable."""
