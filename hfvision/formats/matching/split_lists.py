"""Splits that lists such as train.txt and val.txt give."""

import re
from dataclasses import replace

from hfvision.formats.files.file import File, only
from hfvision.formats.files.text import read_lines
from hfvision.formats.files.tree import FileTree
from hfvision.formats.matching.lists import PairFinder
from hfvision.formats.matching.pairing import Pair, Pairs
from hfvision.formats.matching.splits import HELD_OUT, group_by_split, split_of
from hfvision.formats.records.findings import warn_or_note

Lists = list[tuple[str, File]]
"""Each file with its split."""

_LIST_WORD = re.compile(r"[_-]?(list|ids|files|images|set|split)$", re.IGNORECASE)


def split_lists(files: FileTree) -> Lists:
    """Files such as train.txt and val_list.txt."""
    texts = (file for file in files if file.suffix == ".txt")
    return [(split, file) for file in texts if (split := split_of(_LIST_WORD.sub("", file.stem), alone=True))]


def read_lists(lists: Lists, pairs: list[Pair], remedy: str) -> dict[str, list[Pair]]:
    """Empty if the lists name none of the images. `remedy` is for two lists of one split."""
    splits = {}
    for split, rivals in group_by_split(lists, str, "").items():
        only(rivals, f"the list of the {split} split", remedy)
        splits[split] = listed_if_there(rivals[0], pairs)
    return splits if any(splits.values()) else {}


def splits_from_loose_lists(files: FileTree, pairs: list[Pair]) -> dict[str, list[Pair]]:
    """For images that would all be trained on: from the lists beside or above them, if there are any.

    Without a list for training, that split has the images that no other has.
    """
    stems, folders = {pair.stem for pair in pairs}, {f"{pair.image.folder}/" for pair in pairs}
    lists = [(split, file) for split, file in split_lists(files) if file.stem not in stems]
    near = [
        (split, file)
        for split, file in lists
        if not file.folder or all(folder.startswith(f"{file.folder}/") for folder in folders)
    ]
    has_train = any(split == "train" for split, _ in near)
    named = near if has_train else [(split.replace("trainval", "train"), file) for split, file in near]
    splits = {split: listed for split, listed in read_lists(named, pairs, "Keep one.").items() if listed}
    if unread := [(split, file) for split, file in lists if split in HELD_OUT and split not in splits]:
        _warn_of_unread(unread[0][1], unread[0] in near, files)
    if not splits:
        return {}
    held = {pair.image for split, listed in splits.items() if split != "train" for pair in listed}
    if not has_train:
        splits["train"] = [pair for pair in splits.get("train", pairs) if pair.image not in held]
    return reporting_unlisted(splits, pairs, files.root)


def _warn_of_unread(file: File, is_near: bool, files: FileTree) -> None:
    if not is_near:
        reason = f"it does not lie beside or above the images. Move the lists into {files.root}"
    elif first := next(iter(read_lines(file)), None):
        reason = f"it names none of the images, as in {first.text[:80]!r}. Write only an image's name on each line"
    else:
        reason = "it is empty. Fill it, or take it out"
    warn_or_note("left_out", file, f"{file} is not read as a split, since {reason}.")


def following_loose_lists(files: FileTree, pairs: Pairs) -> Pairs:
    """As they are if their folders hold some images out already."""
    if any(split in HELD_OUT for split, _ in pairs.found):
        return pairs
    splits = splits_from_loose_lists(files, list(pairs))
    found: list[tuple[str | None, Pair]] = [(split, pair) for split, own in splits.items() for pair in own]
    return replace(pairs, found=found) if splits else pairs


def listed_if_there(file: File, pairs: list[Pair]) -> list[Pair]:
    """Empty if not one of the list's images is there, as with a test split that was not fetched."""
    finder = PairFinder(pairs)
    is_there = any(finder.candidates(line.text, file.folder) for line in read_lines(file))
    return [pair for _, pair in finder.listed(file)] if is_there else []


def reporting_unlisted(splits: dict[str, list[Pair]], pairs: list[Pair], where: object) -> dict[str, list[Pair]]:
    listed = {pair.image for found in splits.values() for pair in found}
    if splits and (rest := [pair.image for pair in pairs if pair.annotation and pair.image not in listed]):
        message = f"Left out {len(rest)} labelled image(s) that are in no split of {where}, such as {rest[0]}."
        warn_or_note("left_out", where, message)
    return splits
