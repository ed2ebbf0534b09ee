"""From keys, which may be anything, to names of files that are safe and distinct on every file system."""

import re
from collections import Counter
from collections.abc import Iterable

from hfvision.formats.matching.image_finder import folded

SUFFIXES = {
    "JPEG": (".jpg", ".jpeg"),
    "MPO": (".jpg", ".jpeg"),
    "PNG": (".png",),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "TIFF": (".tif", ".tiff"),
    "WEBP": (".webp",),
    "AVIF": (".avif",),
    "PPM": (".ppm", ".pgm"),
    "JPEG2000": (".jp2",),
}
"""For each of Pillow's formats, the usual suffix first."""

_ANY_SUFFIX = {".jpe", ".jfif"}.union(*SUFFIXES.values())
_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)
_MAX_STEM_BYTES = 200


class FileNames:
    """Hands out names for one folder. Their stems differ too, since annotation files go by them."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._uses = Counter[str]()

    def new(self, key: str, codec: str) -> str:
        """The key itself, if it is a plain and unused name with a suffix of `codec`."""
        key = re.sub(r"#\d+$", "", key)  # a repeat is numbered below
        stem, dot, ending = key.rpartition(".")
        if (suffix := dot + ending).lower() not in _ANY_SUFFIX:
            stem = key
        if suffix.lower() not in SUFFIXES[codec]:
            suffix = SUFFIXES[codec][0]
        stem = base = _safe(stem)
        # A list may name an image with or without its suffix, so no stem may be another's whole name.
        while not self._taken.isdisjoint(spellings := (folded(stem), folded(stem + suffix))):
            self._uses[folded(base)] += 1
            stem = f"{base}_{self._uses[folded(base)] + 1}"
        self._taken.update(spellings)
        return stem + suffix


def folder_names(names: Iterable[str]) -> list[str]:
    """Safe folder names. A name is changed only if it is unsafe, or differs from another only in case."""
    taken: dict[str, str] = {}
    for name in map(_safe, names):
        while folded(name) in taken:
            name += "_"
        taken[folded(name)] = name
    return list(taken.values())


def _safe(stem: str) -> str:
    plain = "".join(letter if letter.isprintable() and letter not in '/\\:*?"<>|' else "_" for letter in stem)
    # Readers skip files that start with a dot and lines that start with #, and strip spaces and quotes.
    plain = plain.encode()[:_MAX_STEM_BYTES].decode(errors="ignore").lstrip(".#' ").rstrip(".' ")
    return f"_{plain}" if _DEVICE.match(plain) else plain or "image"
