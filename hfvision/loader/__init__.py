"""From a stream to batches on a device: the Loader, its workers, and collation."""
