"""VOC's boxes as rows."""

import msgspec

from hfvision.errors import DataError
from hfvision.formats.files.file import File
from hfvision.formats.files.tree import FileTree
from hfvision.formats.matching.pairing import Pair
from hfvision.formats.records.class_names import Classes, given_classes, label_finder
from hfvision.formats.records.contents import Contents
from hfvision.formats.records.extra_fields import ExtraFields
from hfvision.formats.records.findings import read_all_valid, read_valid
from hfvision.formats.records.images import ExifOrientation, Sample
from hfvision.formats.records.objects import Object, detection_contents, fixed_objects, turned
from hfvision.formats.voc import layout
from hfvision.formats.voc.annotation import FIELDS, Origin, VocFile, VocObject, read_annotation
from hfvision.items.metainfo import Metainfo, with_classes
from hfvision.shards.schema import corner_fields

_UNLABELLED = VocFile(None, "", [])


def read_detection(
    files: FileTree,
    *,
    year: layout.Year = None,
    classes: Classes = None,
    origin: Origin = 1,
    exif_orientation: ExifOrientation = "auto",
    rotated_boxes: bool = False,
) -> Contents:
    found, official_folder = layout.of_year(files, year)
    xmls = [file for file in found if file.suffix == ".xml"]
    if not xmls:
        raise DataError(f"{files.root} holds no VOC annotation file (.xml). Check data_dir.")
    splits = layout.find_splits(files, found, xmls, "main", unlabelled_test=True)
    paired = (pair.annotation for pairs in splits.values() for pair in pairs if pair.annotation)
    annotations = dict(read_valid(paired, lambda xml: (xml, read_annotation(xml)), "bad_annotation"))
    metainfo = _metainfo(files, classes, annotations, official_folder)
    label_of = label_finder(metainfo.classes)
    extras = (found.extras for annotation in annotations.values() for found in annotation.objects)
    extra_fields = ExtraFields(extras, files.root, taken=FIELDS)
    fields = FIELDS | extra_fields.features
    if rotated_boxes:
        fields, metainfo = fields | corner_fields(), msgspec.structs.replace(metainfo, task="rotated_detection")

    def stored(found: VocObject) -> Object:
        values = found.stored(label_of(found.name, found.place), origin) | extra_fields.of(found.extras)
        return turned(values, found.rotation, found.place, rotated_boxes) if found.rotation or rotated_boxes else values

    def sample(pair: Pair) -> Sample:
        xml = pair.annotation
        size, _, found = annotations[xml] if xml else _UNLABELLED
        objects = read_all_valid(found, stored, lambda o: o.place)
        return Sample(pair.image, fixed_objects(objects, fields), size, str(xml), annotation=xml)

    samples = {
        split: read_valid(
            (p for p in pairs if not p.annotation or p.annotation in annotations), sample, "bad_annotation"
        )
        for split, pairs in splits.items()
    }
    return detection_contents(metainfo, samples, exif_orientation, fields)


def _metainfo(files: FileTree, classes: Classes, annotations: dict[File, VocFile], official_folder: bool) -> Metainfo:
    """The listed classes; or VOC's twenty, also for an excerpt; or the names that occur, sorted."""
    names = tuple(name for name in given_classes(files, classes, "class_names.txt") if name != "_background_")
    used = {found.name for annotation in annotations.values() for found in annotation.objects}
    official = official_folder or any(a.database.startswith("The VOC") for a in annotations.values())
    if not names and official and used <= set(layout.CLASSES):
        return with_classes("detection", layout.CLASSES, map(layout.color, range(1, len(layout.CLASSES) + 1)))
    return with_classes("detection", names or sorted(used))
