"""Segment Anything's SA-1B: a JSON file of masks without classes for each image."""

from functools import partial
from typing import Annotated

import msgspec
from datasets import Value

from hfvision.data.metainfo import with_classes
from hfvision.errors import DataError
from hfvision.formats.coco.objects import SegmentationError, parse_segmentation
from hfvision.formats.common import limits
from hfvision.formats.common.annotations import ONE_CLASS
from hfvision.formats.common.declaration import Declaration
from hfvision.formats.common.file import File
from hfvision.formats.common.file_tree import FileTree, Fit, by_text
from hfvision.formats.common.images import RowImage, Sample, image_contents, image_files
from hfvision.formats.common.objects import box_object, detection_features, object_column
from hfvision.formats.common.pairs import find_pairs, plain_stems
from hfvision.formats.common.parsers import read_json
from hfvision.formats.common.records import Contents
from hfvision.formats.common.splits import PathOption
from hfvision.shards.schema import Row, mask_fields

_SCORES = ("predicted_iou", "stability_score")
_FIELDS = mask_fields() | dict.fromkeys(_SCORES, Value("float64"))


class _Mask(msgspec.Struct):
    id: int
    segmentation: msgspec.Raw
    predicted_iou: float = -1.0
    stability_score: float = -1.0


class _Image(msgspec.Struct):
    image_id: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)] | None = None


class _ImageFile(msgspec.Struct):
    annotations: list[_Mask]
    image: _Image = msgspec.field(default_factory=_Image)


def read(files: FileTree, *, image_dir: PathOption = None, ann_dir: PathOption = None) -> Contents:
    pairs = find_pairs(
        files,
        {"image_dir": image_dir, "ann_dir": ann_dir},
        lambda found, _: plain_stems(image_files(found)),
        lambda found, _: plain_stems(file for file in found if file.suffix == ".json"),
    )
    splits = {
        split: [Sample(image, partial(_read_columns, file), annotation=file) for image, file, _ in found if file]
        for split, found in pairs.annotated_splits().items()
    }
    return image_contents(
        files, with_classes("detection", [ONE_CLASS]), splits, detection_features([ONE_CLASS], _FIELDS)
    )


def _read_columns(file: File, image: RowImage) -> Row:
    """Read the masks. Their boxes are measured, since those of the files end one pixel short."""
    objects = []
    given = read_json(file, _ImageFile, limits.ONE_IMAGES_ANNOTATION)
    for mask in given.annotations:
        try:
            stored = parse_segmentation(mask.segmentation, image.size)
        except SegmentationError as error:
            raise DataError(f"{file}, annotation {mask.id}: {error}. Use the image that it was made for.") from None
        (left, top, width, height), area = stored.measure(image.size) or ((0, 0, 0, 0), 0.0)
        fields = stored._asdict() | {name: getattr(mask, name) for name in _SCORES}
        objects.append(box_object((left, top, left + width, top + height), 0, id=mask.id, area=area, **fields))
    identity = {} if given.image.image_id is None else {"image_id": given.image.image_id}
    return identity | object_column(objects, _FIELDS)


_SNIFF = by_text(".json", r'"image"\s*:\s*\{', '"annotations"', '"counts"|"predicted_iou"', fit=Fit.DATASET)
DATASETS = {"sa1b": Declaration(read, "boxes, masks", sniff=_SNIFF)}
