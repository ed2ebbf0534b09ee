"""Flickr8k and Flickr30k: images, and captions in a token file, a CSV file or Karpathy's JSON."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import msgspec
from datasets import List, Value

from hfvision.builders.contents import Contents
from hfvision.builders.files import File, only
from hfvision.builders.findings import (
    Place,
    refuse,
    remark,
    sound,
)
from hfvision.builders.images import Sample, image_files, image_records
from hfvision.builders.splits import group_by_split, standard_name
from hfvision.builders.text import read_lines, read_text
from hfvision.builders.tree import FileTree
from hfvision.errors import DataError
from hfvision.items.metainfo import Metainfo
from hfvision.items.window import Size
from hfvision.shards.schema import Row, image_features

_TOKEN_LINE = re.compile(r"(.+?\.\w+)#\d+\s+(.*)")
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
    """`name` is flickr8k or flickr30k."""
    file = files.file_option("ann_file", ann_file) if ann_file else _find(name, files)
    reader = _from_json if file.suffix == ".json" else _from_tokens if ".token" in file.name.lower() else _from_text
    captions: dict[str, list[_Caption]] = defaultdict(list)
    for caption in reader(file):
        captions[caption.image].append(caption)
    images = {image.name: image for image in image_files(files)}

    def sample(image: str, place: object) -> Sample:
        if image not in images or image not in captions:
            lacking = "is not there" if image in captions else f"has no caption in {file}"
            error = DataError(f"{place} names {image!r}, which {lacking}. Add it, or take the entry out.")
            raise error.about("missing_image" if image in captions else "no_annotation")
        return Sample(images[image], partial(_column, [caption.text for caption in captions[image]]))

    splits = {
        split: sound(read_lines(listed), lambda line: sample(line.text, line), "missing_image")
        for split, word in _LISTS.items()
        if (listed := only(files.named(f"flickr_8k.{word}images.txt"), f"the list of the {split} split"))
        if name == "flickr8k"
    }
    known = []
    for image, (first, *_) in captions.items():
        if image in images or not image.startswith(_ABSENT):
            known.append(first)
        else:
            remark("missing_image", first.place, f"{first.place} names {image!r}, which the official set lacks too.")
    for bare in sorted(images.keys() - captions.keys()):
        remark("no_annotation", images[bare], f"{images[bare]} has no caption in {file}, so a build leaves it out.")
    everything = sound(known, lambda c: (c.split, sample(c.image, c.place)), "missing_image", lambda c: c.place)
    splits = splits or group_by_split(everything, str, "")
    features = image_features(captions=List(Value("string")))
    return Contents(features, Metainfo(task="captioning"), image_records(splits))


def _column(captions: list[str], size: Size) -> Row:
    return {"captions": captions}


def _find(name: str, files: FileTree) -> File:
    tokens = [file for file in files if re.search(r"(?<!lemma)\.token(\.txt)?$", file.name.lower())]
    tokens = [file for file in tokens if name == "flickr8k" or "flickr8k" not in file.name.lower()]
    for found in (files.named(f"dataset_{name}.json"), tokens, files.named("results.csv"), files.named("captions.txt")):
        if file := only(found, "the captions", "Name one with ann_file."):
            return file
    raise DataError(
        f"{files.root} holds no captions: a .token file, dataset_{name}.json, results.csv or captions.txt. "
        "Check data_dir, or name the file with ann_file."
    )


def _from_json(file: File) -> Iterator[_Caption]:
    try:
        images = msgspec.json.decode(read_text(file), type=_Karpathy).images
    except msgspec.DecodeError as error:
        raise DataError(f"{file} is cut off, or is not in Karpathy's format: {error}. Get it again.") from None
    for number, image in enumerate(images):
        for sentence in image.sentences:
            yield _Caption(image.filename, sentence.raw, Place(file, f"images[{number}]"), standard_name(image.split))


def _from_tokens(file: File) -> Iterator[_Caption]:
    for line in read_lines(file):
        if parts := _TOKEN_LINE.fullmatch(line.text):
            yield _Caption(parts[1], parts[2], line)
        else:
            refuse("bad_annotation", line, f"{line} is not of the form name.jpg#0, a tab and a caption. Correct it.")


def _from_text(file: File) -> Iterator[_Caption]:
    """Kaggle's tables, whose captions hold bare commas and quotation marks; or token lines under another name."""
    lines = read_lines(file)
    if not lines or _TOKEN_LINE.fullmatch(lines[0].text):
        yield from _from_tokens(file)
    elif "|" not in lines[0].text:
        commas = max(lines[0].text.count(","), 1)
        for line in lines[1:]:
            *cells, text = line.text.split(",", commas)
            if len(cells) < commas:
                refuse("bad_annotation", line, f"{line} has no caption after the name of its image. Correct it.")
                continue
            quoted = re.fullmatch(r'\s*"(.*)"', text)
            yield _Caption(cells[0].strip(' "'), quoted[1].replace('""', '"') if quoted else text.strip(), line)
    else:
        for line in lines[1:]:
            # One official row lacks the bar after its number.
            if not (parts := re.fullmatch(r"([^|]+?)\s*\|\s*\d+\s*\|?\s*(.*)", line.text)):
                refuse("bad_annotation", line, f"{line} is not of the form name.jpg| 0| caption. Correct it.")
                continue
            yield _Caption(parts[1], parts[2], line)
