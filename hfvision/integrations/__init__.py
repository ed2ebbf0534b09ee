"""The seams with other libraries: the only code that relies on their private parts."""
