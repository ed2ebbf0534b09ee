"""The annotation file of each COCO split, the file of each image, and the classes that the splits share."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import msgspec

from hfvision.data.metainfo import Color, Metainfo, distinct_color
from hfvision.errors import DataError
from hfvision.formats.coco.document import (
    Annotation,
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
from hfvision.formats.common.file_tree import FileTree, ImageOptions
from hfvision.formats.common.images import converted_files, image_row
from hfvision.formats.common.pairs import ImageFinder
from hfvision.formats.common.records import Record, warn_of_split_fields
from hfvision.formats.common.report import Location, Reporter
from hfvision.formats.common.splits import PathOption, by_split, group_by_split, in_order, split_of, warn_if_merged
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
_ANN_FILE_REMEDY = (
    'Choose with ann_file (--ann-file): one file, or one a split as in {"train": ..., "validation": ...}.'
)


@dataclass
class SplitFile:
    """The annotation file of one split. `named_split` is what its name or the user calls it, if anything."""

    file: File
    document: CocoFile
    named_split: str | None
    report: Reporter

    @property
    def annotations(self) -> list[Annotation]:
        return self.document.annotations or []

    def place(self, number: int) -> Location:
        return Location(self.file, f"annotations[{number}] (id {self.annotations[number].id!r})")

    def image_place(self, number: int) -> Location:
        return Location(self.file, f"images[{number}] (id {self.document.images[number].id!r})")

    def uses(self, category_id: CocoId) -> bool:
        return any(plain_id(annotation.category_id) == category_id for annotation in self.annotations)


def find_splits(files: FileTree, ann_file: PathOption, kind: AnnotationKind, year: int | None) -> dict[str, SplitFile]:
    """Return the annotation file of each split: those that `ann_file` names, or else those of this kind and year."""
    if isinstance(ann_file, dict):
        splits = {name: _read_chosen(files, path, name) for name, path in by_split("ann_file", ann_file).items()}
    elif ann_file is not None:
        splits = _assign_splits([_read_chosen(files, ann_file)])
    else:
        splits = _assign_splits(_discover_files(files, kind, year))
    files.report.account_for(*(split.file for split in splits.values()))
    return {name: splits[name] for name in in_order(splits)}


def by_split_field(
    splits: Mapping[str, SplitFile], images: Mapping[str, list[File | None]], records: dict[str, list[Record]]
) -> dict[str, list[Record]]:
    """Divide the training records by the fields that tell each image's split. Warn of one that only may."""
    if (train := splits.get("train")) is None:
        return records
    extras = train.document.image_extras
    names = list(extras[0]) if extras and not records.keys() & {"validation"} else []
    if columns := find_split_columns(extras, names, "train", is_alone=len(records) == 1):
        stated = (stated_split(row, columns, train.image_place(number)) for number, row in enumerate(extras))
        split_of_file: dict[object, str] = dict(zip(images["train"], stated, strict=True))
        entries = [(split_of_file[record.origin] or "train", record) for record in records["train"]]
        entries += [(name, record) for name in records.keys() - {"train"} for record in records[name]]
        return group_by_split(entries, str, "", train.report)
    warn_of_split_fields(extras, train.file, train.report)
    return records


def _read_chosen(files: FileTree, path: str, split: str | None = None) -> SplitFile:
    file = files.file_option("ann_file", path)
    document = read_document(file, files.report, required=True)
    assert document is not None
    return SplitFile(file, document, _named_split(file) or (split if split and split_of(split) else None), files.report)


def _discover_files(files: FileTree, kind: AnnotationKind, year: int | None) -> list[SplitFile]:
    """Find the annotation files. Official ones go by name, so that none is parsed in vain, and others by content."""
    candidates = [file for file in files if file.suffix == ".json" and _name_allows(file.stem, kind, year)]
    found = []
    for file in _drop_outranked([file for file in candidates if files.wants(split_of(file.stem))], kind, files.report):
        with files.report.catching("unreadable_dataset", file, whole_file=True):
            if (
                (document := read_document(file, files.report, required=False))
                and (document.annotations is not None or document.categories or _OFFICIAL.fullmatch(file.stem))
                and _has_kind(document, kind)
            ):
                found.append(SplitFile(file, document, _named_split(file), files.report))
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
    taken = {_named_split(file) for file in usual}
    for file in candidates:
        split = _named_split(file)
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
                rival = next(other for other in usual if _named_split(other) == split)
                report.warning("left_out", file, f"Left out {file} in favour of {rival}. {_ANN_FILE_REMEDY}")


