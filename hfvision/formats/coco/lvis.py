"""LVIS: COCO's masks, with the classes that each image is known to lack, or not to have in full."""

import re

from hfvision.formats.coco.layout import find_images, find_splits
from hfvision.formats.coco.readers import object_contents
from hfvision.formats.files.listing import excerpt, has_all
from hfvision.formats.files.tree import FileTree
from hfvision.formats.matching.splits import PathOption
from hfvision.formats.records.contents import Contents
from hfvision.formats.records.images import ExifOrientation

_ID_LISTS = ("neg_category_ids", "not_exhaustive_category_ids")
_NAME_OF_2014 = re.compile(r"^COCO_[a-z]+2014_")


def is_lvis(name: str, text: str) -> bool:
    """Of a file with that excerpt."""
    return name.lower().startswith("lvis") or has_all(text, '"neg_category_ids"|"instance_count"')


def read_lvis(
    files: FileTree,
    *,
    ann_file: PathOption = None,
    image_dir: PathOption = None,
    exif_orientation: ExifOrientation = "auto",
) -> Contents:
    """COCO's own annotations often lie beside it, and so do its lists of test images and its smaller minival."""
    own = [file for file in files if file.suffix == ".json" and is_lvis(file.name, excerpt(file))]
    chosen = [file for file in own if not re.search("minival|image_info", file.stem)] or own
    splits = find_splits(
        files if ann_file or not own else FileTree(files.root, chosen, ()), ann_file, "instances", None
    )
    names = {file.name for file in files}
    for image in (image for split in splits.values() for image in split.document.images):
        if image.file_name not in names:  # version 0.5 has the names of 2014 for the images of 2017
            image.file_name = _NAME_OF_2014.sub("", image.file_name)
    images = find_images(files, splits, image_dir, all_wanted=ann_file is not None)
    return object_contents("masks", files, splits, images, exif_orientation, id_lists=_ID_LISTS)
