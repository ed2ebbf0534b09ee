"""COCO's captions as rows."""

from functools import partial

from datasets import List, Value

from hfvision.errors import DataError
from hfvision.formats.coco.entries import Entry, entries, id_type
from hfvision.formats.coco.layout import Year, find_images, find_splits
from hfvision.formats.files.tree import FileTree
from hfvision.formats.matching.splits import PathOption
from hfvision.formats.records.contents import Contents, Record
from hfvision.formats.records.images import ExifOrientation
from hfvision.items.metainfo import Metainfo
from hfvision.shards.schema import Row, image_features


def read_captions(
    files: FileTree,
    *,
    year: Year = None,
    ann_file: PathOption = None,
    image_dir: PathOption = None,
    exif_orientation: ExifOrientation = "auto",
) -> Contents:
    splits = find_splits(files, ann_file, "captions", year)
    images = find_images(files, splits, image_dir, all_wanted=ann_file is not None)
    ids = id_type(image.id for name in images for image in splits[name].document.images)

    def row(entry: Entry) -> Row:
        captions = [entry.split.annotations[number].caption for number in entry.numbers]
        if None in captions:
            place = entry.split.place(entry.numbers[captions.index(None)])
            raise DataError(f"{place} has no caption. Add one, or name the file of captions with ann_file.")
        return entry.row(exif_orientation, ids) | {"captions": captions}

    records = {
        name: [Record(entry.file.size, partial(row, entry), entry.file) for entry in entries(splits[name], image_files)]
        for name, image_files in images.items()
    }
    features = image_features(image_id=Value(ids), captions=List(Value("string")))
    return Contents(features, Metainfo(task="captioning"), records, left_out=tuple(splits.keys() - images.keys()))
