"""Which split a file or folder belongs to, going by its name."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import TypeVar

from hfvision.errors import DataError
from hfvision.formats.records.findings import warn_or_note
from hfvision.shards.split_names import SPLIT_WORDS, standard_name

Entry = TypeVar("Entry")
PathOption = str | dict[str, str] | None
"""One path, or one for each split."""

USUAL_SPLITS = ("train", "validation", "test")


@lru_cache(4096)
def split_of(path: str, alone: bool = False) -> str | None:
    """The split that the innermost telling part of `path` names, as in "images/val2017" or "instances_train".

    With `alone`, `path` must be the split's word and nothing else.
    """
    if alone:
        return SPLIT_WORDS.get(path.lower())
    for part in reversed(path.split("/")):
        words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", part)
        named = {SPLIT_WORDS[word.lower()] for word in words if word.lower() in SPLIT_WORDS}
        if named == {"train", "validation"}:
            return "trainval"
        if len(named) == 1:
            return named.pop()
    return None


def by_split(option: str, paths: Mapping[str, str]) -> dict[str, str]:
    """An option that gives one path for each split, under the standard names."""
    named = {standard_name(split): path for split, path in paths.items()}
    if len(named) != len(paths) or not named or not all(map(is_split_name, named)):
        raise DataError(
            f"{option} needs distinct split names of letters, digits and _, other than 'all', not {list(paths)}."
        )
    return named


def group_by_split(
    entries: Iterable[tuple[str | None, Entry]], name_of: Callable[[Entry], object], remedy: str
) -> dict[str, list[Entry]]:
    """`trainval` counts only where there is no `train`, and data with no splits is `train`."""
    groups: dict[str | None, list[Entry]] = defaultdict(list)
    for split, entry in entries:
        groups[split].append(entry)
    whole, unnamed = groups.pop("trainval", []), groups.pop(None, [])
    if whole and "train" not in groups:
        groups["train"] = whole
    names = ", ".join(str(name_of(entry)) for entry in unnamed[:5])
    if len(unnamed) > 5:
        names += f" and {len(unnamed) - 5} more"
    if unnamed and not groups:
        groups["train"] = unnamed
    elif unnamed and "train" in groups:
        warn_or_note("left_out", name_of(unnamed[0]), f"Left out {names}: the name tells no split. {remedy}")
    elif unnamed:
        raise DataError(f"The name of {names} tells no split, unlike the others. {remedy}")
    return {split: groups[split] for split in in_order(filter(None, groups))}


def is_split_name(name: str) -> bool:
    """Whether it can name shard files, and a split in `datasets`."""
    return bool(re.fullmatch(r"\w+", name, re.ASCII)) and name != "all"


def in_order(splits: Iterable[str]) -> list[str]:
    places = {name: place for place, name in enumerate(USUAL_SPLITS)}
    return sorted(splits, key=lambda name: (places.get(name, len(places)), name))
