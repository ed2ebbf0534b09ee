"""The data model: items, their targets, rasters and metainfo."""
