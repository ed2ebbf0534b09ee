"""Images with labels, from the folders that they lie in, from a table or from a list."""

from collections.abc import Collection
from dataclasses import replace

from datasets import List, Value

from hfvision.data.file_raster import TIFF_SUFFIXES
from hfvision.data.metainfo import Metainfo
from hfvision.errors import DataError
from hfvision.formats.common.annotations import Annotation, Splits, all_annotations, tag_contents, tag_labels
from hfvision.formats.common.class_names import ClassesOption, are_numbers, given_classes, names_of_numbers
from hfvision.formats.common.declaration import Declaration, Options
from hfvision.formats.common.downloads import HUB, Download
from hfvision.formats.common.extra_fields import ExtraFields
from hfvision.formats.common.file import File
from hfvision.formats.common.file_tree import FileTree, Fit, Listing, by_paths
from hfvision.formats.common.images import Sample, fixed_columns, image_contents, image_files
from hfvision.formats.common.parsers import read_lines
from hfvision.formats.common.records import Contents
from hfvision.formats.common.report import Reporter
from hfvision.formats.common.split_lists import PairFinder, annotations_by_loose_lists
from hfvision.formats.common.splits import USUAL_SPLITS, PathOption
from hfvision.formats.image_folder.class_folders import from_folders
from hfvision.formats.image_folder.label_lists import find_lists, from_lists, with_imagenet_labels
from hfvision.formats.image_folder.label_tables import Labelled, TableOptions, from_tables
from hfvision.shards.schema import standard_name

_EUROSAT_RGB_REVISION = "c877bcd43f099cd0196738f714544e355477f3fd"
_EUROSAT_REVISION = "1ce6f1bfb56db63fd91b6ecc466ea67f2509774c"
_RGB = _EUROSAT_RGB_REVISION, "EuroSAT.zip", "c8fa014336c82ac7804f0398fcb19387", USUAL_SPLITS
_ALL_BANDS = _EUROSAT_REVISION, "EuroSATallBands.zip", "5ac12b3b2557aa56e1826e981e8e200e", USUAL_SPLITS
_LISTS = (
    (_EUROSAT_REVISION, "eurosat-train.txt", "908f142e73d6acdf3f482c5e80d851b1", ("train",)),
    (_EUROSAT_REVISION, "eurosat-val.txt", "95de90f2aa998f70a3b2416bfe0687b4", ("validation",)),
    (_EUROSAT_REVISION, "eurosat-test.txt", "7ae5ab94471417b6e315763121e67c5f", ("test",)),
)


def read_folder(
    files: FileTree,
    *,
    ann_file: PathOption = None,
    file_column: str | None = None,
    label_column: str | list[str] | None = None,
    label_separator: str | None = None,
    multilabel: bool = False,
    classes: ClassesOption = None,
) -> Contents:
    """Label the images by a table, or else by a list, or else by their folders."""
    report = files.report
    images = _find_images(files)
    options = TableOptions(file_column, label_column, label_separator, multilabel, given_classes(files, classes))
    lists = {} if file_column or label_column else find_lists(files, ann_file)
    has_class_folders = _has_class_folders(files, images)
    # A list that the user has not named yields to a table and to folders of classes.
    tables = None
    if not (lists and ann_file):
        tables = from_tables(files, images, ann_file, options, has_class_folders or bool(lists))
    if lists and not tables and (ann_file or not has_class_folders):
        splits = from_lists(lists, images, options, report)
        names = given_classes(files, classes, "classes.txt") or _class_names(splits)
        return tag_contents(files, splits, names, multilabel)
    if not tables and label_separator:
        raise DataError(
            f"label_separator is given, but no table or list is read in {files.root}. Name it with ann_file."
        )
    if not tables:
        for file in lists:
            message = f"The classes are the folders' names, not the labels in {file}."
            report.warning("left_out", file, f"{message} To use those, name it with ann_file.")
        tables = Labelled(with_imagenet_labels(files, from_folders(files, images, report, classes is None)))
    splits = tables.splits
    if list(splits) == ["train"] and ann_file is None:
        splits = annotations_by_loose_lists(files, splits["train"]) or splits
    if tables.are_captions:
        return _caption_contents(files, splits)
    of_tables = {tag for entry in all_annotations(splits) if not isinstance(entry.place, File) for tag in entry.tags}
    names = options.classes or names_of_numbers(files, of_tables) or _class_names(splits, tables.listed)
    return tag_contents(files, splits, names, multilabel or isinstance(label_column, list))


