"""Images that are labelled by the folders that they lie in, or by a CSV file."""

import re

from datasets import ClassLabel

from hfvision.errors import DataError, choices
from hfvision.formats.files.downloads import HUB, Download
from hfvision.formats.files.file import File, only
from hfvision.formats.files.text import Line, Table, column_name
from hfvision.formats.files.tree import FileTree
from hfvision.formats.matching.lists import PairFinder, listed_splits
from hfvision.formats.matching.pairing import IMAGE_FOLDERS, Pair
from hfvision.formats.matching.split_lists import splits_from_loose_lists
from hfvision.formats.matching.splits import USUAL_SPLITS, PathOption, group_by_split, is_split_name, split_of
from hfvision.formats.records.class_names import Classes, given_classes, label_finder, plain_name
from hfvision.formats.records.contents import Contents
from hfvision.formats.records.findings import note, read_valid, warn_or_note
from hfvision.formats.records.images import ExifOrientation, Sample, fixed_columns, image_files, image_records
from hfvision.formats.registry.declaration import Declaration
from hfvision.items.metainfo import with_classes
from hfvision.shards.schema import image_features
from hfvision.shards.split_names import standard_name

_FILE_COLUMNS = ("file_name", "filename", "file", "image", "image_name", "path", "filepath", "image_id", "id")
_LABEL_COLUMNS = ("label", "class", "category", "class_name", "target")
_TABLE_NAMES = re.compile(r"(metadata|labels|(train|training|val|valid|validation|test)(_labels)?)\.csv", re.IGNORECASE)

_Labelled = tuple[File, str | None, object]
"""An image, the name of its class if it has one, and the place that says so."""
_Tops = dict[str, list[tuple[list[str], File]]]
"""Files by the first folder of their paths, each with the rest of its path."""


def read_folder(
    files: FileTree,
    *,
    ann_file: PathOption = None,
    file_column: str | None = None,
    label_column: str | None = None,
    classes: Classes = None,
    exif_orientation: ExifOrientation = "auto",
) -> Contents:
    images = image_files(files)
    tables = _tables(files, ann_file, label_column)
    if tables:
        finder, seen = PairFinder(Pair(file, None, file.stem) for file in images), dict[File, Line]()
        rows = [
            row for split, table in tables for row in _from_table(table, split, finder, seen, file_column, label_column)
        ]
        for image in (image for image in images if image not in seen):
            note("no_annotation", image, f"{image} is in no row of the table, so a build leaves it out.")
        splits = group_by_split(rows, lambda entry: entry[0], "Name a file for each split with ann_file.")
    else:
        splits = _from_folders(files, images)
    if list(splits) == ["train"] and ann_file is None:
        splits = _by_loose_lists(files, splits["train"]) or splits
    return _contents(files, splits, given_classes(files, classes), exif_orientation)


def _by_loose_lists(files: FileTree, entries: list[_Labelled]) -> dict[str, list[_Labelled]]:
    by_image = {entry[0]: entry for entry in entries}
    # An image's path is its annotation.
    splits = splits_from_loose_lists(files, [Pair(image, image, image.stem) for image in by_image])
    return {split: [by_image[pair.image] for pair in pairs] for split, pairs in splits.items()}


def read_eurosat(files: FileTree) -> Contents:
    """It has no official splits. Where the usual lists lie beside it, they count."""
    images = [file for file in image_files(files) if file.suffix not in (".tif", ".tiff")]
    if not images:
        raise DataError(f"{files.root} holds no JPEG images. Use EuroSAT's RGB version: the 13 bands cannot be read.")
    everything = [entry for entries in _from_folders(files, images).values() for entry in entries]
    by_image, finder = {entry[0]: entry for entry in everything}, PairFinder(Pair(f, None, f.stem) for f in images)
    splits = {
        standard_name(name): [by_image[pair.image] for _, pair in finder.listed(file)]
        for name in ("train", "val", "test")
        if (file := only(files.named(f"eurosat-{name}.txt"), f"the list of the {name} split"))
    }
    return _contents(files, splits or {"train": everything}, _class_names({"all": everything}), "auto")


