"""The rows that a stream reads: those of our shards, and those of a `datasets` dataset."""
