"""How much a dataset's files may ask of the machine. docs/reference/limits.md has the main figures."""

# Bytes of one file
COCO_JSON = 2**34  # Objects365's largest has about 6 GB
ANY_FILE = 2**31 - 1  # Arrow holds no longer value
PACKED_ARRAY = 2**32
TEXT = 2**30
OPEN_IMAGES_TABLE = 2**32  # that of the training boxes has 2.2 GB, and only the rows of present images are kept
ONE_IMAGES_ANNOTATION = 2**26
YAML = 2**22

# An archive's contents may be this many times as large as it is, or else this many bytes.
INFLATION = 100
FREELY_INFLATED = 2**26  # a zip member, which goes into memory
FREELY_INFLATED_TAR = 2**28  # it goes to disk

XML_DEPTH = 100
OPEN_IMAGES_BOXES = 8_000_000
CLASSES = 1_000_000
KEYPOINTS = 10_000
PACKED_IMAGES = 2**24
PICKLE_STEPS = 1_000_000
RLE_LENGTH = 2**24
NUMBER = 1e15
# pycocotools walks along each edge in steps of a fifth of a pixel, so a few wild points could take gigabytes.
COORDINATE = 1_000_000
OUTLINE = 4_000_000
