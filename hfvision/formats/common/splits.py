"""Which split a file or folder belongs to, going by its name."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from itertools import zip_longest
from typing import TypeVar

from hfvision.errors import DataError
from hfvision.formats.common.file import File
from hfvision.formats.common.report import Reporter
from hfvision.shards.schema import SPLIT_WORDS, standard_name

Entry = TypeVar("Entry")
PathOption = str | dict[str, str] | None
"""One path, or one for each split."""

USUAL_SPLITS = ("train", "validation", "test")
HELD_OUT = ("validation", "test")

IMAGE_FOLDERS = frozenset(("images", "image", "imgs", "img", "img_dir", "jpegimages", "image_2"))
LABEL_FOLDERS = frozenset(
    ("labels", "label", "labeltxt", "annotations", "annotation", "annot", "ann", "ann_dir", "xmls", "xml", "label_2")
)
MASK_FOLDERS = frozenset(("masks", "mask", "segs", "gt", "groundtruth", "ground_truth", "segmentationclass"))
ROLE_FOLDERS = IMAGE_FOLDERS | LABEL_FOLDERS | MASK_FOLDERS
# Patterns for folders that may as well be classes, and so have a role only where images are paired.
PHOTO_FOLDERS = r"rgb|colou?rs?|photos?"
DEPTH_WORDS = r"(sync_)?(depths?|disparity)(_?maps?)?"

_SPLIT = "|".join(SPLIT_WORDS)
_ROLE = "|".join(ROLE_FOLDERS)
_JOINED_WORD = re.compile(rf"(?P<split>{_SPLIT})(?:{_ROLE}|set|data|dataset|split|list)?")
_SPLIT_AND_ROLE = (
    re.compile(rf"(?P<split>(?:{_SPLIT})\d*)[ _-]?(?P<role>{_ROLE})"),
    re.compile(rf"(?P<role>{_ROLE})[ _-]?(?P<split>(?:{_SPLIT})\d*)"),
)
# Too often meant otherwise to make a split of them.
_DOUBTFUL = re.compile(r"(\w+ )?(dev|eval|evaluation|validate|h[oe]ld ?out|minival)( (set|data|split|images?))?")
_MOST_SPLITS = 10


def words_of(name: str) -> list[str]:
    """Split a name into lower-case words, which end at capitals, digits and punctuation."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


@lru_cache(4096)
def role_and_rest(name: str) -> tuple[str, str]:
    """Split a lower-case folder name: "masks" gives ("masks", ""), and "train_masks" gives ("masks", "train")."""
    if name in ROLE_FOLDERS:
        return name, ""
    for pattern in _SPLIT_AND_ROLE:
        if found := pattern.fullmatch(name):
            return found["role"], found["split"]
    # As in train-label-img or images_prepped_train.
    words = re.split("[ _-]", name)
    roles = sorted((word for word in words if word in ROLE_FOLDERS), key=IMAGE_FOLDERS.__contains__)
    if roles and len(words) == 3 and len(splits := [word for word in words if word in SPLIT_WORDS]) == 1:
        return roles[0], splits[0]
    return "", name


def lies_in(roles: frozenset[str], file: File) -> bool:
    """Return whether any folder above the file is named for one of these roles."""
    return any(role_and_rest(part)[0] in roles for part in file.folder.lower().split("/"))


@lru_cache(4096)
def split_of(path: str, alone: bool = False) -> str | None:
    """Return the split that the innermost telling part of `path` names, as in "images/val2017" or "testset".

    With `alone`, `path` must be the split's word and nothing else.
    """
    if alone:
        return SPLIT_WORDS.get(path.lower())
    for part in reversed(path.split("/")):
        named = {SPLIT_WORDS[found["split"]] for word in words_of(part) if (found := _JOINED_WORD.fullmatch(word))}
        if named == {"train", "validation"}:
            return "trainval"
        if len(named) == 1:
            return named.pop()
    return None


def split_of_file(file: File) -> str | None:
    """Return the split that a file's name tells, or else its folders."""
    return split_of(f"{file.folder}/{file.stem}")


def tells_of_held_out(name: str) -> bool:
    """Return whether a name suggests data that is not for training, such as "val" or "dev"."""
    return split_of(name) in HELD_OUT or bool(_DOUBTFUL.fullmatch(" ".join(words_of(name))))


def by_split(option: str, paths: Mapping[str, str]) -> dict[str, str]:
    """Validate an option that gives one path for each split, and return it under the standard names."""
    named = {standard_name(split): path for split, path in paths.items()}
    if len(named) != len(paths) or not named or not all(map(is_split_name, named)):
        raise DataError(
            f"{option} needs distinct split names of letters, digits and _, other than 'all', not {list(paths)}."
        )
    return named


def group_by_split(
    entries: Iterable[tuple[str | None, Entry]], name_of: Callable[[Entry], object], remedy: str, report: Reporter
) -> dict[str, list[Entry]]:
    """Group entries by split. `trainval` counts only where there is no `train`, and data with no splits is `train`."""
    groups: dict[str | None, list[Entry]] = defaultdict(list)
    for split, entry in entries:
        groups[split].append(entry)
    whole = groups.pop("trainval", [])
    unnamed = groups.pop(None, [])
    if whole and "train" not in groups:
        groups["train"] = whole
    report.account_for(*map(name_of, whole))
    names = ", ".join(str(name_of(entry)) for entry in unnamed[:5])
    if len(unnamed) > 5:
        names += f" and {len(unnamed) - 5} more"
    if unnamed and not groups:
        groups["train"] = unnamed
    elif unnamed and "train" in groups:
        report.account_for(*map(name_of, unnamed))
        report.warning("left_out", name_of(unnamed[0]), f"Left out {names}: the name tells no split. {remedy}")
    elif unnamed:
        raise DataError(f"The name of {names} tells no split, unlike the others. {remedy}")
    return {split: groups[split] for split in in_order(filter(None, groups))}


def warn_if_merged(folders: Iterable[str], where: object, report: Reporter) -> None:
    """Warn if several folders of images are all read as train because nothing names a split.

    Refuse them if one has a name such as dev, since it would be trained on.
    """
    paths = {tuple(part for part in folder.split("/") if part.lower() not in ROLE_FOLDERS) for folder in folders}
    for names in map(set, zip_longest(*paths, fillvalue="")):
        if len(names - {""}) > _MOST_SPLITS:
            return
        if len(names - {""}) > 1:
            subject = f"The folders {', '.join(sorted(names - {''}))} in {where}"
            advice = (
                "since no name tells a split. If some are held out, name them val or test. If none is, put them into a "
                "folder named train."
            )
            if any(map(tells_of_held_out, names)):
                report.error("unclear_split", where, f"{subject} would all be trained on, {advice}", whole_file=True)
            else:
                report.warning("unclear_split", where, f"{subject} are all read as train, {advice}")
            return


def is_split_name(name: str) -> bool:
    """Return whether it can name shard files, and a split in `datasets`."""
    return bool(re.fullmatch(r"\w+", name, re.ASCII)) and name != "all"


def parse_split(name: object) -> str:
    if not is_split_name(str(name)):
        raise ValueError(f"A split is named with letters, digits and _, not {name!r}.")
    return standard_name(str(name))


def in_order(splits: Iterable[str]) -> list[str]:
    places = {name: place for place, name in enumerate(USUAL_SPLITS)}
    return sorted(splits, key=lambda name: (places.get(name, len(places)), name))
