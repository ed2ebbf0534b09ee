"""Rows as `datasets` and `webdataset` show them, ours or others', turned into those that items are made of."""