def _caption_contents(files: FileTree, splits: Splits) -> Contents:
    """Make a dataset whose captions are the images' tags."""
    extras = ExtraFields((entry.attributes for entry in all_annotations(splits)), files)

    def sample(entry: Annotation) -> Sample:
        return Sample(entry.image, fixed_columns(captions=list(entry.tags), **extras.of(entry.attributes)))

    samples = {split: list(map(sample, entries)) for split, entries in splits.items()}
    columns = {"captions": List(Value("string")), **extras.features}
    return image_contents(files, Metainfo(task="captioning"), samples, columns)


def _find_images(files: FileTree) -> list[File]:
    """Return the images. Arrays count only where there is nothing else, since they are often annotations."""
    return image_files(files) or image_files(files, with_arrays=True)


def _has_class_folders(files: FileTree, images: list[File]) -> bool:
    try:
        splits = from_folders(files, images, Reporter("check"))  # their flaws are told only if they are used
    except DataError:
        return False
    return len(tag_labels(splits)) > 1


def read_eurosat(files: FileTree) -> Contents:
    """Read EuroSAT, whose native pixels are 13 bands. It has no official splits, so the usual lists count if there."""
    is_native = files.options.pixels == "native"
    images = [file for file in image_files(files) if (file.suffix in TIFF_SUFFIXES) == is_native]
    if not images and is_native:
        raise DataError(f'{files.root} holds no TIFFs. Add EuroSATallBands.zip, or leave out pixels="native".')
    if not images:
        raise DataError(f'{files.root} holds no JPEG images. For the TIFFs with all 13 bands, give pixels="native".')
    everything = all_annotations(from_folders(files, images, files.report))
    # The lists name the JPEGs.
    by_image = {
        replace(entry.image, path=f"{entry.image.folder}/{entry.image.stem}.jpg") if is_native else entry.image: entry
        for entry in everything
    }
    finder = PairFinder.of_images(by_image)
    splits = {}
    for name in ("train", "val", "test"):
        if file := files.one(f"eurosat-{name}.txt", f"the list of the {name} split"):
            listed = finder.read_list(read_lines(file), files.report, standard_name(name))
            splits[standard_name(name)] = [by_image[pair.image] for pair in listed.values()]
    return tag_contents(files, splits or {"train": everything}, _class_names({"all": everything}))


def _class_names(splits: Splits, listed: Collection[str] = ()) -> tuple[str, ...]:
    """Sort the class names as text, as torchvision's ImageFolder does, but a table's numbers as numbers."""
    entries = [entry for entry in all_annotations(splits) if entry.tags]
    names = {*listed, *tag_labels(splits)}
    by_number = are_numbers(names) and not any(isinstance(entry.place, File) for entry in entries)
    return tuple(sorted(names, key=int if by_number else str))


def _eurosat_files(options: Options) -> list[Download]:
    return [
        Download(f"{HUB}/torchgeo/eurosat/resolve/{revision}/{name}", checksum, splits)
        for revision, name, checksum, splits in (_ALL_BANDS if options.get("pixels") == "native" else _RGB, *_LISTS)
    ]


def _sniff(listing: Listing) -> Fit:
    return Fit.IMAGES.when(_find_images(listing.files))


DATASETS = {
    "image_folder": Declaration(
        read_folder, "label, labels", sniff=_sniff, passes_over=r"/n\d{8}_boxes\.txt$|loc_\w+\.(txt|csv)$|devkit"
    ),
    "eurosat": Declaration(
        read_eurosat,
        "label",
        _eurosat_files,
        passes_over=r"(^|/)(2750|tif)/",  # each image is there as a JPEG and as a TIFF
        official_names=r"2750|ds|eurosat(?!-.*txt).*",
        sniff=by_paths(r"/2750/|/sentinel_2/tif/|/eurosat-train\.txt$"),
    ),
}
