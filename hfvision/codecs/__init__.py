"""Image and mask files: JPEG, PNG, TIFF and RLE, their headers and their orientation."""
