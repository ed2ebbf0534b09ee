"""Runs a model over the tiles of an image, or of a stream of bags."""
