"""The stored format: rows, their three containers, the index, the manifest and the dataset card."""
