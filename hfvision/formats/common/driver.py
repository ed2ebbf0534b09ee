"""The driver of annotation formats. It finds their files and images, and assigns splits and classes.

A format only parses one file: a document that names its images, or the text file of one image.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any

from hfvision.errors import DataError
from hfvision.formats.common.annotations import (
    Annotation,
    LabelType,
    Shape,
    Splits,
    join_poses,
    shape_contents,
    shape_labels,
    tag_contents,
    tag_labels,
)
from hfvision.formats.common.class_names import ClassesOption, given_classes, names_of_numbers
from hfvision.formats.common.declaration import Declaration
from hfvision.formats.common.file import File
from hfvision.formats.common.file_tree import FileTree, Fit, Listing, excerpt, has_all
from hfvision.formats.common.images import image_files
from hfvision.formats.common.pairs import FilePairs, ImageFinder, Pair, Stems, find_pairs, fold_name, plain_stems
from hfvision.formats.common.parsers import read_label_lines
from hfvision.formats.common.records import Contents
from hfvision.formats.common.report import ReportedError
from hfvision.formats.common.split_lists import annotations_by_loose_lists, apply_loose_lists
from hfvision.formats.common.splits import (
    HELD_OUT,
    IMAGE_FOLDERS,
    LABEL_FOLDERS,
    PathOption,
    group_by_split,
    lies_in,
    split_of,
    warn_if_merged,
)

AFTER_QUESTION = "\0"
"""In a tag, it may part the question that was asked from its answer."""

_NO_LABELS = ("classes", "class_names", "labels", "readme", "license")


@dataclass
class Listed:
    """What the documents say beside their annotations.

    Attributes:
        classes, tags: Those of objects and those of images, in their order.
        optional: Those of `classes` that count only if an object has them.
        bones: The pairs of keypoints that are joined.
    """

    classes: list[str] = field(default_factory=list)
    tags: list[str] = field(default_factory=list)
    optional: set[str] = field(default_factory=set)
    bones: list[tuple[str, str]] = field(default_factory=list)

    def order(self, by_tags: bool, drawn: set[str]) -> list[str]:
        """Return the listed classes of a dataset of tags, or of one of objects."""
        return self.tags if by_tags else [name for name in self.classes if name in drawn or name not in self.optional]


@dataclass
class Document:
    """One annotation file, as a format gets it.

    Attributes:
        split: The one that its path names or, with `is_split_given`, the user.
        is_alone: Whether it is the only document.
        classes: Those that the user has given.
        listed: Is shared by all documents, and filled in by the format. So is `shared`, for its own ends.
    """

    file: File
    files: FileTree
    images: ImageFinder
    split: str | None
    is_split_given: bool
    is_alone: bool
    classes: tuple[str, ...]
    listed: Listed
    shared: dict[str, Any]

    def __post_init__(self) -> None:
        self.report = self.files.report

    def image(self, name: str, place: object, *other_names: str, split: str | None = None) -> File:
        """Return the image that the document names at `place`, or raise DataError."""
        return self.images.require([name, *other_names], self.file.folder, split or self.split, place)


@dataclass(frozen=True)
class DocumentFormat:
    """Reads files that name their images.

    Attributes:
        what: Such a file, for messages.
        mark: A pattern that an excerpt of such a file has, or a function that tells. With `has_file_an_image`, the
            name of an image tells too.
        parse: Takes a `Document`. Its keyword-only parameters are further options.
        sort_key: Orders the classes that no document lists.
    """

    what: str
    suffixes: tuple[str, ...]
    mark: str | Callable[[str], bool]
    parse: Callable[..., Iterable[Annotation]]
    has_file_an_image: bool = False
    sort_key: Callable[[str], Any] = str

    def __call__(
        self,
        files: FileTree,
        *,
        ann_file: PathOption = None,
        image_dir: str | None = None,
        classes: ClassesOption = None,
        label_type: LabelType = None,
        rotated_boxes: bool | None = None,
        **options: Any,
    ) -> Contents:
        images = ImageFinder(image_files(files.folder_option("image_dir", image_dir).files), files.report, image_dir)
        by_name = defaultdict(list)
        for image in images.files:
            by_name[image.stem].append(image)
            by_name[image.name].append(image)
        found = self._find_documents(files, ann_file, by_name, takes_any=bool(options.get("columns")))
        given = given_classes(files, classes)
        listed = Listed()
        shared: dict[str, Any] = {}
        entries = []
        is_split_given = isinstance(ann_file, dict)
        for file, split in found.items():
            document = Document(file, files, images, split, is_split_given, len(found) == 1, given, listed, shared)
            is_of_one = file.stem in by_name or self.has_file_an_image
            files.report.account_for(file, *by_name.get(file.stem, ()))
            with files.report.catching("bad_annotation" if is_of_one else "unreadable_dataset", file, not is_of_one):
                parsed = self.parse(document, **options)
                entries += [(document, entry._replace(shapes=join_poses(entry.shapes))) for entry in parsed]
        splits = _name_answers(_assign_splits(files, _split_by_tags(entries, listed)))
        tags = tag_labels(splits)
        drawn = shape_labels(splits)
        by_tags = label_type == "tags" or (label_type is None and bool(tags) and not drawn)
        order = dict.fromkeys(filter(None, listed.order(by_tags, drawn)))
        used = tags if by_tags else drawn
        names = given or (() if order else names_of_numbers(files, used))
        names = names or (*order, *sorted(used - order.keys(), key=self.sort_key))
        if not names and files.report.is_checking and files.report.has_errors:
            raise ReportedError
        if not names:
            where = ", ".join(map(str, list(found)[:3]))
            raise DataError(f"Nothing is labelled in {where}. Export the annotations too.")
        if by_tags:
            return tag_contents(files, splits, names)
        return shape_contents(files, splits, names, rotated_boxes, bones=listed.bones)

    def declare(self, task: str, passes_over: str = "") -> Declaration:
        return Declaration(self, task, sniff=self._sniff, passes_over=passes_over)

    def _fits(self, text: str) -> bool:
        return has_all(text, self.mark) if isinstance(self.mark, str) else self.mark(text)

    def _sniff(self, listing: Listing) -> Fit:
        texts = (text for suffix in self.suffixes for _, text in listing.excerpts(suffix))
        return Fit.FORMAT.when(any(map(self._fits, texts)))

    def _find_documents(
        self, files: FileTree, ann_file: PathOption, image_names: Collection[str], takes_any: bool
    ) -> dict[File, str | None]:
        """Return the annotation files, each with the split that the user or its path gives."""

        def fits(file: File) -> bool:
            return takes_any or (self.has_file_an_image and file.stem in image_names) or self._fits(excerpt(file))

        def named_split(file: File) -> str | None:
            is_of_image = self.has_file_an_image or file.stem in image_names  # test1.jpg tells no split by its name
            return files.split_of(file.folder if is_of_image else f"{file.folder}/{file.stem}")

        usual = (file for file in files if file.suffix in self.suffixes and fits(file))
        if not (found := files.annotation_files(ann_file, usual, named_split)):
            raise DataError(f"{files.root} holds no {self.what}. Check data_dir, or name the file with ann_file.")
        return found


def _split_by_tags(entries: list[tuple[Document, Annotation]], listed: Listed) -> list[tuple[Document, Annotation]]:
    """Take tags such as "train" and "val" as splits. One such word may be a class, unless the images have shapes."""
    tags = {tag for _, entry in entries for tag in entry.tags}
    splits = {tag: split for tag in tags if (split := split_of(re.split(f"{AFTER_QUESTION}|: ", tag)[-1], alone=True))}
    has_shapes = any(entry.shapes for _, entry in entries)
    if len(set(splits.values())) < 2 and not (has_shapes and splits.keys() & {"val", "validation", "test"}):
        return entries
    listed.tags = [tag for tag in listed.tags if tag not in splits]

    def with_split(document: Document, entry: Annotation) -> Annotation:
        named = [splits[tag] for tag in entry.tags if tag in splits]
        named.append(entry.split or document.split or split_of(entry.image.folder) or "train")
        split = document.split if document.is_split_given else next((s for s in named if s in HELD_OUT), named[0])
        return entry._replace(split=split, tags=[tag for tag in entry.tags if tag not in splits])

    return [(document, with_split(document, entry)) for document, entry in entries]


def _assign_splits(files: FileTree, entries: Sequence[tuple[Document, Annotation]]) -> Splits:
    """Split images as their annotations say, or else their documents, their folders or lists such as val.txt."""
    report = files.report
    in_named = {entry.image.location for document, entry in entries if document.split}
    seen: dict[tuple[str, str | None], tuple[File, Annotation]] = {}
    for document, entry in entries:
        if not document.split and entry.image.location in in_named:
            message = f"Left out {document.file}, since the files of the splits have its images."
            report.warning("left_out", document.file, message, "combined")
            continue
        split = entry.split or document.split or split_of(entry.image.folder)
        file, first = seen.setdefault((entry.image.location, split), (document.file, entry))
        if first is not entry and file != document.file and _says_the_same(first, entry):
            report.warning("left_out", document.file, f"Left out {entry.place}, which repeats {first.place}.", "copy")
        elif first is not entry:
            remedy = "Keep one." if file == document.file else "Keep one, or name one file with ann_file."
            message = f"{entry.image} is annotated by {first.place} and by {entry.place}. {remedy}"
            report.error("repeated_id", entry.place, message)
    found = [(split, entry) for (_, split), (_, entry) in seen.items()]
    holds_out = any(split in HELD_OUT for split, _ in found)
    if not holds_out and (by_lists := annotations_by_loose_lists(files, (entry for _, entry in found))):
        found = [(split, entry) for split, listed in by_lists.items() for entry in listed]
    if not any(split for split, _ in found):
        warn_if_merged({entry.image.folder for _, entry in found}, files.root, report)
    return group_by_split(found, lambda entry: entry.place, "Name each split's file with ann_file.", report)


def _name_answers(splits: Splits) -> Splits:
    """Name tags by their answers or, if two questions share an answer such as "yes", by their questions too."""
    asked = tag_labels(splits)
    names = {tag: tag.rpartition(AFTER_QUESTION)[2] for tag in asked}
    if len(set(names.values())) < len(names):
        names = {tag: tag.replace(AFTER_QUESTION, ": ") for tag in asked}
    return {
        split: [entry._replace(tags=[names[tag] for tag in entry.tags]) for entry in found]
        for split, found in splits.items()
    }


def _says_the_same(first: Annotation, second: Annotation) -> bool:
    """Tell whether two annotations are equal, as in an export that was saved in two forms."""
    return first.tags == second.tags and [shape[:3] for shape in first.shapes] == [shape[:3] for shape in second.shapes]


@dataclass(frozen=True)
class LabelFileFormat:
    """Reads a text file for each image, with a line for each object.

    Attributes:
        parse_line: Takes a line and the reporter. It returns None for a line that is no object.
        fields: The features of the shapes' `fields`.
        usual_classes: Gives all classes from those that occur.
        other_folders: Those whose text files are no labels.
        category_ids: The numbers that the files have for the usual classes.
    """

    parse_line: Callable[..., Shape | None]
    fields: Mapping[str, Any]
    usual_classes: Callable[[set[str]], tuple[str, ...]]
    other_folders: tuple[str, ...] = ()
    rotated_boxes: bool = False
    category_ids: tuple[int, ...] = ()

    def __call__(
        self,
        files: FileTree,
        *,
        image_dir: PathOption = None,
        ann_dir: PathOption = None,
        classes: ClassesOption = None,
    ) -> Contents:
        report = files.report

        def read(pair: Pair) -> Annotation:
            shapes = report.read_all(read_label_lines(pair.annotation), partial(self.parse_line, report=report))
            return Annotation(pair.image, pair.annotation or pair.image, list(filter(None, shapes)))

        pairs = apply_loose_lists(find_label_files(files, image_dir, ann_dir, self.other_folders))
        splits = report.read_splits(pairs.annotated_splits(keep_unlabelled_test=True), read, attrgetter("annotation"))
        names = given_classes(files, classes) or self.usual_classes(shape_labels(splits))
        category_ids = () if classes else self.category_ids
        return shape_contents(files, splits, names, self.rotated_boxes, self.fields, category_ids=category_ids)


def find_label_files(
    files: FileTree, image_dir: PathOption, ann_dir: PathOption, other_folders: Collection[str] = ()
) -> FilePairs:
    """Pair images with their .txt label files. Text files in `other_folders` are no labels."""
    image_stems = {fold_name(file.stem) for file in image_files(files)}

    def images(found: list[File], folder_is_named: bool) -> Stems:
        found = image_files(found)
        usual = [file for file in found if lies_in(IMAGE_FOLDERS, file)]
        return plain_stems(found if folder_is_named else usual or found)

    def is_label(file: File, folder_is_named: bool) -> bool:
        if file.folder_name in ("meta", *other_folders):  # DOTA v2 has the origin of each image there
            return False
        if fold_name(file.stem) in image_stems:
            return True
        if file.stem.lower().partition(".")[0] in _NO_LABELS or split_of(file.stem, alone=True):
            return False
        return folder_is_named or lies_in(LABEL_FOLDERS, file)

    def labels(found: list[File], folder_is_named: bool) -> Stems:
        return plain_stems(file for file in found if file.suffix == ".txt" and is_label(file, folder_is_named))

    pairs = find_pairs(files, {"image_dir": image_dir, "ann_dir": ann_dir}, images, labels)
    unlabelled = {pair.stem for pair in pairs if not pair.annotation}
    if astray := [file for file in pairs.orphans if file.stem in unlabelled]:
        namesakes = ", ".join(str(file) for file in astray if file.stem == astray[0].stem)
        raise DataError(
            f"It is not clear which image and which of {namesakes} belong together. Name the folders with image_dir "
            "and ann_dir, for each split if need be."
        )
    if not any(pair.annotation for pair in pairs):
        remedy = "Check image_dir and ann_dir" if ann_dir else "Name the two folders with image_dir and ann_dir"
        raise DataError(f"No image in {files.root} has a .txt file of its name. {remedy}, or check data_dir.")
    return pairs
