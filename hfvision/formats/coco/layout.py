"""The annotation file of each COCO split, the file of each image, the classes, and the rows' common part."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import msgspec
from datasets import Value

from hfvision.data.metainfo import Color, Metainfo, distinct_color
from hfvision.errors import DataError
from hfvision.formats.coco.document import (
    Category,
    CocoFile,
    CocoId,
    Image,
    UnreadableAnnotation,
    UnreadableImage,
    plain_id,
    read_document,
)
from hfvision.formats.common.class_names import ColorLevel, plain_name
from hfvision.formats.common.extra_fields import ExtraFields
from hfvision.formats.common.file import File, single_file
from hfvision.formats.common.file_tree import FileTree
from hfvision.formats.common.images import RowImage, Sample, converted_files, image_contents
from hfvision.formats.common.pairs import ImageFinder
from hfvision.formats.common.records import Contents, warn_of_split_fields
from hfvision.formats.common.report import Reporter
from hfvision.formats.common.splits import (
    PathOption,
    by_split,
    group_by_split,
    in_order,
    split_of,
    split_of_file,
    warn_if_merged,
)
from hfvision.formats.common.tables import find_split_columns, stated_split
from hfvision.shards.schema import SPLIT_WORDS, Row

AnnotationKind = Literal["instances", "person_keypoints", "captions", "panoptic"]
CocoYear = Literal[2014, 2017] | None

_MARKS = {
    "instances": "a category_id",
    "person_keypoints": "keypoints",
    "captions": "a caption",
    "panoptic": "segments_info",
}
_OFFICIAL = re.compile(r"(instances|captions|person_keypoints|panoptic|stuff|image_info)_([a-z-]+)(\d{4})")
_USUAL = re.compile(rf"(instances|captions|person_keypoints|panoptic|stuff)_(default|{'|'.join(SPLIT_WORDS)})\d*")
_LVIS = re.compile(r"lvis_v[\d.]+_\w+")
_BYTES_PER_OBJECT = 100
_LVIS_GROUPS = ("rare", "common", "frequent")  # a category has the first letter
_ANN_FILE_REMEDY = (
    'Choose with ann_file (--ann-file): one file, or one a split as in {"train": ..., "validation": ...}.'
)


def find_splits(files: FileTree, ann_file: PathOption, kind: AnnotationKind, year: int | None) -> dict[str, CocoFile]:
    """Return the annotation file of each split: those that `ann_file` names, or else those of this kind and year."""

    def read(path: str, split: str = "") -> CocoFile:
        document = read_document(files.file_option("ann_file", path), files.report, required=True)
        assert document is not None
        document.named_split = split_of_file(document.file) or (split if split_of(split) else None)
        return document

    if isinstance(ann_file, dict):
        paths = by_split("ann_file", ann_file)
        return {name: read(paths[name], name) for name in in_order(paths)}
    found = _discover_files(files, kind, year) if ann_file is None else [read(ann_file)]
    named = ((document.named_split, document) for document in found)
    groups = group_by_split(named, attrgetter("file"), _ANN_FILE_REMEDY, files.report)
    for split, rivals in groups.items():
        are_official = all(_OFFICIAL.fullmatch(rival.file.stem) for rival in rivals)
        years = "For the official files, give year. " if are_official else ""
        files.report.account_for(single_file([r.file for r in rivals], f"the {split} split", years + _ANN_FILE_REMEDY))
    return {split: rivals[0] for split, rivals in groups.items()}


def _discover_files(files: FileTree, kind: AnnotationKind, year: int | None) -> list[CocoFile]:
    """Find the annotation files. Official ones go by name, so that none is parsed in vain, and others by content."""
    candidates = [file for file in files if file.suffix == ".json" and _name_allows(file.stem, kind, year)]
    found = []
    for file in _drop_outranked([file for file in candidates if files.wants(split_of(file.stem))], kind, files.report):
        with files.report.catching("unreadable_dataset", file, whole_file=True):
            if not (document := read_document(file, files.report, required=False)):
                continue
            is_whole = document.has_annotation_list or document.categories or _OFFICIAL.fullmatch(file.stem)
            if is_whole and _has_kind(document, kind):
                document.named_split = split_of_file(file)
                found.append(document)
    if not found:
        raise DataError(
            f"{files.root} holds no COCO annotation file{f' of {year}' if year else ''}: a .json with images, and "
            f"annotations that have {_MARKS[kind]}. Check data_dir, or name the file with ann_file."
        )
    return found


def _drop_outranked(candidates: list[File], kind: AnnotationKind, report: Reporter) -> Iterator[File]:
    """Drop the files that one with COCO's usual name, such as instances_train.json, outranks in their split.

    Beside such a file, one that is no valid JSON is dropped too, unless it may be another split.
    """
    usual = [file for file in candidates if (name := _USUAL.fullmatch(file.stem)) and name[1] == kind]
    taken = {split_of_file(file) for file in usual}
    for file in candidates:
        split = split_of_file(file)
        if not usual or file in usual or split not in (*taken, None):
            yield file
        elif not _USUAL.fullmatch(file.stem):  # else it is for another task
            try:
                document = read_document(file, Reporter("skip"), required=False)
            except DataError:
                report.warning("left_out", file, f"Left out {file}, which cannot be read. {_ANN_FILE_REMEDY}")
                continue
            if split not in taken:
                yield file
            elif document and document.annotations:
                rival = next(other for other in usual if split_of_file(other) == split)
                report.warning("left_out", file, f"Left out {file} in favour of {rival}. {_ANN_FILE_REMEDY}")


def _name_allows(stem: str, kind: AnnotationKind, year: int | None) -> bool:
    """Tell whether a file may be of this kind and year. Only an official name rules it out."""
    if not (official := _OFFICIAL.fullmatch(stem)):
        return True
    return official[1] in (kind, "image_info") and official[2] != "test-dev" and year in (None, int(official[3]))


def _has_kind(document: CocoFile, kind: AnnotationKind) -> bool:
    if not (annotations := document.annotations):
        return True
    is_panoptic = "segments_info" in document.extras_of(0)
    if is_panoptic or kind == "panoptic":
        return is_panoptic and kind == "panoptic"
    if kind == "person_keypoints":
        return any(len(annotation.keypoints) > len("null") for annotation in annotations)
    if kind == "captions":
        return any(annotation.caption is not None for annotation in annotations)
    return annotations[0].caption is None or annotations[0].category_id is not None


def find_images(
    files: FileTree, splits: dict[str, CocoFile], image_dir: PathOption, *, all_wanted: bool
) -> dict[str, CocoFile]:
    """Fill in the `image_files` of the splits, and return those splits that have them.

    People fetch the official annotations of all splits and the images of one. So unless `all_wanted`, an official
    split that has not one image is left out, with a warning.
    """
    report = files.report
    folders = by_split("image_dir", image_dir) if isinstance(image_dir, dict) else dict.fromkeys(splits, image_dir)
    if unknown := set(folders) - set(splits):
        raise DataError(f"image_dir names the split {min(unknown)!r}, but the splits are {', '.join(splits)}.")

    @cache
    def finder_in(folder: str | None) -> ImageFinder:
        """Search all files, since a COCO file may name images of any suffix."""
        inside = files.folder_option("image_dir", folder).files
        by_path = {file.path: file for file in (*inside, *converted_files(inside, with_arrays=True))}
        return ImageFinder(by_path.values(), report, folder)

    absent = {}
    for name, split in splits.items():
        folder = folders.get(name)
        missing = _match_images(split, finder_in(folder), near=split.file.folder if folder is None else "")
        explain = partial(_explain_missing, split, len(missing), finder_in(folder), folder or str(files.root))
        is_official = _OFFICIAL.fullmatch(split.file.stem) or _LVIS.fullmatch(split.file.stem)
        if missing and not all_wanted and not any(split.image_files) and is_official:
            absent[name] = explain(missing[0])
            continue
        for number in missing:
            report.error("missing_image", split.image_place(number), explain(number))
        if split.named_split is None and not all_wanted:
            warn_if_merged({image.folder for image in split.image_files if image}, files.root, report)
    found = {name: split for name, split in splits.items() if name not in absent}
    if absent and not any(split.images for split in found.values()):
        raise DataError(next(iter(absent.values())))
    for name, message in absent.items():
        problem = f"Left out the {name} split, which has none of its images."
        report.warning("left_out", splits[name].file, f"{problem} {message}")
    return found


def _match_images(split: CocoFile, finder: ImageFinder, near: str) -> list[int]:
    """Fill in the file of each image, and return the positions of those that are missing."""
    split.image_files = [None] * len(split.images)
    first_use: dict[str, Image] = {}
    missing = []
    for number, image in enumerate(split.images):
        try:
            file = finder.find(image.file_name, near, split.named_split)
        except DataError as error:
            place = split.image_place(number)
            split.report.error("missing_image", place, f"{place}: {error}. Keep one, or {finder.remedy}.")
            continue
        if file is None:
            if not isinstance(image, UnreadableImage):
                missing.append(number)
        elif (other := first_use.setdefault(file.path, image)).file_name != image.file_name:
            place = split.image_place(number)
            names = f"{place} is {image.file_name!r} and another is {other.file_name!r}"
            message = f"{names}, but only {file} is there for both. Add the missing image, or take its entry out."
            split.report.error("missing_image", place, message)
        else:
            split.image_files[number] = file
    return missing


def _explain_missing(split: CocoFile, count: int, finder: ImageFinder, searched: str, number: int) -> str:
    images = split.images
    namesakes = finder.namesakes(images[number].file_name)
    return (
        f"{split.image_place(number)} names {images[number].file_name!r}, which is not in {searched} "
        f"({count} of {len(images)} images are missing). "
        + (f"{namesakes[0]} has that name, but seems to belong to another folder or split. " if namesakes else "")
        + f"Add the image, take its entry out, or {finder.remedy}."
    )


def unify_classes(splits: Collection[CocoFile]) -> Metainfo:
    """Match the splits' classes by name, since exports often number each anew, and fill in their `labels`.

    The classes are in the order of their first ids.
    """
    _complete_categories(splits)
    named = list(zip(splits, _categories_by_name(splits), strict=True))
    entries = [(split, name, category) for split, categories in named for name, category in categories.items()]
    # Roboflow's parent of all classes is none itself, unless it has annotations.
    parents = {name for split, name, category in entries if _is_parent(category, split)}
    parents -= {name for split, name, category in entries if name in parents and split.uses(plain_id(category.id))}
    first = {name: category for _, name, category in reversed(entries) if name not in parents}
    ids = {name: plain_id(category.id) for name, category in first.items()}
    names = sorted(first, key=lambda name: (isinstance(ids[name], str), ids[name], name))
    label_of = {name: label for label, name in enumerate(names)}
    for split, name, category in entries:
        if name in label_of:
            split.labels[plain_id(category.id)] = label_of[name]
    groups = {group: tuple(name for name in names if first[name].frequency == group[0]) for group in _LVIS_GROUPS}
    return Metainfo(
        classes=tuple(names),
        palette=tuple(_class_color(first[name], label) for name, label in label_of.items()),
        category_ids=tuple(ids[name] for name in names),
        frequencies=tuple(groups.items()) if any(groups.values()) else (),
    )


def _complete_categories(splits: Collection[CocoFile]) -> None:
    """Make the categories of a file that lists none, as MMPose allows, and name them as the other splits agree to."""
    for split in (split for split in splits if split.categories is None):
        ids = dict.fromkeys(plain_id(a.category_id) for a in split.annotations if a.category_id is not None)
        split.categories = [Category(category_id) for category_id in ids]
    categories = [category for split in splits for category in split.categories or ()]
    names: dict[CocoId, set[str]] = {}
    for category in filter(_stated_name, categories):
        names.setdefault(plain_id(category.id), set()).add(_stated_name(category))
    for category in categories:
        if not _stated_name(category) and len(known := names.get(plain_id(category.id), set())) == 1:
            (category.name,) = known


def _categories_by_id(split: CocoFile) -> dict[CocoId, Category]:
    by_id: dict[CocoId, Category] = {}
    for number, category in enumerate(split.categories or ()):
        other = by_id.setdefault(plain_id(category.id), category)
        if not _stated_name(category):
            message = f"{split.file}: categories[{number}] has no name, so it is called {_class_name(category)!r}."
            split.report.warning("similar_classes", split.file, message, "no name")
        if _class_name(other) != _class_name(category):
            raise DataError(
                f"{split.file}: categories[{number}] has id {category.id!r} for {category.name!r}, which is also "
                f"the id of {other.name!r}. Give each category its own id."
            )
    return by_id


def _categories_by_name(splits: Iterable[CocoFile]) -> list[dict[str, Category]]:
    """Return each split's categories by name. A name that several share gets their ids added, as in "crane (134)"."""
    kept = []
    shared = set()
    for split in splits:
        by_id = _categories_by_id(split)
        counts = Counter(map(_class_name, by_id.values()))
        for category_id, category in list(by_id.items()):
            # An unused Roboflow parent often has the name of its only child, who keeps it.
            if counts[_class_name(category)] > 1 and _is_parent(category, split) and not split.uses(category_id):
                del by_id[category_id]
        shared |= {name for name, count in Counter(map(_class_name, by_id.values())).items() if count > 1}
        kept.append(by_id.values())

    def distinct_name(category: Category) -> str:
        name = _class_name(category)
        return f"{name} ({plain_id(category.id)})" if name in shared else name

    return [{distinct_name(category): category for category in categories} for categories in kept]


