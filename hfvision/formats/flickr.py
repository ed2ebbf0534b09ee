"""Flickr8k and Flickr30k: images, and captions in a token file, a CSV file or Karpathy's JSON."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import msgspec
from datasets import List, Value

from hfvision.data.metainfo import Metainfo
from hfvision.errors import DataError
from hfvision.formats.common.declaration import Declaration
from hfvision.formats.common.file import File, single_file
from hfvision.formats.common.file_tree import FileTree, by_paths
from hfvision.formats.common.images import RowImage, Sample, image_contents, image_files
from hfvision.formats.common.pairs import ImageFinder
from hfvision.formats.common.parsers import Line, read_json, read_lines
from hfvision.formats.common.records import Contents
from hfvision.formats.common.report import Location, Reporter
from hfvision.formats.common.splits import USUAL_SPLITS, group_by_split, is_split_name
from hfvision.shards.schema import Row, standard_name

_TOKEN_LINE = re.compile(r"(.+?\.\w+)#\d+\s+(.*)")
_STARTS_WITH_IMAGE = re.compile(r"""[^,;\t|]+\.\w+"? *[,;\t|]""")
_LISTS = {"train": "train", "validation": "dev", "test": "test"}
# The official captions describe this image, with and without a stray ".1", but it was never shipped.
_ABSENT = "2258277193_586949ec62.jpg"


class _Caption(NamedTuple):
    image: str
    text: str
    place: object
    split: str | None = None


class _Sentence(msgspec.Struct):
    raw: str


class _KarpathyImage(msgspec.Struct):
    filename: str
    split: str
    sentences: list[_Sentence]


class _Karpathy(msgspec.Struct):
    images: list[_KarpathyImage]


def read(name: str, files: FileTree, *, ann_file: str | None = None) -> Contents:
    """Read the images and captions of `name`, which is flickr8k or flickr30k."""
    report = files.report
    file = files.file_option("ann_file", ann_file) if ann_file else _find_captions(name, files)
    copies = defaultdict(list)  # Kaggle's download has each image in two folders
    for image in image_files(files):
        copies[image.name, image.size].append(image)
    finder = ImageFinder((found[0] for found in copies.values()), report)
    finder.remedy = "write its folder before its name"
    captions = _group_by_image(_read_captions(file, report), finder, report)

    def columns(image: RowImage) -> Row:
        if len(found := copies[image.file.name, image.file.size]) > 1 and len({copy.read() for copy in found}) > 1:
            raise DataError(f"{' and '.join(map(str, found))} differ, but have one name. Rename one, or move it away.")
        return {"captions": [caption.text for caption in captions[image.file]]}

    def listed_sample(line: Line) -> Sample:
        if (image := finder.require([line.text.strip('"')], "", None, line)) not in captions:
            message = f"{line} names {line.text!r}, which has no caption in {file}. Add it, or take the entry out."
            raise DataError(message).about("no_annotation")
        return Sample(image, columns)

    splits = {}
    for split, word in _LISTS.items():
        if (
            listed := files.one(f"flickr_8k.{word}images.txt", f"the list of the {split} split")
        ) and name == "flickr8k":
            splits[split] = report.read_each(read_lines(listed), listed_sample, kind="missing_image")
    report.account_for(file, *(copy for image in captions for copy in copies[image.name, image.size]))
    samples = ((found[0].split, Sample(image, columns)) for image, found in captions.items())
    splits = splits or group_by_split(samples, lambda sample: sample.image, "", report)
    return image_contents(files, Metainfo(task="captioning"), splits, {"captions": List(Value("string"))})


def _group_by_image(captions: Iterator[_Caption], finder: ImageFinder, report: Reporter) -> dict[File, list[_Caption]]:
    by_name: dict[str, list[_Caption]] = defaultdict(list)
    by_image: dict[File, list[_Caption]] = defaultdict(list)
    for caption in captions:
        by_name[caption.image].append(caption)
    for name, group in by_name.items():
        with report.catching("missing_image", place := group[0].place):
            if name.startswith(_ABSENT) and not finder.namesakes(name):
                if report.is_checking:
                    report.warning("missing_image", place, f"{place} names {name!r}, which the official set lacks too.")
            else:
                by_image[finder.require([name], "", None, place)] += group
    return dict(by_image)


