"""From stored rows to batches: streams, the order of an epoch, collation and the Loader."""