def _is_parent(category: Category, split: CocoFile) -> bool:
    others = split.categories or ()
    return category.supercategory == "none" and any(other.supercategory == category.name for other in others)


def _stated_name(category: Category) -> str:
    return "" if category.name is None else plain_name(category.name)


def _class_name(category: Category) -> str:
    return _stated_name(category) or f"class_{plain_id(category.id)}"


def _class_color(category: Category, label: int) -> Color:
    try:
        return msgspec.json.decode(category.color, type=tuple[ColorLevel, ColorLevel, ColorLevel])
    except ValueError:
        return distinct_color(label)


def id_type(ids: Iterable[int | float | str]) -> str:
    return "int64" if all(isinstance(plain_id(value), int) for value in ids) else "string"


def stored_id(value: int | float | str, id_type: str) -> CocoId:
    return str(value) if id_type == "string" else plain_id(value)


class ImageEntry(NamedTuple):
    """An image, with the positions of its annotations in `numbers`. Their ids often repeat, so they are not used."""

    split: CocoFile
    position: int
    key: str
    numbers: list[int]


def coco_contents(
    files: FileTree,
    splits: dict[str, CocoFile],
    metainfo: Metainfo,
    features: Mapping[str, Any],
    read_columns: Callable[[ImageEntry, RowImage], Row],
    image_fields: ExtraFields,
) -> Contents:
    """Make a dataset of the splits' images. `read_columns` gives those of a row that `features` describes."""
    image_ids = id_type(image.id for split in splits.values() for image in split.images)
    has_masks = "polygons" in features.get("objects", ())

    def columns(entry: ImageEntry, image: RowImage) -> Row:
        extras = entry.split.image_extras
        row = image_fields.of(extras[entry.position] if extras else {}) | read_columns(entry, image)
        return row | {"image_id": stored_id(entry.split.images[entry.position].id, image_ids)}

    def sample(entry: ImageEntry, file: File) -> Sample:
        split, position, key, numbers = entry
        image = split.images[position]
        mask_bytes = sum(len(split.annotations[number].segmentation) for number in numbers) if has_masks else 0
        return Sample(
            file,
            partial(columns, entry),
            (image.height, image.width) if image.height and image.width else None,
            f"{split.file} (image id {image.id!r})",
            extra_bytes=mask_bytes + len(numbers) * _BYTES_PER_OBJECT,
            place_of=lambda number: split.place(numbers[number]),
            key=key,
        )

    samples = {name: [sample(*found) for found in _image_entries(split)] for name, split in splits.items()}
    features = {"image_id": Value(image_ids), **features, **image_fields.features}
    contents = image_contents(files, metainfo, _by_split_field(splits, samples), features)
    return replace(contents, category_ids=_deviating_ids(splits, metainfo.category_ids))


