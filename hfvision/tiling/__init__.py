"""SAHI's windows, the tiles of items and targets, and the way back from predictions on tiles."""