def _find_captions(name: str, files: FileTree) -> File:
    tokens = [file for file in files if re.search(r"(?<!lemma)\.token(\.txt)?$", file.name.lower())]
    tokens = [file for file in tokens if name == "flickr8k" or "flickr8k" not in file.name.lower()]
    for found in (files.named(f"dataset_{name}.json"), tokens, files.named("results.csv"), files.named("captions.txt")):
        if file := single_file(found, "the captions", "Name one with ann_file."):
            return file
    raise DataError(
        f"{files.root} holds no captions: a .token file, dataset_{name}.json, results.csv or captions.txt. "
        "Check data_dir, or name the file with ann_file."
    )


def _read_captions(file: File, report: Reporter) -> Iterator[_Caption]:
    if file.suffix == ".json":
        return _read_karpathy(file, report)
    return _read_tokens(file, report) if ".token" in file.name.lower() else _read_table(file, report)


def _read_karpathy(file: File, report: Reporter) -> Iterator[_Caption]:
    for number, image in enumerate(read_json(file, _Karpathy).images):
        place = Location(file, f"images[{number}]")
        split = standard_name(image.split.strip())
        if not is_split_name(split):  # it will name files
            report.error("bad_annotation", place, f"{place} has the split {split[:40]!r}. Use letters, digits and _.")
            continue
        yield from (_Caption(image.filename.strip(), sentence.raw, place, split) for sentence in image.sentences)


def _read_tokens(file: File, report: Reporter) -> Iterator[_Caption]:
    for line in read_lines(file):
        if parts := _TOKEN_LINE.fullmatch(line.text):
            yield _Caption(parts[1], parts[2], line)
        else:
            message = f"{line} is not of the form name.jpg#0, a tab and a caption. Correct it."
            report.error("bad_annotation", line, message)


def _drop_title(lines: list[Line]) -> list[Line]:
    """Drop the lines above the header, which is the last line before the first that names an image."""
    lines = [line for line in lines if line.text.strip(",;\t|")]
    first = next((number for number, line in enumerate(lines[:20]) if _STARTS_WITH_IMAGE.match(line.text)), 0)
    has_header = first and re.search(r"(?i)\b(image|file)\w*.?[,;\t|]", lines[first - 1].text)
    return lines[first - 1 :] if has_header else lines


def _read_table(file: File, report: Reporter) -> Iterator[_Caption]:
    """Read Kaggle's tables, whose captions hold bare commas and quotation marks, or token lines by another name."""
    lines = _drop_title(read_lines(file))
    if not lines or _TOKEN_LINE.fullmatch(lines[0].text):
        yield from _read_tokens(file, report)
        return
    has_header = not _STARTS_WITH_IMAGE.match(lines[0].text)
    delimiter = next((character for character in lines[0].text if character in ",;\t|"), ",")
    field_count = max(lines[0].text.count(delimiter), 1) if has_header else 1  # before the caption
    for line in lines[has_header:]:
        *cells, text = line.text.split(delimiter, field_count)
        if delimiter == "|":
            # One official row lacks the bar after its number.
            if parts := re.fullmatch(r"([^|]+)\|\s*\d+\s*\|?\s*(.*)", line.text):
                yield _Caption(parts[1].strip(), parts[2], line)
            else:
                report.error("bad_annotation", line, f"{line} is not of the form name.jpg| 0| caption. Correct it.")
        elif len(cells) < field_count:
            report.error("bad_annotation", line, f"{line} has no caption after the name of its image. Correct it.")
        else:
            quoted = re.fullmatch(r'\s*"(.*)"', text)
            yield _Caption(cells[0].strip(' "'), quoted[1].replace('""', '"') if quoted else text.strip(), line)


DATASETS = {
    "flickr8k": Declaration(
        partial(read, "flickr8k"),
        "captions",
        sniff=by_paths(r"flicke?r_?8k", r"\.token|/captions\.txt$|/dataset_flickr8k\.json$"),
        splits=USUAL_SPLITS,
        passes_over=r"\.token|annotations\.txt$",
        how_to_get="Ask the University of Illinois for it through its form, and put Flickr8k_Dataset.zip and "
        "Flickr8k_text.zip into one folder, unpacked or not.",
    ),
    "flickr30k": Declaration(
        partial(read, "flickr30k"),
        "captions",
        sniff=by_paths("flickr30k", r"\.token|/(captions\.txt|results\.csv|dataset_flickr30k\.json)$"),
        splits=USUAL_SPLITS,
        passes_over=r"\.token|annotations\.txt$",
        how_to_get="Ask the University of Illinois for it through its form, and put flickr30k-images.tar.gz and its "
        "captions into one folder. For the usual splits, add dataset_flickr30k.json from "
        "https://cs.stanford.edu/people/karpathy/deepimagesent/caption_datasets.zip.",
    ),
}
