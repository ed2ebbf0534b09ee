"""RF100, as the Hub stores it: Parquet files of `image` and `objects`."""

import csv
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from hfvision.data.metainfo import with_classes
from hfvision.errors import DataError, choices
from hfvision.formats.coco import read_objects
from hfvision.formats.common import limits
from hfvision.formats.common.class_names import distinct_names
from hfvision.formats.common.declaration import Declaration, Options
from hfvision.formats.common.downloads import HUB, Download
from hfvision.formats.common.file import File, MemoryFile
from hfvision.formats.common.file_tree import FileTree, Fit, Listing
from hfvision.formats.common.images import image_row
from hfvision.formats.common.objects import object_column, upright
from hfvision.formats.common.records import Contents, Record
from hfvision.formats.common.report import Location
from hfvision.formats.common.splits import USUAL_SPLITS, group_by_split, split_of
from hfvision.shards.schema import Row, image_features, object_features

_GROUPS_KEPT = 16


def read(files: FileTree, *, dataset: str | None = None) -> Contents:
    """`dataset` chooses among the official ones, by the names of their files or of their folders."""
    found = _of_dataset([file for file in files if file.suffix == ".parquet"], dataset)
    if not found:
        raise DataError(f"{files.root} holds no .parquet file{f' of {dataset}' if dataset else ''}. Check data_dir.")
    names = {_class_names(file): file for file in found}
    if len(names) > 1:
        raise DataError(f"{' and '.join(map(str, names.values()))} have other classes. Choose one dataset by its name.")
    (listed,) = names
    # Entry 0 is Roboflow's parent of all classes. If it is used it comes last, so that no other label depends on that.
    ids = [*range(1, len(listed)), *([0] if any(map(_uses_parent, found)) else [])]
    classes = distinct_names(_told_apart([listed[i] for i in ids], ids), found[0])
    labels = dict(zip(ids, range(len(ids)), strict=True))
    groups = lru_cache(_GROUPS_KEPT)(_row_group)
    by_split = group_by_split(((split_of(f"{f.folder}/{f.stem.split('-')[0]}"), f) for f in found), str, "Rename it.")
    splits = {split: [r for file in own for r in _records(file, labels, groups)] for split, own in by_split.items()}
    features = image_features(image_id=datasets.Value("int64"), objects=object_features(classes))
    return Contents(features, with_classes("detection", classes, category_ids=tuple(ids)), splits)


def _of_dataset(found: list[File], dataset: str | None) -> list[File]:
    if dataset is None:
        return found
    _downloads({"dataset": dataset})  # refuses an unknown name
    owners = {download.url.rpartition("/")[2]: name for name, downloads in _OFFICIAL.items() for download in downloads}

    def owner(file: File) -> str | None:
        return owners.get(file.name) or next((part for part in file.folder.split("/") if part in _OFFICIAL), None)

    return [file for file in found if owner(file) == dataset] or [file for file in found if owner(file) is None]


def _told_apart(names: list[str], ids: list[int]) -> list[str]:
    return [f"{name} (0)" if i == 0 and names.count(name) > 1 else name for name, i in zip(names, ids, strict=True)]


@contextmanager
def _explained(place: object) -> Iterator[None]:
    try:
        yield
    except (DataError, MemoryError):
        raise
    except Exception as error:  # a damaged schema or page can raise nearly anything
        raise DataError(f"{place} is cut off or damaged: {error}. Get the file again.") from None


def _open(file: File) -> pq.ParquetFile:
    with _explained(file):
        return pq.ParquetFile(pa.BufferReader(pa.py_buffer(file.array())))


def _class_names(file: File) -> tuple[str, ...]:
    with _explained(file):
        features = datasets.Features.from_arrow_schema(_open(file).schema_arrow)
    try:
        if {"image", "image_id"} <= set(features) and "bbox" in features["objects"]:
            return tuple(features["objects"]["category"].feature.names)
    except (KeyError, AttributeError, TypeError):
        pass
    raise DataError(
        f"{file} needs the columns image, image_id and objects, with a bbox and a named category. Check it."
    )