def _named_split(file: File) -> str | None:
    return split_of(f"{file.folder}/{file.stem}")


def _is_official(file: File) -> bool:
    return bool(_OFFICIAL.fullmatch(file.stem) or _LVIS.fullmatch(file.stem))


def _name_allows(stem: str, kind: AnnotationKind, year: int | None) -> bool:
    """Tell whether a file may be of this kind and year. Only an official name rules it out."""
    if not (official := _OFFICIAL.fullmatch(stem)):
        return True
    return official[1] in (kind, "image_info") and official[2] != "test-dev" and year in (None, int(official[3]))


def _has_kind(document: CocoFile, kind: AnnotationKind) -> bool:
    annotations = document.annotations or ()
    if not annotations:
        return True
    is_panoptic = bool(document.annotation_extras) and "segments_info" in document.annotation_extras[0]
    if is_panoptic or kind == "panoptic":
        return is_panoptic and kind == "panoptic"
    if kind == "person_keypoints":
        return any(len(annotation.keypoints) > len("null") for annotation in annotations)
    return (annotations[0].caption is not None) if kind == "captions" else not _is_caption(annotations[0])


def _is_caption(annotation: Annotation) -> bool:
    return annotation.caption is not None and annotation.category_id is None


def _assign_splits(found: list[SplitFile]) -> dict[str, SplitFile]:
    groups = group_by_split(((f.named_split, f) for f in found), lambda f: f.file, _ANN_FILE_REMEDY, found[0].report)
    for split, rivals in groups.items():
        are_official = all(_OFFICIAL.fullmatch(rival.file.stem) for rival in rivals)
        years = "For the official files, give year. " if are_official else ""
        single_file([rival.file for rival in rivals], f"the {split} split", years + _ANN_FILE_REMEDY)
    return {split: rivals[0] for split, rivals in groups.items()}


def find_images(
    files: FileTree, splits: dict[str, SplitFile], image_dir: PathOption, *, all_wanted: bool
) -> dict[str, list[File | None]]:
    """Return, for each split, the file of each of its images, or None where a fault has been reported.

    People fetch the official annotations of all splits and the images of one. So unless `all_wanted`, an official
    split that has not one image is left out, with a warning.
    """
    report = files.report
    folders = by_split("image_dir", image_dir) if isinstance(image_dir, dict) else dict.fromkeys(splits, image_dir)
    if unknown := set(folders) - set(splits):
        raise DataError(f"image_dir names the split {min(unknown)!r}, but the splits are {', '.join(splits)}.")
    finders = {
        folder: ImageFinder(
            _with_images(files if folder is None else files.folder_option("image_dir", folder).files), report, folder
        )
        for folder in {folders.get(name) for name in splits}
    }
    found = {}
    absent = {}
    for name, split in splits.items():
        folder = folders.get(name)
        images, missing = _match_images(split, finders[folder], near=split.file.folder if folder is None else "")
        explain = partial(_explain_missing, split, len(missing), finders[folder], folder or str(files.root))
        if missing and not all_wanted and not any(images) and _is_official(split.file):
            absent[name] = explain(missing[0])
            continue
        for number in missing:
            report.error("missing_image", split.image_place(number), explain(number))
        found[name] = images
        if split.named_split is None and not all_wanted:
            warn_if_merged({image.folder for image in images if image}, files.root, report)
    if absent and not any(found.values()):
        raise DataError(next(iter(absent.values())))
    for name, message in absent.items():
        problem = f"Left out the {name} split, which has none of its images."
        report.warning("left_out", splits[name].file, f"{problem} {message}")
    return found


def _with_images(files: Iterable[File]) -> Iterable[File]:
    """Return all files, since a COCO file may name images of any suffix, with those converted that need it."""
    return ({file.path: file for file in files} | {file.path: file for file in converted_files(files, True)}).values()


