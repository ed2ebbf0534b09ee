"""Finds images of the training split that seem to be meant for validation or testing, whatever the format."""

import re
from collections.abc import Collection, Iterator, Sequence
from functools import cache

from hfvision.formats.files.file import File
from hfvision.formats.matching.splits import HELD_OUT, split_of, words_of
from hfvision.formats.records.contents import Contents, Record
from hfvision.formats.records.findings import is_checking, remark

# Too often meant otherwise to make a split of them.
_DOUBTFUL_WORD = re.compile("dev|eval|evaluation|validate|hold|holdout|heldout|minival")


def remark_on_leaks(contents: Contents) -> None:
    classes = frozenset(contents.metainfo.classes)
    held_out_folder = cache(lambda folder: _held_out_folder(folder, classes))
    held = {file: split for split in HELD_OUT for file in _files(contents.splits.get(split, ()))}
    for file in _files(contents.splits.get("train", ())):
        if file in held:
            if not is_checking():  # a check compares the bytes of all images
                message = f"{file} is listed for training and for {held[file]}. Take it out of one."
                remark("image_in_two_splits", file, message)
        elif folder := held_out_folder(file.folder):
            message = (
                f"{file} is read as training data, though it lies under {folder!r}. To hold it out, give it a split "
                "of its own. Otherwise rename that folder."
            )
            remark("unclear_split", file, message, "folder")


def _files(records: Sequence[Record]) -> Iterator[File]:
    return (record.origin for record in records if isinstance(record.origin, File))


def _held_out_folder(path: str, classes: Collection[str]) -> str | None:
    """The innermost part of the path that tells anything, if that tells of held-out data."""
    for part in reversed(path.split("/")):
        if part in classes:
            continue
        if split_of(part) in HELD_OUT or any(map(_DOUBTFUL_WORD.fullmatch, words_of(part))):
            return part
        if split_of(part):
            return None
    return None
