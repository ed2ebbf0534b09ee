"""Images that are labelled by lines of a path and labels, or by ImageNet's lists for its validation images."""

import io
import re

from hfvision.errors import DataError
from hfvision.formats.files.file import File, only
from hfvision.formats.files.listing import excerpt
from hfvision.formats.files.text import Line, Table, read_lines, whole_number
from hfvision.formats.files.tree import FileTree
from hfvision.formats.image_folder.folders import Labelled
from hfvision.formats.image_folder.tables import TableOptions
from hfvision.formats.matching.image_finder import folded
from hfvision.formats.matching.lists import PairFinder, listed_splits
from hfvision.formats.matching.pairing import Pair
from hfvision.formats.matching.splits import PathOption, group_by_split, split_of
from hfvision.formats.records.class_names import plain_name
from hfvision.formats.records.findings import read_valid, remark

_LINE = re.compile(
    r"""["']?(.+?\.(?:jpe?g|png|bmp|gif|tiff?|webp|ppm|pgm|jp2))["']?(?:[\s,;]+(.*?)[\s,;]*)?""", re.IGNORECASE
)
_HEADER = re.compile(r"(file|image|img|path)\w*[\s,;]+(label|class|category|target)\w*", re.IGNORECASE)
_NUMBERS = re.compile(r"\d+([\s,;]+\d+)*")
_LIST_NAME = re.compile(r"(train|training|val|valid|validation|test)([_-]?(list|labels?|images))?|labels|image_?list")


def find_lists(files: FileTree, ann_file: PathOption) -> dict[File, str]:
    """The text files whose lines have an image's name and its labels, each with its split or ""."""
    if isinstance(ann_file, dict):
        lists = {file: split for split, file in listed_splits(files, "ann_file", ann_file).items()}
    else:
        usual = [file for file in files if file.suffix == ".txt" and _LIST_NAME.fullmatch(file.stem.lower())]
        chosen = [files.file_option("ann_file", ann_file)] if ann_file else [own for own in usual if _names_images(own)]
        lists = {file: split_of(f"{file.folder}/{file.stem}") or "" for file in chosen}
    return lists if any(file.suffix == ".txt" and _names_images(file, with_labels=True) for file in lists) else {}


def from_lists(lists: dict[File, str], images: list[File], options: TableOptions) -> dict[str, list[Labelled]]:
    finder, seen = PairFinder(Pair(file, None, file.stem) for file in images), dict[File, Line]()

    def entry(line: Line) -> tuple[str | None, Labelled]:
        if not (found := _LINE.fullmatch(line.text)):
            raise DataError(f"{line} is not the name of an image and its label. Correct it, or take it out.")
        image = finder.find(found[1], line, lists[line.file] or None).image
        if (first := seen.setdefault(image, line)) != line:
            raise DataError(f"{line} names {image}, and so does {first}. Keep one line, with all its labels.")
        labels = _labels((found[2] or "").strip("\"'"), options, line)
        return lists[line.file] or split_of(image.folder), Labelled(image, labels, line)

    lines = (line for file in lists for line in read_lines(file) if not _HEADER.fullmatch(line.text))
    entries = read_valid(lines, entry, "bad_annotation")
    for image in (image for image in images if image not in seen):
        remark("no_annotation", image, f"{image} is in no list, so a build leaves it out.")
    return group_by_split(entries, lambda own: own.image, "Name a file for each split with ann_file.")


def _labels(text: str, options: TableOptions, line: Line) -> tuple[str, ...]:
    """-1 stands for a hidden label. Several numbers may also be a size, a box or flags, so the user must say."""
    if text in ("", "-1"):
        return ()
    if options.label_separator:
        return tuple(filter(None, map(plain_name, text.split(options.label_separator))))
    if not _NUMBERS.fullmatch(text):
        if re.search(r"[,;|]", text):
            remark(
                "bad_annotation",
                line,
                f"{line}: {text!r} is read as one class. If it is several, give label_separator.",
            )
        return (plain_name(text),)
    labels = tuple(re.split(r"[\s,;]+", text))
    if len(labels) > 1 and not options.multilabel:
        raise DataError(f"{line} has {len(labels)} numbers. If each is a class of the image, set multilabel=True.")
    if len(set(labels)) < len(labels):
        raise DataError(f"{line} repeats a number. If these are flags, use a CSV file with label_column=[...].")
    return labels


def _names_images(file: File, with_labels: bool = False) -> bool:
    lines = (_LINE.fullmatch(line.strip()) for line in excerpt(file).split("\n")[:20])
    return any(found and (found[2] or not with_labels) for found in lines)


def with_imagenet_labels(files: FileTree, splits: dict[str, list[Labelled]]) -> dict[str, list[Labelled]]:
    """The validation images lie in one folder, and a file beside that has the WordNet id of each."""
    unlabelled = [entry for entry in splits.get("validation", ()) if not entry.labels]
    if not unlabelled or not (labels := _imagenet_labels(files)):
        return splits

    def labelled(entry: Labelled) -> Labelled:
        if entry.labels:
            return entry
        if (found := labels.get(folded(entry.image.stem))) is None:
            raise DataError(f"{entry.image} is not in {next(iter(labels.values()))[1].file}. Add it, or take it out.")
        return Labelled(entry.image, (found[0],), found[1])

    return splits | {"validation": read_valid(splits["validation"], labelled, "no_annotation", lambda own: own.image)}


def _imagenet_labels(files: FileTree) -> dict[str, tuple[str, Line]]:
    """By the stem of each image. The boxes that follow a label are left out."""
    if file := only(files.named("val_annotations.txt"), "the labels of Tiny ImageNet"):
        return dict(_stem_and_id(line, re.split(r"[\s,;]+", line.text)) for line in read_lines(file))
    if file := only(files.named("loc_val_solution.csv"), "the labels of ImageNet"):
        rows = Table(file, ("imageid", "predictionstring")).ragged()
        return dict(_stem_and_id(line, " ".join(cells).split()) for line, cells in rows)
    if file := only(files.named("ilsvrc2012_validation_ground_truth.txt"), "the labels of ImageNet"):
        ids, labels = _wordnet_ids(files, file), {}
        for count, line in enumerate(read_lines(file), 1):
            if (number := whole_number(line.text, line)) not in ids:
                raise DataError(f"{line} has {number}, which is no class of meta.mat. Get the development kit again.")
            labels[f"ilsvrc2012_val_{count:08d}"] = ids[number], line
        return labels
    return {}


def _stem_and_id(line: Line, cells: list[str]) -> tuple[str, tuple[str, Line]]:
    if len(cells) < 2:
        raise DataError(f"{line} is not the name of an image and its class. Correct it, or take it out.")
    return folded(cells[0].strip('"')).partition(".")[0], (cells[1].strip('"'), line)


def _wordnet_ids(files: FileTree, truth: File) -> dict[int, str]:
    """The development kit numbers the classes in an order of its own."""
    if not (file := only(files.named("meta.mat"), "ImageNet's list of classes")):
        raise DataError(f"{truth} has numbers that only meta.mat of the development kit explains. Add that.")
    try:
        from scipy.io import loadmat
    except ImportError:
        raise DataError(f"{file} is read by SciPy. Run `pip install scipy`, or add LOC_val_solution.csv.") from None
    try:
        synsets = loadmat(io.BytesIO(file.read()), squeeze_me=True)["synsets"]
        return {int(own["ILSVRC2012_ID"]): str(own["WNID"]) for own in synsets}
    except Exception as error:  # SciPy raises nearly anything at a damaged file
        raise DataError(f"{file} cannot be read: {error}. Get the development kit again.") from None
