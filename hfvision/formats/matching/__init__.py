"""Which annotation belongs to which image, and which image to which split."""
