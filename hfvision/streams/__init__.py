"""Streams: which sample stands at each position of an epoch, and which draws it gets."""