def _contents(
    files: FileTree, splits: dict[str, list[_Labelled]], classes: tuple[str, ...], exif_orientation: ExifOrientation
) -> Contents:
    classes = classes or _class_names(splits)
    if not classes:
        raise DataError(
            f"No image in {files.root} has a class. Put the images into a folder for each class, or name a CSV file "
            "with ann_file. Its first line must name a column of files and one of labels."
        )
    label_of = label_finder(classes)

    def label(name: str | None, place: object) -> int | None:
        if name is None:
            return None
        return label_of(int(name) if _is_number(name) and name not in classes else name, place)

    def sample(entry: _Labelled) -> Sample:
        return Sample(entry[0], fixed_columns(label=label(*entry[1:])))

    samples = {
        split: read_valid(own, sample, "bad_annotation", lambda entry: entry[2]) for split, own in splits.items()
    }
    features = image_features(label=ClassLabel(names=list(classes)))
    return Contents(features, with_classes("classification", classes), image_records(samples, exif_orientation))


def _is_number(name: str) -> bool:
    return name.isdecimal() and len(name) < 100


def _class_names(splits: dict[str, list[_Labelled]]) -> tuple[str, ...]:
    """Sorted as text, as torchvision's ImageFolder does. A table's numbers are sorted as numbers."""
    entries = [entry for found in splits.values() for entry in found if entry[1] is not None]
    names = {name for _, name, _ in entries if name is not None}
    numbers = all(map(_is_number, names)) and not any(isinstance(place, File) for _, _, place in entries)
    return tuple(sorted(names, key=int if numbers else str))


def _from_folders(files: FileTree, images: list[File]) -> dict[str, list[_Labelled]]:
    wrapper, tops = _by_top_folder([(file.path.split("/"), file) for file in images])
    if not _are_splits(tops):
        return {(files.split_of(wrapper) or "train").replace("trainval", "train"): _with_classes(tops, set())}
    inside = {top: _by_top_folder(paths)[1] for top, paths in tops.items()}
    classes = {name for folders in inside.values() if len(folders) > 1 for name in folders if name}
    entries = [
        (split_of(top) or (top if is_split_name(top) else None), entry)
        for top, folders in inside.items()
        for entry in _with_classes(folders, classes)
    ]
    return group_by_split(entries, lambda entry: entry[0], "Move it into the folder of a split.")


def _are_splits(tops: _Tops) -> bool:
    """A folder named train or test_tube is a class if it holds images, and lies among other classes."""
    named, others = [top for top in tops if split_of(top)], [top for top in tops if top and not split_of(top)]
    above_folders = any(all(len(parts) > 1 for parts, _ in tops[top]) for top in named)
    if above_folders and others and len(named) == 1:
        raise DataError(
            f"{tops[named[0]][0][1]} lies under {named[0]}, which may be a split or a class like {others[0]}. "
            "Move what is no split out of data_dir, or put all classes into one folder named train."
        )
    return above_folders or bool(named and not others)


def _by_top_folder(paths: list[tuple[list[str], File]]) -> tuple[str, _Tops]:
    """The folders around everything, and what is below those."""
    wrapper = []
    while paths and all(len(parts) > 2 and parts[0] == paths[0][0][0] for parts, _ in paths):
        wrapper.append(paths[0][0][0])
        paths = [(parts[1:], file) for parts, file in paths]
    tops: _Tops = {}
    for parts, file in paths:
        tops.setdefault(parts[0] if len(parts) > 1 else "", []).append((parts[1:], file))
    return "/".join(wrapper), tops


