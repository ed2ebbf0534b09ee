"""The driver of annotation formats. It finds their files and images, and assigns splits and classes.

A format only parses one file: a document that names its images, or the text file of one image.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from hfvision.errors import DataError
from hfvision.formats.common.annotations import (
    Annotation,
    LabelType,
    Shape,
    Splits,
    all_annotations,
    join_poses,
    shape_contents,
    shape_labels,
    tag_contents,
)
from hfvision.formats.common.class_names import ClassesOption, given_classes
from hfvision.formats.common.file import File
from hfvision.formats.common.file_tree import FileTree, Fit, Listing, excerpt
from hfvision.formats.common.images import image_files
from hfvision.formats.common.pairs import FilePairs, ImageFinder, Pair, Stems, find_pairs, fold_name, plain_stems
from hfvision.formats.common.parsers import read_label_lines
from hfvision.formats.common.records import Contents
from hfvision.formats.common.split_lists import apply_loose_lists, listed_splits
from hfvision.formats.common.splits import (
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
        fits: Tells from an excerpt whether a file is one. With `has_file_an_image`, so does the name of an image.
        parse: Takes a `Document`. Its keyword-only parameters are further options.
        sort_key: Orders the classes that no document lists.
    """

    what: str
    suffixes: tuple[str, ...]
    fits: Callable[[str], object]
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
        searched = files if image_dir is None else files.folder_option("image_dir", image_dir).files
        images = ImageFinder(image_files(searched), files.report, image_dir)
        by_name = defaultdict(list)
        for image in images.files:
            by_name[image.stem].append(image)
            by_name[image.name].append(image)
        found = self._find_documents(files, ann_file, by_name, takes_any=bool(options.get("columns")))
        given = given_classes(files, classes)
        listed = Listed()
        shared: dict[str, Any] = {}
        entries = []
        for file, split in found.items():
            document = Document(
                file, files, images, split, isinstance(ann_file, dict), len(found) == 1, given, listed, shared
            )
            is_of_one = file.stem in by_name or self.has_file_an_image
            files.report.account_for(file, *by_name.get(file.stem, ()))
            with files.report.catching("bad_annotation" if is_of_one else "unreadable_dataset", file, not is_of_one):
                parsed = self.parse(document, **options)
                entries += [(document, entry._replace(shapes=join_poses(entry.shapes))) for entry in parsed]
        splits = _name_answers(_assign_splits(files, entries))
        tags = {tag for annotation in all_annotations(splits) for tag in annotation.tags}
        drawn = shape_labels(splits)
        by_tags = label_type == "tags" or (label_type is None and bool(tags) and not drawn)
        order = dict.fromkeys(listed.order(by_tags, drawn))
        if not (given := given or (*order, *sorted((tags if by_tags else drawn) - order.keys(), key=self.sort_key))):
            raise DataError(
                f"Nothing is labelled in {', '.join(map(str, list(found)[:3]))}. Export the annotations too."
            )
        if by_tags:
            return tag_contents(files, splits, given)
        return shape_contents(files, splits, given, rotated_boxes, bones=listed.bones)

    def sniff(self, listing: Listing) -> Fit:
        return Fit.FORMAT.when(any(self.fits(text) for suffix in self.suffixes for _, text in listing.excerpts(suffix)))

    def _find_documents(
        self, files: FileTree, ann_file: PathOption, image_names: Collection[str], takes_any: bool
    ) -> dict[File, str | None]:
        """Return the annotation files, each with the split that the user or its path gives."""
        if isinstance(ann_file, dict):
            return {file: split for split, file in listed_splits(files, "ann_file", ann_file).items()}

        def fits(file: File) -> object:
            return takes_any or (self.has_file_an_image and file.stem in image_names) or self.fits(excerpt(file))

        if ann_file is not None:
            found = [files.file_option("ann_file", ann_file)]
        elif not (found := [file for file in files if file.suffix in self.suffixes and fits(file)]):
            raise DataError(f"{files.root} holds no {self.what}. Check data_dir, or name the file with ann_file.")
        # The file of an image that is called test1.jpg tells no split by its name.
        is_named = {file: not self.has_file_an_image and file.stem not in image_names for file in found}
        return {file: files.split_of(f"{file.folder}/{file.stem}" if is_named[file] else file.folder) for file in found}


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
    by_image = {entry.image: entry for _, entry in found}
    pairs = FilePairs([(split, Pair(entry.image, entry.image, entry.image.stem)) for split, entry in found], [], files)
    if (by_lists := apply_loose_lists(pairs)) is not pairs:
        found = [(split, by_image[pair.image]) for split, pair in by_lists.found]
    if not any(split for split, _ in found):
        warn_if_merged({entry.image.folder for _, entry in found}, files.root, report)
    return group_by_split(found, lambda entry: entry.place, "Name each split's file with ann_file.", report)


def _name_answers(splits: Splits) -> Splits:
    """Name tags by their answers or, if two questions share an answer such as "yes", by their questions too."""
    asked = {tag for annotation in all_annotations(splits) for tag in annotation.tags}
    names = {tag: tag.rpartition(AFTER_QUESTION)[2] for tag in asked}
    if len(set(names.values())) < len(names):
        names = {tag: tag.replace(AFTER_QUESTION, ": ") for tag in asked}
    return {
        split: [entry._replace(tags=[names[tag] for tag in entry.tags]) for entry in found]
        for split, found in splits.items()
    }


def _says_the_same(first: Annotation, second: Annotation) -> bool:
    """Tell whether two annotations are equal, as in an export that was saved in two forms."""
    said = [([shape[:3] for shape in entry.shapes], entry.tags) for entry in (first, second)]
    return said[0] == said[1]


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
        splits = {
            split: report.read_each(found, read, lambda pair: pair.annotation)
            for split, found in pairs.annotated_splits(keep_unlabelled_test=True).items()
        }
        names = given_classes(files, classes) or self.usual_classes(shape_labels(splits))
        return shape_contents(
            files, splits, names, self.rotated_boxes, self.fields, category_ids=() if classes else self.category_ids
        )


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
