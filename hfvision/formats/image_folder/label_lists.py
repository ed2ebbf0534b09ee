"""Images that are labelled by lines of a path and labels, or by ImageNet's lists."""

import io
import re
from collections.abc import Iterable
from operator import attrgetter

from hfvision.errors import DataError
from hfvision.formats.common.annotations import Annotation
from hfvision.formats.common.class_names import plain_name
from hfvision.formats.common.file import File
from hfvision.formats.common.file_tree import FileTree, excerpt
from hfvision.formats.common.pairs import fold_name
from hfvision.formats.common.parsers import Line, read_lines, whole_number
from hfvision.formats.common.report import OptionError, Reporter
from hfvision.formats.common.split_lists import PairFinder
from hfvision.formats.common.splits import PathOption, split_of, split_of_file
from hfvision.formats.common.tables import (
    Table,
)
from hfvision.formats.image_folder.label_tables import TableOptions, group_entries

_LINE = re.compile(
    r"""["']?(.+?\.(?:jpe?g|png|bmp|gif|tiff?|webp|ppm|pgm|jp2))["']?(?:[\s,;]+(.*?)[\s,;]*)?""", re.IGNORECASE
)
_LABEL_FIRST = re.compile(r"(\d+)[\s,;]+(.+\.[A-Za-z]\w+)")
_HEADER = re.compile(r"(file|image|img|path)\w*[\s,;]+(label|class|category|target)\w*", re.IGNORECASE)
_NUMBERS = re.compile(r"\d+([\s,;]+\d+)*")
_LIST_NAME = re.compile(r"(train|training|val|valid|validation|test)([_-]?(list|labels?|images))?|labels|image_?list")


def find_lists(files: FileTree, ann_file: PathOption) -> dict[File, str | None]:
    """Find the text files whose lines have an image's name and its labels, each with its split."""
    texts = (file for file in files if file.suffix == ".txt" and _LIST_NAME.fullmatch(file.stem.lower()))
    lists = files.annotation_files(ann_file, filter(_first_entries, texts), split_of_file)
    texts = (file for file in lists if file.suffix == ".txt")
    has_labels = (_has_label_first(file, files) or any(found[2] for found in _first_entries(file)) for file in texts)
    return lists if any(has_labels) else {}


def from_lists(
    lists: dict[File, str | None], images: list[File], options: TableOptions, report: Reporter
) -> dict[str, list[Annotation]]:
    """Label and split the images by lists whose lines have a path and labels."""
    finder = PairFinder.of_images(images)
    seen = dict[File, Line]()
    with_label_first = {file for file in lists if _has_label_first(file, images)}

    def read(line: Line) -> Annotation:
        text = _LABEL_FIRST.sub(r"\2 \1", line.text) if line.file in with_label_first else line.text
        if not (found := _LINE.fullmatch(text)):
            raise DataError(f"{line} is not the name of an image and its label. Correct it, or take it out.")
        image = finder.find(found[1], line, lists[line.file]).image
        if (first := seen.setdefault(image, line)) != line:
            raise DataError(f"{line} names {image}, and so does {first}. Keep one line, with all its labels.")
        labels = _line_labels((found[2] or "").strip("\"'"), options, line)
        return Annotation(image, line, tags=labels, split=lists[line.file] or split_of(image.folder))

    lines = (line for file in lists for line in read_lines(file) if not _HEADER.fullmatch(line.text))
    entries = report.read_each(lines, read)
    report.account_for(*lists, *seen)
    return group_entries(entries, report)


def _line_labels(text: str, options: TableOptions, line: Line) -> tuple[str, ...]:
    """Parse a line's labels. -1 is a hidden one. Several numbers need `multilabel`, as they may be a box or flags."""
    if text in ("", "-1"):
        return ()
    if options.label_separator:
        return tuple(filter(None, map(plain_name, text.split(options.label_separator))))
    if not _NUMBERS.fullmatch(text):
        if options.label_separator is None and (mark := re.search(r"[,;|]", text)):
            raise OptionError(
                f"{line}: {text!r} may be one class or several. For several, give label_separator={mark[0]!r}, and "
                "for one, label_separator=''."
            )
        return (plain_name(text),)
    labels = tuple(re.split(r"[\s,;]+", text))
    if len(labels) > 1 and not options.multilabel:
        boxes = "If they are boxes, write a table that box_csv reads, with a row for each. " if len(labels) > 3 else ""
        raise DataError(f"{line} has {len(labels)} numbers. {boxes}If each is a class, set multilabel=True.")
    if len(set(labels)) < len(labels):
        raise DataError(f"{line} repeats a number. If these are flags, use a CSV file with label_column=[...].")
    return labels