def _by_split_field(splits: Mapping[str, CocoFile], samples: dict[str, list[Sample]]) -> dict[str, list[Sample]]:
    """Divide the training samples by the fields that tell each image's split. Warn of one that only may."""
    if (train := splits.get("train")) is None:
        return samples
    extras = train.image_extras
    names = list(extras[0]) if extras and "validation" not in samples else []
    if not (columns := find_split_columns(extras, names, "train", is_alone=len(samples) == 1)):
        warn_of_split_fields(extras, train.file, train.report)
        return samples
    stated = (stated_split(row, columns, train.image_place(number)) for number, row in enumerate(extras))
    split_of_image = dict(zip(train.image_files, stated, strict=True))
    entries = [(split_of_image[sample.image] or "train", sample) for sample in samples["train"]]
    entries += [(name, sample) for name in samples.keys() - {"train"} for sample in samples[name]]
    return group_by_split(entries, attrgetter("image"), "", train.report)


def _deviating_ids(splits: Mapping[str, CocoFile], usual: tuple[CocoId, ...]) -> dict[str, tuple[CocoId, ...]]:
    """Return the category id of each label, for the splits whose ids differ from the `usual` ones."""
    deviating = {}
    for name, split in splits.items():
        id_of = {label: category_id for category_id, label in split.labels.items()}
        if (ids := tuple(id_of.get(label, default) for label, default in enumerate(usual))) != usual:
            deviating[name] = ids
    return deviating