def _match_images(split: SplitFile, finder: ImageFinder, near: str) -> tuple[list[File | None], list[int]]:
    """Return the file of each image, and the positions of those that are missing."""
    images: list[File | None] = [None] * len(split.document.images)
    first_use: dict[str, Image] = {}
    missing = []
    for number, image in enumerate(split.document.images):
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
            images[number] = file
    return images, missing


def _explain_missing(split: SplitFile, count: int, finder: ImageFinder, searched: str, number: int) -> str:
    images = split.document.images
    namesakes = finder.namesakes(images[number].file_name)
    return (
        f"{split.image_place(number)} names {images[number].file_name!r}, which is not in {searched} "
        f"({count} of {len(images)} images are missing). "
        + (f"{namesakes[0]} has that name, but seems to belong to another folder or split. " if namesakes else "")
        + f"Add the image, take its entry out, or {finder.remedy}."
    )


@dataclass(frozen=True)
class CocoClasses:
    """The classes of all splits. `labels` maps each split's category ids to labels."""

    metainfo: Metainfo
    labels: dict[str, dict[CocoId, int]]

    def deviating_ids(self) -> dict[str, tuple[CocoId, ...]]:
        """Return the category id of each label, for the splits whose ids differ from the metainfo's."""
        usual = self.metainfo.category_ids
        deviating = {}
        for split, labels in self.labels.items():
            id_of = {label: category_id for category_id, label in labels.items()}
            if (ids := tuple(id_of.get(label, default) for label, default in enumerate(usual))) != usual:
                deviating[split] = ids
        return deviating


def unify_classes(splits: Mapping[str, SplitFile]) -> CocoClasses:
    """Match the splits' classes by name, since exports often number each anew, and order them by their first id."""
    for split in splits.values():
        _add_absent_categories(split)
    _share_names(splits.values())
    named = _categories_by_name(splits)
    placeholders = _find_placeholders(splits, named)
    first: dict[str, Category] = {}
    for categories in named.values():
        for name, category in categories.items():
            if name not in placeholders:
                first.setdefault(name, category)
    ids = {name: plain_id(category.id) for name, category in first.items()}
    names = sorted(first, key=lambda name: (isinstance(ids[name], str), ids[name], name))
    label_of = {name: label for label, name in enumerate(names)}
    metainfo = Metainfo(
        classes=tuple(names),
        palette=tuple(_class_color(first[name], label) for name, label in label_of.items()),
        category_ids=tuple(ids[name] for name in names),
        frequencies=_frequency_groups({name: first[name].frequency for name in names}),
    )
    labels = {
        split: {plain_id(category.id): label_of[name] for name, category in categories.items() if name in label_of}
        for split, categories in named.items()
    }
    return CocoClasses(metainfo, labels)


def _frequency_groups(letters: Mapping[str, object]) -> tuple[tuple[str, tuple[str, ...]], ...]:
    """Sort the classes into LVIS's groups, by the letter that each has."""
    groups = ("rare", "common", "frequent")
    found = tuple((group, tuple(name for name in letters if letters[name] == group[0])) for group in groups)
    return found if any(names for _, names in found) else ()


def _add_absent_categories(split: SplitFile) -> None:
    """Make the categories from the annotations where a file lists none, as MMPose allows."""
    if split.document.categories is None:
        ids = dict.fromkeys(plain_id(a.category_id) for a in split.annotations if a.category_id is not None)
        split.document.categories = [Category(category_id) for category_id in ids]


def _share_names(splits: Iterable[SplitFile]) -> None:
    """Give a category without a name the one that the other splits have for its id, if they agree."""
    categories = [category for split in splits for category in split.document.categories or ()]
    names: dict[CocoId, set[str]] = {}
    for category in filter(_stated_name, categories):
        names.setdefault(plain_id(category.id), set()).add(_stated_name(category))
    for category in categories:
        if not _stated_name(category) and len(known := names.get(plain_id(category.id), set())) == 1:
            (category.name,) = known


def _categories_by_id(split: SplitFile) -> dict[CocoId, Category]:
    by_id: dict[CocoId, Category] = {}
    for number, category in enumerate(split.document.categories or ()):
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