def _first_entries(file: File) -> list[re.Match[str]]:
    """Match those of a file's first lines that name an image."""
    return list(filter(None, (_LINE.fullmatch(line.strip()) for line in excerpt(file).split("\n")[:20])))


def _has_label_first(file: File, files: Iterable[File]) -> bool:
    """Tell whether a list's lines are a number and a path, as in "0 images/a.jpg", and not paths with a space."""
    lines = [found[0] for found in _first_entries(file)]
    if not lines or not all(map(_LABEL_FIRST.fullmatch, lines)):
        return False
    return not any(other.path.endswith(lines[0].replace("\\", "/")) for other in files)


def with_imagenet_labels(files: FileTree, splits: dict[str, list[Annotation]]) -> dict[str, list[Annotation]]:
    """Label ImageNet's validation images, which lie in one folder, from the file that has each WordNet id."""
    unlabelled = [entry for entry in splits.get("validation", ()) if not entry.tags]
    if not unlabelled or not (labels := _imagenet_labels(files)):
        return splits

    def label(entry: Annotation) -> Annotation:
        if entry.tags:
            return entry
        if (found := labels.get(fold_name(entry.image.stem))) is None:
            raise DataError(f"{entry.image} is not in {next(iter(labels.values()))[1].file}. Add it, or take it out.")
        return Annotation(entry.image, found[1], tags=(found[0],))

    labelled = files.report.read_each(splits["validation"], label, attrgetter("image"), kind="no_annotation")
    return splits | {"validation": labelled}


def _imagenet_labels(files: FileTree) -> dict[str, tuple[str, Line]]:
    """Return the WordNet id and its line for each image's stem. The boxes that follow a label are left out."""
    if file := files.one("val_annotations.txt", "the labels of Tiny ImageNet"):
        return dict(_stem_and_id(line, re.split(r"[\s,;]+", line.text)) for line in read_lines(file))
    if file := files.one("loc_val_solution.csv", "the labels of ImageNet"):
        rows = Table(file, files.report, ("imageid", "predictionstring")).ragged_rows()
        return dict(_stem_and_id(line, " ".join(cells).split()) for line, cells in rows)
    if file := files.one("ilsvrc2012_validation_ground_truth.txt", "the labels of ImageNet"):
        ids = _wordnet_ids(files, file)
        labels = {}
        for count, line in enumerate(read_lines(file), 1):
            if (number := whole_number(line.text, line)) not in ids:
                raise DataError(f"{line} has {number}, which is no class of meta.mat. Get the development kit again.")
            labels[f"ilsvrc2012_val_{count:08d}"] = ids[number], line
        return labels
    return {}


def _stem_and_id(line: Line, cells: list[str]) -> tuple[str, tuple[str, Line]]:
    if len(cells) < 2:
        raise DataError(f"{line} is not the name of an image and its class. Correct it, or take it out.")
    return fold_name(cells[0].strip('"')).partition(".")[0], (cells[1].strip('"'), line)


def _wordnet_ids(files: FileTree, truth: File) -> dict[int, str]:
    """Map the development kit's class numbers, which have an order of their own, to WordNet ids."""
    if not (file := files.one("meta.mat", "ImageNet's list of classes")):
        raise DataError(f"{truth} has numbers that only meta.mat of the development kit explains. Add that.")
    try:
        from scipy.io import loadmat
    except ImportError:
        raise DataError(f"{file} is read by SciPy. Run `pip install scipy`, or add LOC_val_solution.csv.") from None
    try:
        synsets = loadmat(io.BytesIO(file.read()), squeeze_me=True)["synsets"]
        return {int(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in synsets}
    except Exception as error:  # SciPy raises nearly anything at a damaged file
        raise DataError(f"{file} cannot be read: {error}. Get the development kit again.") from None