def _image_entries(split: CocoFile) -> Iterator[tuple[ImageEntry, File]]:
    """Yield each image that has a file and no faulty record, with its annotations."""
    images = split.images
    report = split.report
    groups = dict[CocoId, list[int]]()
    faulty = set[CocoId]()
    ids = [plain_id(image.id) for image in images]
    for number, image_id in enumerate(ids):
        if image_id in groups:
            place = split.image_place(number)
            name = images[number].file_name
            problem = f"{place}, {name!r}, repeats the id of another image, so annotations cannot be told apart"
            report.error("repeated_id", place, f"{problem}. Give each image its own id.")
            faulty.add(image_id)
        groups[image_id] = []
    for number, annotation in enumerate(split.annotations):
        if type(annotation) is UnreadableAnnotation:
            faulty.add(plain_id(annotation.image_id))
        elif (group := groups.get(plain_id(annotation.image_id))) is not None:
            group.append(number)
        else:
            problem = f"{split.place(number)} has image_id {annotation.image_id!r}, which is not in images"
            remedy = "Add that image, or take the annotation out."
            report.error("missing_image", split.place(number), f"{problem}. {remedy}")
    if report.is_checking:
        _list_repeated_ids(split)
    uses = Counter(image.file_name for image in images)
    firsts: dict[str, int] = {}
    for position, (image, image_id, file) in enumerate(zip(images, ids, split.image_files, strict=True)):
        if image.file_name and (first := firsts.setdefault(image.file_name, position)) != position:
            place = split.image_place(position)
            report.warning("repeated_id", place, f"{place} names the same file as images[{first}]. Merge the two.", "")
        if file is not None and image_id not in faulty:
            key = image.file_name if uses[image.file_name] == 1 else f"{image.file_name}#{image.id}"
            yield ImageEntry(split, position, key, groups[image_id]), file


def _list_repeated_ids(split: CocoFile) -> None:
    firsts: dict[CocoId, int] = {}
    for number, annotation in enumerate(split.annotations):
        if annotation.id is not None and (first := firsts.setdefault(plain_id(annotation.id), number)) != number:
            place = split.place(number)
            message = f"{place} repeats the id of annotations[{first}]. Both are read, but pycocotools would lose one."
            split.report.warning("repeated_id", place, message)
