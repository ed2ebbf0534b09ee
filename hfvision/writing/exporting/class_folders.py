"""A folder for each split, and in it one for each class, as torchvision's ImageFolder reads them."""

from collections.abc import Sequence
from pathlib import Path

from hfvision.writing.exporting.file_names import FileNames, folder_names
from hfvision.writing.exporting.splits import ExportedSplit, Losses


def write(splits: Sequence[ExportedSplit], out: Path, losses: Losses) -> None:
    splits[0].require("a folder for each class", "label")
    classes, used = splits[0].metainfo.classes, set()
    folders = folder_names(classes)
    for name in (name for name, folder in zip(classes, folders, strict=True) if name != folder):
        losses.add("a class is renamed, for a safe and distinct name of its folder", name)
    for split in splits:
        for _, row, image in split.written(out / split.word, FileNames()):
            losses.add_others(row, ("label",), ())
            if row["label"] is None or row["label"] < 0:
                losses.add("an image has no label, so it lies beside the folders of the classes", row["key"])
                continue
            used.add(name := folders[row["label"]])
            (out / split.word / name).mkdir(exist_ok=True)
            image.rename(out / split.word / name / image.name)
    if sorted(used) != folders:
        losses.add("the order of the classes, and those without images, are left out", folders[0])
