"""Everything that writes a dataset. `build`, `write` and `index` give tasks to one transaction."""
