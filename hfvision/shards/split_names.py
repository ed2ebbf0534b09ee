"""The names that splits are stored under, and the other words that people have for them."""

from hfvision.errors import DataError, choices

SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
    "testing": "test",
    "trainval": "trainval",
    "unlabeled": "unlabeled",
    "unlabelled": "unlabeled",
}


def standard_name(split: str) -> str:
    """A split as the user names it: "val" and "valid" are "validation"."""
    return SPLIT_WORDS.get(split.lower(), split)


def choose_split(split: str | None, splits: list[str], where: str) -> str:
    if split is None and len(splits) == 1:
        return splits[0]
    if split is None:
        raise DataError(f"{where} has the splits {', '.join(splits)}. Choose one with split=.")
    if (name := str(split) if split in splits else standard_name(str(split))) not in splits:
        raise DataError(f"{where} has no split {str(split)!r}. {choices(str(split), splits)}")
    return name
