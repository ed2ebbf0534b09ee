"""The COCO format."""

from collections.abc import Callable
from functools import partial

from hfvision.formats.coco.lvis import is_lvis, read_lvis
from hfvision.formats.coco.panoptic import read_panoptic
from hfvision.formats.coco.readers import read_captions, read_objects
from hfvision.formats.files.downloads import Download
from hfvision.formats.files.listing import Fit, Listing, has_all
from hfvision.formats.records.contents import Contents
from hfvision.formats.registry.declaration import Declaration, Options

# The MD5s of the annotations, the training images and the validation images.
_CHECKSUMS = {
    2014: ("0a379cfc70b0e71301e0f377548639bd", "0da8c0bd3d6becc4dcb32757491aca88", "a3d79f5ed8d289b7a7554ce06a5782b3"),
    2017: ("f4bbac642086de4f52a3fdda2de5fa2c", "cced6f7f71b7629ddf16f17bbcfab6b2", "442b8da7639aecaf257c1dceb8ba8c80"),
}

_MARKS = {
    "instances": r'"category_id"\s*:',
    "person_keypoints": r'"num_keypoints"|"keypoints"\s*:\s*\[\s*["\d]',
    "captions": r'(?s)(?=.*"image_id"\s*:)\A.*"caption"\s*:',
    "panoptic": r'"segments_info"',
}
_ANY_COCO = r'"(file_name|coco_url|supercategory)"\s*:|"licenses"\s*:\s*\['


def _downloads(options: Options) -> list[Download]:
    year, site = options.get("year") or 2017, "http://images.cocodataset.org"
    annotations, train, validation = _CHECKSUMS[year]
    return [
        Download(f"{site}/annotations/annotations_trainval{year}.zip", annotations, ("train", "validation")),
        Download(f"{site}/zips/train{year}.zip", train, ("train",)),
        Download(f"{site}/zips/val{year}.zip", validation, ("validation",)),
    ]


def _kinds(listing: Listing) -> set[str]:
    """What its JSON files hold. The official names tell for the files that are too many to look into."""
    kinds = {kind for kind in _MARKS if listing.has(rf"/{kind}_(train|val)\w*\.json$")}
    for file, text in listing.excerpts(".json"):
        if is_lvis(file.name, text):
            kinds.add("lvis")
        elif has_all(text, _MARKS["panoptic"]):
            kinds.add("panoptic")
        else:
            kinds |= {kind for kind, mark in _MARKS.items() if has_all(text, mark)}
            kinds |= {"instances"} if has_all(text, _ANY_COCO) and not kinds else set()
            kinds |= {"masks"} if has_all(text, r'"segmentation"\s*:\s*(\{|\[\s*[\[\d])') else set()
    return kinds


def _sniff(kind: str, listing: Listing) -> Fit:
    return Fit.FORMAT.when(kind in _kinds(listing))


def _declare(read: Callable[..., Contents], task: str, kind: str) -> Declaration:
    return Declaration(read, task, _downloads, config_option="year", sniff=partial(_sniff, kind), format="COCO")


DATASETS = {
    "coco_detection": _declare(partial(read_objects, "boxes"), "boxes", "instances"),
    "coco_segmentation": _declare(partial(read_objects, "masks"), "boxes, masks", "masks"),
    "coco_keypoints": _declare(partial(read_objects, "keypoints"), "boxes, keypoints", "person_keypoints"),
    "coco_captions": _declare(read_captions, "captions", "captions"),
    "coco_panoptic": Declaration(
        read_panoptic,
        "semantic, masks",
        splits=("train", "validation"),
        how_to_get="Get panoptic_annotations_trainval2017.zip from https://cocodataset.org, unpack it and the two "
        "archives in it, and put them beside the images of 2017.",
        sniff=partial(_sniff, "panoptic"),
        format="COCO",
    ),
    "lvis": Declaration(
        read_lvis,
        "boxes, masks",
        splits=("train", "validation"),
        how_to_get="Get its annotations from https://www.lvisdataset.org, and put them beside COCO's images of 2017.",
        sniff=partial(_sniff, "lvis"),
    ),
}