def _categories_by_name(splits: Mapping[str, SplitFile]) -> dict[str, dict[str, Category]]:
    """Return each split's categories by name. A name that several share gets their ids added, as in "crane (134)"."""
    kept = {}
    shared = set()
    for name, split in splits.items():
        by_id = _categories_by_id(split)
        counts = Counter(_class_name(category) for category in by_id.values())
        # An unused Roboflow parent often has the name of its only child, who keeps it.
        kept[name] = {
            i: c for i, c in by_id.items() if counts[_class_name(c)] == 1 or not _is_parent(c, split) or split.uses(i)
        }
        shared |= {text for text, count in Counter(map(_class_name, kept[name].values())).items() if count > 1}
    return {
        name: {
            f"{_class_name(c)} ({i})" if _class_name(c) in shared else _class_name(c): c for i, c in categories.items()
        }
        for name, categories in kept.items()
    }


def _find_placeholders(splits: Mapping[str, SplitFile], named: dict[str, dict[str, Category]]) -> set[str]:
    """Return the categories that are no classes: Roboflow's parent of all classes, if it has no annotations."""
    parents = {name for split in splits for name, c in named[split].items() if _is_parent(c, splits[split])}
    return {
        name
        for name in parents
        if not any(name in named[split] and splits[split].uses(plain_id(named[split][name].id)) for split in splits)
    }


def _is_parent(category: Category, split: SplitFile) -> bool:
    others = split.document.categories or ()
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


class ImageEntry(NamedTuple):
    """An image, with the positions of its annotations in `numbers`. Their ids often repeat, so they are not used."""

    split: SplitFile
    image: Image
    file: File
    key: str
    numbers: list[int]
    position: int

    def object_place(self, number: int) -> Location:
        return self.split.place(self.numbers[number])

    def read_row(self, options: ImageOptions, id_type: str, extra_fields: ExtraFields, report: Reporter) -> Row:
        image = self.image
        declared = (image.height, image.width) if image.height and image.width else None
        row = image_row(self.file, self.key, options, report, declared, f"{self.split.file} (image id {image.id!r})")
        extras = self.split.document.image_extras
        extra_columns = extra_fields.of(extras[self.position] if extras else {})
        return row | {"image_id": stored_id(image.id, id_type)} | extra_columns


def id_type(ids: Iterable[int | float | str]) -> str:
    return "int64" if all(isinstance(plain_id(value), int) for value in ids) else "string"


def stored_id(value: int | float | str, id_type: str) -> CocoId:
    return str(value) if id_type == "string" else plain_id(value)


def image_entries(split: SplitFile, files: list[File | None]) -> Iterator[ImageEntry]:
    """Yield each image that has a file and no faulty record, with its annotations."""
    images = split.document.images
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
            report.error(
                "missing_image", split.place(number), f"{problem}. Add that image, or take the annotation out."
            )
    if report.is_checking:
        _list_repeated_ids(split)
    uses = Counter(image.file_name for image in images)
    _warn_of_repeated_files(split)
    for position, (image, image_id, file) in enumerate(zip(images, ids, files, strict=True)):
        if file is not None and image_id not in faulty:
            key = image.file_name if uses[image.file_name] == 1 else f"{image.file_name}#{image.id}"
            yield ImageEntry(split, image, file, key, groups[image_id], position)


def _list_repeated_ids(split: SplitFile) -> None:
    firsts: dict[CocoId, int] = {}
    for number, annotation in enumerate(split.annotations):
        if annotation.id is not None and (first := firsts.setdefault(plain_id(annotation.id), number)) != number:
            problem = f"{split.place(number)} repeats the id of annotations[{first}]"
            split.report.warning(
                "repeated_id", split.place(number), f"{problem}. Both are read, but pycocotools would lose one."
            )


def _warn_of_repeated_files(split: SplitFile) -> None:
    names: dict[str, int] = {}
    for number, image in enumerate(split.document.images):
        if image.file_name and (first := names.setdefault(image.file_name, number)) != number:
            place = split.image_place(number)
            split.report.warning(
                "repeated_id", place, f"{place} names the same file as images[{first}]. Merge the two.", ""
            )
