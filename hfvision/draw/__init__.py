"""Pictures of items and of predictions."""
