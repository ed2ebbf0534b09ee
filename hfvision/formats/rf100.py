"""RF100, as the Hub stores it: Parquet files of `image` and `objects`."""

import csv
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path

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
from hfvision.formats.common.file import Derived, File
from hfvision.formats.common.file_tree import FileTree, ImageOptions, by_text
from hfvision.formats.common.images import image_row
from hfvision.formats.common.objects import box_object, detection_features, object_column
from hfvision.formats.common.records import Contents, Record
from hfvision.formats.common.report import Location, Reporter
from hfvision.formats.common.splits import USUAL_SPLITS, group_by_split, split_of
from hfvision.shards.schema import Row, image_features

_GROUPS_KEPT = 16


def read(files: FileTree, *, dataset: str | None = None) -> Contents:
    """Read the Parquet files. `dataset` chooses an official one, by the names of its files or of its folder."""
    found = _select_dataset([file for file in files if file.suffix == ".parquet"], dataset)
    if not found:
        raise DataError(f"{files.root} holds no .parquet file{f' of {dataset}' if dataset else ''}. Check data_dir.")
    names = {_read_class_names(file): file for file in found}
    if len(names) > 1:
        raise DataError(f"{' and '.join(map(str, names.values()))} have other classes. Choose one dataset by its name.")
    (listed,) = names
    # Entry 0 is Roboflow's parent of all classes. If it is used it comes last, so that no other label depends on that.
    ids = [*range(1, len(listed)), *([0] if any(map(_uses_parent, found)) else [])]
    marked = (f"{listed[i]} (0)" if i == 0 and listed.count(listed[0]) > 1 else listed[i] for i in ids)
    classes = distinct_names(marked, found[0], files.report)
    labels = {category: label for label, category in enumerate(ids)}
    files.report.account_for(*found)
    read_group = lru_cache(_GROUPS_KEPT)(_read_row_group)

    def load(file: File, group: int, within: int, place: Location, report: Reporter) -> Row:
        with _explain_damage(place):
            (source,) = read_group(file, group).slice(within, 1).to_pylist()
            return _convert_row(source, labels, files.options, place, report)

    def records(file: File) -> Iterator[Record]:
        for number, (group, within) in enumerate(rows := _list_rows(file)):
            place = Location(file, f"row {number}")
            yield Record(file.size // len(rows), partial(load, file, group, within, place), place)

    named = ((split_of(f"{file.folder}/{file.stem.split('-')[0]}"), file) for file in found)
    parts = group_by_split(named, str, "Rename it.", files.report)
    splits = {split: [record for file in parts[split] for record in records(file)] for split in parts}
    metainfo = with_classes("detection", classes, category_ids=tuple(ids))
    return Contents(image_features(**detection_features(classes, {})), metainfo, splits)


def _select_dataset(found: list[File], dataset: str | None) -> list[File]:
    if dataset is None:
        return found
    _downloads({"dataset": dataset})  # refuses an unknown name
    owners = {download.url.rpartition("/")[2]: name for name, downloads in _OFFICIAL.items() for download in downloads}

    def owner(file: File) -> str | None:
        return owners.get(file.name) or next((part for part in file.folder.split("/") if part in _OFFICIAL), None)

    return [file for file in found if owner(file) == dataset] or [file for file in found if owner(file) is None]


@contextmanager
def _explain_damage(place: object) -> Iterator[None]:
    try:
        yield
    except (DataError, MemoryError):
        raise
    except Exception as error:  # a damaged schema or page can raise nearly anything
        raise DataError(f"{place} is cut off or damaged: {error}. Get the file again.") from None


def _open(file: File) -> pq.ParquetFile:
    with _explain_damage(file):
        return pq.ParquetFile(pa.BufferReader(pa.py_buffer(file.array())))


def _read_class_names(file: File) -> tuple[str, ...]:
    with _explain_damage(file):
        features = datasets.Features.from_arrow_schema(_open(file).schema_arrow)
    with suppress(KeyError, AttributeError, TypeError):
        if {"image", "image_id"} <= set(features) and "bbox" in features["objects"]:
            return tuple(features["objects"]["category"].feature.names)
    raise DataError(
        f"{file} needs the columns image, image_id and objects, with a bbox and a named category. Check it."
    )


def _uses_parent(file: File) -> bool:
    with _explain_damage(file):
        objects = _open(file).read(["objects"], use_threads=False)["objects"]
        return bool(pc.any(pc.equal(pc.list_flatten(pc.struct_field(objects, "category")), 0)).as_py())


def _read_row_group(file: File, group: int) -> pa.Table:
    with _explain_damage(f"{file}, row group {group},"):
        return _open(file).read_row_group(group, use_threads=False)


def _list_rows(file: File) -> list[tuple[int, int]]:
    """Return the group of each row, and its position there."""
    metadata = _open(file).metadata
    row_counts = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
    if not 0 <= sum(row_counts) <= file.size:
        raise DataError(f"{file} announces more rows than it can hold. Get the file again.")
    return [(group, row) for group, count in enumerate(row_counts) for row in range(count)]


def _convert_row(source: Row, labels: dict[int, int], options: ImageOptions, place: Location, report: Reporter) -> Row:
    objects = source["objects"]
    data = source["image"]["bytes"] or b""
    key = (source["image"].get("path") or f"{source['image_id']}.jpg").rpartition("/")[2]
    declared = (source["height"], source["width"]) if source.get("height") and source.get("width") else None
    image = File(key, f"The image in {place}", len(data), (0, 0), Derived(lambda: data))
    row = image_row(image, key, options, report, declared, str(place))
    stored = []
    for i, (box, category) in enumerate(zip(objects["bbox"], objects["category"], strict=True)):
        if category not in labels or len(box) != 4 or not sum(map(abs, box)) < limits.NUMBER:
            raise DataError(f"{place}: object {i} has the box {box} and the category {category}. Correct it.")
        given = {field: objects[field][i] for field in ("id", "area") if field in objects}
        stored.append(box_object((0, 0, *box[2:]), labels[category], bbox=list(map(float, box)), **given))
    return row | {"image_id": source["image_id"]} | object_column(stored)


def _downloads(options: Options) -> list[Download]:
    if (dataset := options.get("dataset")) is not None and dataset not in _OFFICIAL:
        raise DataError(f"There is no RF100 dataset {dataset!r}. {choices(dataset, _OFFICIAL)}")
    return _OFFICIAL[dataset] if dataset else []


def _read_addresses() -> dict[str, list[Download]]:
    """Read the official downloads from rf100.csv. A checksum is empty where two files were published with one."""
    with Path(__file__).with_name("rf100.csv").open() as file:
        found: dict[str, list[Download]] = {}
        for name, repository, split, tag, checksum in csv.reader(file):
            url = f"{HUB}/Francesco/{repository}/resolve/main/data/{split}-00000-of-00001-{tag}.parquet"
            found.setdefault(name, []).append(Download(url, checksum or None, (split,)))
    return found


_OFFICIAL = _read_addresses()
_PEIXOS_URL = f"{HUB}/Francesco/peixos-fish/resolve/main/dataset.tar.gz"
_PEIXOS = [Download(_PEIXOS_URL, "0eb13ea40677178aed2fd47f153fabe2", USUAL_SPLITS)]


DATASETS = {
    "rf100": Declaration(
        read,
        "boxes",
        _downloads,
        splits=USUAL_SPLITS,
        how_to_get=f"To download one instead, give its name as the config or as `dataset`: {', '.join(_OFFICIAL)}.",
        config_option="dataset",
        configs=tuple(_OFFICIAL),
        sniff=by_text(".parquet", "objects", "bbox", "category", r"\bbytes\b"),  # its end names the columns
    ),
    "rf100_peixos": Declaration(partial(read_objects, "masks"), "boxes, masks", _PEIXOS),
}
