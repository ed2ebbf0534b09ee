"""Label Studio's JSON and JSON-MIN exports."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any
from urllib.parse import parse_qs, unquote

import msgspec

from hfvision.codecs.encoded import checksum
from hfvision.errors import DataError, choices
from hfvision.formats.files import limits
from hfvision.formats.files.documents import converted, read_json
from hfvision.formats.files.file import File
from hfvision.formats.files.listing import Fit, Listing, has_all
from hfvision.formats.files.tree import FileTree
from hfvision.formats.label_studio.results import GEOMETRY, Result, read_results
from hfvision.formats.matching.documents import find_documents, searched_files
from hfvision.formats.matching.image_finder import ImageFinder
from hfvision.formats.matching.splits import PathOption
from hfvision.formats.records.class_names import Classes, given_classes
from hfvision.formats.records.contents import Contents
from hfvision.formats.records.drawings import Drawing, Drawings, LabelType
from hfvision.formats.records.findings import Place, leaving_out, read_valid, remark
from hfvision.formats.records.images import ExifOrientation, image_files, is_image_name
from hfvision.formats.registry.declaration import Declaration

_MARK = r'"(completed_by|was_cancelled|from_name|annotator|original_width|lead_time)"\s*:'
_UPLOAD_PREFIX = re.compile(r"(?<![^/])[0-9a-f]{8}-(?=[^/]+$)")
_BOOKKEEPING = frozenset(("id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time", "agreement"))
_CHOICES = ("choice", "choices", "label", "labels")  # what the templates for classification call their control


class _Annotation(msgspec.Struct):
    result: list[Result] = []
    id: int | str | None = None
    was_cancelled: bool = False
    skipped: bool = False
    ground_truth: bool = False
    created_at: str | None = None
    updated_at: str | None = None


class _Task(msgspec.Struct):
    data: dict[str, Any]
    annotations: list[_Annotation] = []
    completions: list[_Annotation] = []  # the name before version 1


def read(
    files: FileTree,
    *,
    ann_file: PathOption = None,
    image_dir: str | None = None,
    image_field: str | None = None,
    classes: Classes = None,
    label_type: LabelType = None,
    rotated_boxes: bool | None = None,
    exif_orientation: ExifOrientation = "auto",
) -> Contents:
    finder, drawings = ImageFinder(image_files(searched_files(files, image_dir))), list[Drawing]()
    documents = find_documents(
        files, ann_file, (".json",), lambda text: has_all(text, _MARK), "JSON export of Label Studio"
    )
    for file, split in documents.items():
        with leaving_out("unreadable_dataset", file, whole_file=True):
            reader = partial(_drawing, finder, image_field, split)
            drawings += filter(None, read_valid(_tasks(file), reader, "bad_annotation", lambda own: own[0]))
    if not classes and not any(own.figures or own.tags for own in drawings):
        raise DataError(
            f"Nothing is labelled in {next(iter(documents))}. If it has choices, export it as JSON: in JSON-MIN they "
            "look like the task's data."
        )
    return Drawings(files.root, drawings).contents(
        given_classes(files, classes), label_type, rotated_boxes, exif_orientation
    )


def _tasks(file: File) -> Iterator[tuple[Place, Any]]:
    given = read_json(file, limits.TEXT)
    records = converted(given if isinstance(given, list) else [given], list[dict[str, Any]], file)
    minimal: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for number, record in enumerate(records, 1):
        name = f"task {record.get('id', f'at position {number}')}"
        if isinstance(record.get("data"), dict):
            yield Place(file, name), record
        else:
            minimal[name].append(record)
    yield from ((Place(file, name), _as_full_task(own)) for name, own in minimal.items())


def _as_full_task(records: list[dict[str, Any]]) -> dict[str, Any]:
    """JSON-MIN has a record for each annotation, with the task's data beside a list of values for each control.

    It has no ids of regions, so values with the same shape are one region.
    """
    data, annotations = {}, []
    for record in records:
        results = []
        for name, value in record.items():
            if (
                isinstance(value, list)
                and value
                and all(isinstance(own, dict) and GEOMETRY & own.keys() for own in value)
            ):
                results += [_as_result(name, own) for own in value]
            elif name in _CHOICES and isinstance(value, str | dict):
                results.append({"from_name": name, "value": value if isinstance(value, dict) else {"choices": [value]}})
            elif name not in _BOOKKEEPING:
                data[name] = value
        if record.get("annotation_id") is not None or results:
            annotations.append(
                {"result": results, "id": record.get("annotation_id"), "updated_at": record.get("updated_at")}
            )
    return {"data": data, "annotations": annotations}


def _as_result(name: str, value: dict[str, Any]) -> dict[str, Any]:
    sizes = {key: own for key, own in value.items() if key.startswith("original_")}
    shape = repr([value.get(key) for key in ("x", "y", "width", "height", "radiusX", "rotation", "points", "rle")])
    own = {key: own for key, own in value.items() if key not in sizes}
    return {"id": f"{checksum(shape.encode()):x}", "from_name": name, "value": own} | sizes


def _drawing(
    finder: ImageFinder, image_field: str | None, split: str | None, given: tuple[Place, Any]
) -> Drawing | None:
    place, task = given[0], converted(given[1], _Task, given[0])
    done = [own for own in task.annotations or task.completions if not (own.was_cancelled or own.skipped)]
    if not done:
        remark("no_annotation", place, f"{place} has no submitted annotation, so a build leaves it out.")
        return None
    if len(done) > 1 and sum(own.ground_truth for own in done) != 1:
        message = (
            f"{place} has {len(done)} annotations, of which the latest counts. To choose, mark one as ground truth."
        )
        remark("left_out", place, message, "annotations")
    chosen = max(reversed(done), key=lambda own: (own.ground_truth, own.updated_at or own.created_at or ""))
    field = image_field or _image_field(task.data, place)
    if not isinstance(task.data.get(field), str):
        raise DataError(f"{place} has no text in its data under {field!r}. {choices(field, task.data)}")
    drawn_on = {own.to_name for own in chosen.result if own.to_name and GEOMETRY & own.value.keys()}
    if len(drawn_on) > 1 or drawn_on & (task.data.keys() - {field}):
        raise DataError(
            f"{place} has regions on {', '.join(sorted(drawn_on))}, but only its image {field!r} is read. "
            "Choose it with image_field, and keep the regions of one image in each task."
        )
    name = _file_name(task.data[field])
    image = finder.required([name, _UPLOAD_PREFIX.sub("", name)], place.file.folder, split, place)  # type: ignore[attr-defined]
    marked = read_results(chosen.result, place)
    attributes = {key: value for key, value in task.data.items() if key != field} | marked.attributes
    return Drawing(image, place, marked.figures, marked.tags, attributes, split, marked.size, is_exact=False)


def _image_field(data: dict[str, Any], place: Place) -> str:
    fields = [name for name, value in data.items() if isinstance(value, str) and is_image_name(_file_name(value))]
    if isinstance(data.get("image"), str) and (len(fields) < 2 or "image" in fields):
        return "image"
    if len(fields) != 1:
        raise DataError(f"{place} names {len(fields)} images among {', '.join(data)}. Choose one with image_field.")
    return fields[0]


def _file_name(address: str) -> str:
    """Local files are served as /data/local-files/?d=PATH, and those of a cloud with a signature."""
    path, _, query = address.partition("?")
    return parse_qs(query).get("d", [unquote(path)])[0]


def sniff(listing: Listing) -> Fit:
    return Fit.FORMAT.when(listing.shows(".json", _MARK))


DATASETS = {"label_studio": Declaration(read, "boxes, masks, keypoints, rotated boxes, labels", sniff=sniff)}
