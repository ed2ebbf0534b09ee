"""What a format makes of its files: lazy rows, their columns, and the faults found on the way."""
