"""The rows that a stream reads: those of shards, of `datasets` and of loose files."""
