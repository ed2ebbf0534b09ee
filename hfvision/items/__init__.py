"""What flows through a stream: items, their targets, and the image and mask codecs."""
