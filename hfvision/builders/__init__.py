"""Readers of on-disk dataset formats, and the catalog of their names."""
