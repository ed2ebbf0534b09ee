"""Which split a file or folder belongs to, going by its name."""

import re
from collections.abc import Iterable
from functools import lru_cache

_SPLIT_WORDS = {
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
_ORDER = ("train", "validation", "test")


@lru_cache(4096)
def split_of(path: str) -> str | None:
    """The split that the innermost telling part of `path` names, as in "images/val2017" or "instances_train"."""
    for part in reversed(path.split("/")):
        words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", part)
        named = {_SPLIT_WORDS[word.lower()] for word in words if word.lower() in _SPLIT_WORDS}
        if named == {"train", "validation"}:
            return "trainval"
        if len(named) == 1:
            return named.pop()
    return None


def standard_name(split: str) -> str:
    """A split as the user names it: "val" and "valid" are "validation"."""
    return _SPLIT_WORDS.get(split.lower(), split)


def in_order(splits: Iterable[str]) -> list[str]:
    return sorted(splits, key=lambda name: (_ORDER.index(name) if name in _ORDER else len(_ORDER), name))