def _uses_parent(file: File) -> bool:
    with _explained(file):
        objects = _open(file).read(["objects"], use_threads=False)["objects"]
        return bool(pc.any(pc.equal(pc.list_flatten(pc.struct_field(objects, "category")), 0)).as_py())


def _row_group(file: File, group: int) -> pa.Table:
    with _explained(f"{file}, row group {group},"):
        return _open(file).read_row_group(group, use_threads=False)


def _records(file: File, labels: dict[int, int], groups: Any) -> list[Record]:
    metadata = _open(file).metadata
    if not 0 <= sum(metadata.row_group(g).num_rows for g in range(metadata.num_row_groups)) <= file.size:
        raise DataError(f"{file} announces more rows than it can hold. Get the file again.")
    places = [(g, row) for g in range(metadata.num_row_groups) for row in range(metadata.row_group(g).num_rows)]
    return [
        Record(file.size // len(places), partial(_row, file, n, *place, labels, groups), Location(file, f"row {n}"))
        for n, place in enumerate(places)
    ]


def _row(file: File, number: int, group: int, within: int, labels: dict[int, int], groups: Any) -> Row:
    with _explained(place := f"{file}, row {number}"):
        (source,) = groups(file, group).slice(within, 1).to_pylist()
        return _converted(source, file, place, labels)


def _converted(source: Row, file: File, place: str, labels: dict[int, int]) -> Row:
    objects = source["objects"]
    data = source["image"]["bytes"] or b""
    key = (source["image"].get("path") or f"{source['image_id']}.jpg").rpartition("/")[2]
    declared = (source["height"], source["width"]) if source.get("height") and source.get("width") else None
    row = image_row(
        File(key, f"The image in {place}", len(data), file.changed, MemoryFile(data)), key, "auto", declared, place
    )
    stored = []
    for i, (box, category) in enumerate(zip(objects["bbox"], objects["category"], strict=True)):
        if category not in labels or len(box) != 4 or not sum(map(abs, box)) < limits.NUMBER:
            raise DataError(f"{place}: object {i} has the box {box} and the category {category}. Correct it.")
        own = {field: objects[field][i] for field in ("id", "area") if field in objects}
        stored.append(upright((0, 0, box[2], box[3]), labels[category], bbox=[float(value) for value in box], **own))
    return row | {"image_id": source["image_id"]} | object_column(stored)


def _downloads(options: Options) -> list[Download]:
    if (dataset := options.get("dataset")) is not None and dataset not in _OFFICIAL:
        raise DataError(f"There is no RF100 dataset {dataset!r}. {choices(dataset, _OFFICIAL)}")
    return _OFFICIAL[dataset] if dataset else []


def _read_addresses() -> dict[str, list[Download]]:
    """A checksum is empty where the published one is that of two different files."""
    with Path(__file__).with_name("rf100.csv").open() as file:
        found: dict[str, list[Download]] = {}
        for name, repository, split, tag, checksum in csv.reader(file):
            url = f"{HUB}/Francesco/{repository}/resolve/main/data/{split}-00000-of-00001-{tag}.parquet"
            found.setdefault(name, []).append(Download(url, checksum or None, (split,)))
    return found


_OFFICIAL = _read_addresses()
_PEIXOS = [
    Download(
        f"{HUB}/Francesco/peixos-fish/resolve/main/dataset.tar.gz",
        "0eb13ea40677178aed2fd47f153fabe2",
        USUAL_SPLITS,
    )
]


def sniff(listing: Listing) -> Fit:
    """A Parquet file ends with the names of its columns."""
    return Fit.FORMAT.when(listing.shows(".parquet", "objects", "bbox", "category"))


DATASETS = {
    "rf100": Declaration(
        read,
        "boxes",
        _downloads,
        splits=USUAL_SPLITS,
        how_to_get=f"To download one instead, give its name as the config or as `dataset`: {', '.join(_OFFICIAL)}.",
        config_option="dataset",
        configs=tuple(_OFFICIAL),
        sniff=sniff,
    ),
    "rf100_peixos": Declaration(partial(read_objects, "masks"), "boxes, masks", _PEIXOS),
}
