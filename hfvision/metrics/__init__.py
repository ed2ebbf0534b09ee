"""Scoring with COCO's tools, and running a model over tiles."""
