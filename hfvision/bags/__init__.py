"""Bags for multiple-instance learning. A bag is a TensorDict, laid out as torchmil's are."""
