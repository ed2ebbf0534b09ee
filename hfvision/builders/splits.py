"""Which split a file or folder belongs to, going by its name."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache

from hfvision.errors import DataError

PathOption = str | dict[str, str] | None
"""One path, or one for each split."""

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


def by_split(option: str, paths: Mapping[str, str]) -> dict[str, str]:
    """An option that gives one path for each split, under the standard names."""
    named = {standard_name(split): path for split, path in paths.items()}
    if len(named) != len(paths) or not named or not all(map(is_split_name, named)):
        raise DataError(
            f"{option} needs distinct split names of letters, digits and _, other than 'all', not {list(paths)}."
        )
    return named


def is_split_name(name: str) -> bool:
    """Whether it can name shard files, and a split in `datasets`."""
    return bool(re.fullmatch(r"\w+", name, re.ASCII)) and name != "all"


def in_order(splits: Iterable[str]) -> list[str]:
    return sorted(splits, key=lambda name: (_ORDER.index(name) if name in _ORDER else len(_ORDER), name))
