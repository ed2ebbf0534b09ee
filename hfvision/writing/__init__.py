"""Everything that writes a dataset: builds, exports and embedded bags."""
