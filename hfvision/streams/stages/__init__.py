"""The stages of a stream. Each finds the sample at a position by asking its parents."""
