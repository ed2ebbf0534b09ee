"""Tells which of our names reads a folder."""

from hfvision.errors import DataError
from hfvision.formats.files.listing import Fit, Listing
from hfvision.formats.files.tree import FileTree
from hfvision.formats.registry.catalog import DATASETS


def recognised(files: FileTree) -> list[str]:
    """The names of the one format that fits best. The first is its usual one."""
    fits = _fits(files)
    formats = _best_formats(fits)
    if not formats:
        raise DataError(f"{files.root} holds no images in a format that is known. `hfvision list` shows the formats.")
    if len(formats) > 1:
        names = " and ".join(own[0] for own in formats)
        raise DataError(f"{files.root} fits several formats: {names}. Name the one that you want in place of auto.")
    return formats[0]


def other_format(name: str, files: FileTree) -> str:
    """For the message of a reader that has failed: a sentence on what else the files are, if they are not its own."""
    fits = _fits(files)
    own = fits.get(name, Fit.NONE)
    if name not in fits or own >= Fit.FORMAT or max(fits.values()) <= own:
        return ""
    return f" These files look like {' or '.join(names[0] for names in _best_formats(fits))}: give that name, or auto."


def _fits(files: FileTree) -> dict[str, Fit]:
    listing = Listing(files)
    return {name: declaration.sniff(listing) for name, declaration in DATASETS.items() if declaration.sniff}


def _best_formats(fits: dict[str, Fit]) -> list[list[str]]:
    formats: dict[str, list[str]] = {}
    for name, fit in fits.items():
        if fit and fit == max(fits.values()):
            formats.setdefault(DATASETS[name].format or name, []).append(name)
    return list(formats.values())
