"""The COCO format."""

from functools import partial

from hfvision.formats.coco.readers import read_captions, read_objects
from hfvision.formats.files.downloads import Download
from hfvision.formats.registry.declaration import Declaration, Options

# The MD5s of the annotations, the training images and the validation images.
_CHECKSUMS = {
    2014: ("0a379cfc70b0e71301e0f377548639bd", "0da8c0bd3d6becc4dcb32757491aca88", "a3d79f5ed8d289b7a7554ce06a5782b3"),
    2017: ("f4bbac642086de4f52a3fdda2de5fa2c", "cced6f7f71b7629ddf16f17bbcfab6b2", "442b8da7639aecaf257c1dceb8ba8c80"),
}


def _downloads(options: Options) -> list[Download]:
    year, site = options.get("year") or 2017, "http://images.cocodataset.org"
    annotations, train, validation = _CHECKSUMS[year]
    return [
        Download(f"{site}/annotations/annotations_trainval{year}.zip", annotations, ("train", "validation")),
        Download(f"{site}/zips/train{year}.zip", train, ("train",)),
        Download(f"{site}/zips/val{year}.zip", validation, ("validation",)),
    ]


_declare = partial(Declaration, downloads=_downloads, config_option="year")

DATASETS = {
    "coco_detection": _declare(partial(read_objects, "boxes"), "boxes"),
    "coco_segmentation": _declare(partial(read_objects, "masks"), "boxes, masks"),
    "coco_keypoints": _declare(partial(read_objects, "keypoints"), "boxes, keypoints"),
    "coco_captions": _declare(read_captions, "captions"),
}
