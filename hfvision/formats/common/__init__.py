"""What the formats share: files, parsers, splits, classes, images, objects and the report of faults."""
