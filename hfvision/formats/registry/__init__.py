"""The names of the datasets, with their options and downloads."""