def _with_classes(tops: _Tops, known: set[str]) -> list[_Labelled]:
    """A lone folder such as test/images holds unlabelled images, unless it is `known` as a class."""
    if len(tops) == 1 and (top := next(iter(tops))) not in known and (top in ("", *IMAGE_FOLDERS) or split_of(top)):
        return [(file, None, file) for _, file in tops[top]]
    if loose := tops.get(""):
        message = f"Left out {len(loose)} image(s) that lie beside the folders of the classes, such as {loose[0][1]}."
        warn_or_note("left_out", loose[0][1], message)
    return [(file, plain_name(top), file) for top in sorted(tops) if top for _, file in tops[top]]


def _tables(files: FileTree, ann_file: PathOption, label_column: str | None) -> list[tuple[str | None, Table]]:
    """Each with the split that the user or its path gives it."""
    if isinstance(ann_file, dict):
        return [(split, Table(file)) for split, file in listed_splits(files, "ann_file", ann_file).items()]
    if ann_file:
        tables = [Table(files.file_option("ann_file", ann_file))]
    else:
        tables = [Table(file) for file in files if _TABLE_NAMES.fullmatch(file.name)]
        if not label_column and not any(set(table.header) & set(_LABEL_COLUMNS) for table in tables):
            return []
    return [(split_of(f"{table.file.folder}/{table.file.stem}"), table) for table in tables]


def _from_table(
    table: Table,
    split: str | None,
    finder: PairFinder,
    seen: dict[File, Line],
    file_column: str | None,
    label_column: str | None,
) -> list[tuple[str | None, _Labelled]]:
    names = _column(table, "file_column", file_column, _FILE_COLUMNS)
    has_labels = not {column_name(label_column or ""), *_LABEL_COLUMNS}.isdisjoint(table.header)
    unlabelled = split in ("test", "unlabeled") and not has_labels
    labels = None if unlabelled else _column(table, "label_column", label_column, _LABEL_COLUMNS)

    def read(line: Line, cells: dict[str, str]) -> tuple[str | None, _Labelled]:
        image = finder.find(cells[names], line, split).image
        if (first := seen.setdefault(image, line)) != line:
            raise DataError(f"{line} names {image}, and so does {first}. Add the image that is meant, or keep one row.")
        label = re.sub(r"^(\d+)\.0+$", r"\1", plain_name(cells[labels])) if labels else ""
        told = standard_name(cells.get("split", "").lower())
        if told and not is_split_name(told):
            raise DataError(f"{line} has the split {told!r}. Use letters, digits and _.")
        of_folders = (split_of(part, alone=True) for part in image.folder.split("/") if part != label)
        return told or split or next(filter(None, of_folders), None), (image, label or None, line)

    return read_valid(table, lambda row: read(*row), "bad_annotation", lambda row: row[0])


def _column(table: Table, option: str, chosen: str | None, usual: tuple[str, ...]) -> str:
    for name in (column_name(chosen),) if chosen else usual:
        if table.has(name):
            return name
    raise DataError(
        f"{table.file} has no column {chosen or usual[0]!r}. Name one with {option}. "
        f"{choices(chosen or '', table.header)}"
    )


_EUROSAT = [
    Download(f"{HUB}/torchgeo/eurosat/resolve/main/{name}", checksum, splits)
    for name, checksum, splits in (
        ("EuroSAT.zip", "c8fa014336c82ac7804f0398fcb19387", USUAL_SPLITS),
        ("eurosat-train.txt", "908f142e73d6acdf3f482c5e80d851b1", ("train",)),
        ("eurosat-val.txt", "95de90f2aa998f70a3b2416bfe0687b4", ("validation",)),
        ("eurosat-test.txt", "7ae5ab94471417b6e315763121e67c5f", ("test",)),
    )
]


DATASETS = {
    "image_folder": Declaration(read_folder, "label"),
    "eurosat": Declaration(read_eurosat, "label", _EUROSAT, own_names=r"2750|eurosat(?!-.*txt).*"),
}
