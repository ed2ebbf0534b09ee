"""One module or package for each on-disk format. The four packages that they share are listed in `SHARED`."""

SHARED = ("files", "matching", "records", "registry")
