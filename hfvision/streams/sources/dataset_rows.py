"""Turns the rows of `datasets` and the samples of WebDataset into hfvision's rows, whoever wrote them."""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import islice, tee
from typing import Any

import msgspec
import numpy as np
import PIL.Image
import pyarrow as pa
from datasets import ClassLabel, Dataset, Features, Image, List, Value

from hfvision.codecs.conversion_warnings import pixel_losses
from hfvision.codecs.encoded import Encoded, checksum, is_link
from hfvision.data.extras import array_raster, file_raster, is_depth, likely_role
from hfvision.data.metainfo import IGNORE_INDEX, Metainfo, Pixels, RasterRole, with_pixels
from hfvision.data.raster import Raster, label_raster
from hfvision.errors import DataError, FirstCases, warn
from hfvision.formats.common.file import escape_name
from hfvision.formats.common.object_checks import inspect_objects
from hfvision.formats.common.report import Reporter
from hfvision.shards.containers import tar_images
from hfvision.shards.index import row_reader
from hfvision.shards.schema import Row, described_metainfo, image_columns, map_images
from hfvision.streams.sources.columns import (
    IMAGE_SUFFIX,
    JSON,
    ColumnOptions,
    choose,
    feature_at,
    find_target,
    flatten_json,
    image_column,
    raster_columns,
    raster_name,
    value_at,
)
from hfvision.streams.sources.image_values import (
    decoded_values,
    file_bytes,
    native_values,
    one_plane,
    row_image,
    row_raster,
)
from hfvision.streams.sources.target_columns import FirstRows, LabelTarget, foreign_target
from hfvision.targets.base import KNOWN_COLUMNS, column_raster, mask_fill, role_of_column
from hfvision.targets.registry import KINDS, task_kind
from hfvision.window import Size

KNOWN_CLASSES = "known_classes"  # the column of joined datasets that stands for `Provenance.known_classes`
_IMAGE = "image"
_NUMBERS = ("cls", "cls2", "class", "count", "index", "inx", "id")  # as for webdataset's decoder
_TEXTS = ("txt", "text", "transcript")
_PICTURE = Image()
_NULL = Value("null")
_BINARY = Value("binary")
_SCALARS = {bool: Value("bool"), int: Value("int64"), float: Value("float64"), str: Value("string")}

_KEYS = ("key", "__key__", "image_id")
_IMAGE_IDS = ("image_id", f"{JSON}.image_id")
_RESERVED = KNOWN_COLUMNS | {"label", "window"}
_GEOMETRY = re.compile(r"box|polygon|point|segment|mask|landmark|corner|contour|objects|annotations", re.IGNORECASE)
_ROWS_INSPECTED = 100
_RASTERS_PROBED = 10


class TarSamples:
    """Decodes a tar's samples. The image member becomes the column "image", since its suffix may vary.

    Attributes:
        layout: The user's, for those columns.
    """

    def __init__(self, options: ColumnOptions) -> None:
        stated = dict(options.columns or {})
        self._images = str(stated.pop(_IMAGE)).split(";") if _IMAGE in stated else []
        self._others = set(stated.values())
        self.layout = replace(options, columns=stated)

    def image_member(self, members: Mapping[str, Any], where: str) -> str:
        pictures = [name for name in members if IMAGE_SUFFIX.search(name) and name not in self._others]
        pictures = [name for name in pictures if not is_depth(raster_name(name))] or pictures
        usual = [name for name in pictures if IMAGE_SUFFIX.sub("", name) in ("", "image", "img")]
        found = [name for name in self._images if name in members][:1] if self._images else usual or pictures
        if len(found) == 1:
            return found[0]
        listed = ", ".join(name for name in members if not name.startswith("__"))
        if found:
            example = f"columns={{'image': {found[0]!r}}}, or {{'image': {found[0]!r}, 'mask': {found[1]!r}}}"
            raise DataError(f"The {where} has the members {listed}, and so several images. Choose, as in {example}.")
        raise DataError(
            f"The {where} has the members {listed}, and no {' or '.join(self._images) or 'image'}. The members of a "
            "sample must follow one another in the tar, as after `tar --sort=name`."
        )

    def values(self, members: Mapping[str, Any], where: str) -> dict[str, Any]:
        image = self.image_member(members, where)
        values = {name: _decode_member(name, value, where) for name, value in members.items() if name != image}
        return values | {_IMAGE: members[image]}


def sample_features(samples: Iterable[Mapping[str, Any]], known: Features | None = None) -> Features:
    """Return features that hold the values of all these samples, and whatever the `known` ones hold."""
    features = dict(known or {})
    for values in samples:
        for name, value in values.items():
            is_picture = name == _IMAGE or IMAGE_SUFFIX.search(name)
            features[name] = _PICTURE if is_picture else _wider_feature(features.get(name), _feature_of(value))
    return Features(features)


def _feature_of(value: Any) -> Any:
    """Return an approximate feature type of a value, which is enough to find its column's role."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {name: _feature_of(element) for name, element in value.items()}
    if isinstance(value, list | tuple):
        one = _NULL
        for element in value:
            one = _wider_feature(one, _feature_of(element))
        return List(one)
    return _NULL if value is None else _SCALARS.get(type(value), _BINARY)


def _wider_feature(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {name: _wider_feature(old.get(name), feature) for name, feature in new.items()}
    if isinstance(old, List) and isinstance(new, List):
        return List(_wider_feature(old.feature, new.feature))
    kinds = getattr(old, "dtype", None), getattr(new, "dtype", None)
    is_wider = kinds in (("bool", "int64"), ("bool", "float64"), ("int64", "float64"))
    return new if old is None or kinds[0] == "null" or is_wider else old


def _decode_member(name: str, value: Any, where: str) -> Any:
    """Decode a tar member. A member that may be unsafe to decode, such as a pickle, stays bytes."""
    suffix = name.rpartition(".")[2]
    if suffix in _TEXTS and isinstance(value, bytes | str):
        return _text(value, name, where)
    if not isinstance(value, bytes):
        return value
    if suffix in _NUMBERS:
        return _number_or_name(_text(value, name, where).strip())
    try:
        if suffix == "json":
            return json.loads(value)
        return np.load(io.BytesIO(value), allow_pickle=False) if suffix == "npy" else value
    except (ValueError, EOFError, RecursionError) as error:
        raise DataError(f"The {where} has the {name} member damaged: {error}. Correct it.") from None


def _text(value: bytes | str, name: str, where: str) -> str:
    """Decode text, without the byte-order mark and the final newline that editors add."""
    with suppress(UnicodeDecodeError):
        text = value.decode() if isinstance(value, bytes) else value
        if "\0" not in text:  # or it is UTF-16, which would pass as UTF-8
            return text.removeprefix("\ufeff").replace("\r\n", "\n").rstrip("\n")
    raise DataError(f"The {where} has a {name} member that is not UTF-8 text. Save it as UTF-8.")


def _number_or_name(text: str) -> float | str | None:
    for number in (int, float):
        with suppress(ValueError):
            return number(text) if re.fullmatch(r"[-+]?[\d.]+", text) else text or None
    return text


class ForeignRows:
    """Converts the rows of a dataset that others made. `splits` and `grows` are as for `ForeignTarget`.

    `earlier` is the metainfo of one of our datasets whose columns have been changed.
    `first_rows` are the rows' values, by default those of `splits`.
    It takes only as many as it needs for what the features do not tell, such as the number of keypoints.

    Attributes:
        rasters: The column and the kind of each further raster, by its name.
    """

    def __init__(
        self,
        features: Features,
        options: ColumnOptions,
        splits: Sequence[Dataset] = (),
        earlier: Metainfo | None = None,
        grows: bool = False,
        first_rows: Iterable[Mapping[str, Any]] | None = None,
    ) -> None:
        self.image_column = image_column(features, options)
        self._earlier = earlier
        self._pixels = options.pixels or (earlier.pixels if earlier else "rgb")
        self._stated_pixels = options.pixels or (earlier.pixels if earlier else None)
        found = find_target(features, options, self.image_column)
        self.target = foreign_target(found, features, options, splits, grows)
        (start,) = tee(_stored_values(splits, features) if first_rows is None else first_rows, 1)
        self.target.probe(partial(copy, start), self._image_size)
        self.rasters = self._find_rasters(features, options, partial(copy, start))
        self._keys: tuple[str, ...] = _KEYS
        if options.columns and "key" in options.columns:
            self._keys = () if options.columns["key"] is None else (choose(options, "key", features),)
        self.has_generated_keys = all(feature_at(features, name) is None for name in self._keys)
        columns = flatten_json(features)
        # A label holds at any size, and such datasets often list the size from before they were shrunk.
        sizes = (("height", "width"), (f"{JSON}.height", f"{JSON}.width")) if self.target.has_geometry else ()
        self._sizes = next((pair for pair in sizes if all(isinstance(columns.get(name), Value) for name in pair)), None)

        used = {"__key__", "__url__", "__local_path__", "key", *_IMAGE_IDS, "height", "width", self.image_column}
        used |= {column for column, _ in self.rasters.values()}
        self._extra_names: dict[str, str | None] = dict.fromkeys(used | self.target.used)
        self._columns = set(columns)
        unused = [name for name in columns if name not in self._extra_names]
        self._leave_out([name for name in unused if not _is_extra(name, columns[name])])
        self._report = Reporter(tally=FirstCases())
        self._inspected = 0
        self.metainfo = self.current_metainfo()

    def _image_size(self, values: Mapping[str, Any]) -> Size:
        return row_image(value_at(values, self.image_column), "", self._pixels).size

    def _find_rasters(
        self, features: Features, options: ColumnOptions, first_rows: FirstRows
    ) -> dict[str, tuple[str, RasterRole]]:
        """Take the stated rasters, and each other picture that the first rows have at the size of their image."""
        rasters = {}
        for column, role in raster_columns(features, options, {self.image_column, *self.target.used}).items():
            is_stated = column in (options.columns or {}).values()
            if kind := role if is_stated else self._raster_kind(column, islice(first_rows(), _RASTERS_PROBED)):
                name = raster_name(column)
                rasters[f"source_{name}" if name in _RESERVED or name in rasters else name] = column, kind
        return rasters

    def _raster_kind(self, column: str, rows: Iterable[Mapping[str, Any]]) -> RasterRole | None:
        """Tell a column's kind by its name and its bands. Return None unless these rows have it at the image's size."""
        kind: RasterRole | None = None
        for values in rows:
            if values.get(column) is None:
                return None
            with suppress(ValueError):  # the error is raised when its row is read
                given = (
                    row_raster(value_at(values, name), name, "native", "continuous")
                    for name in (column, self.image_column)
                )
                raster, image = (
                    file_raster(one, "image", "native") if isinstance(one, Encoded) else one for one in given
                )
                if raster.size != image.size:
                    return None
                bands = raster.channels, raster.dtype
                is_photo = self._pixels == "rgb" and bands[0] in (3, 4) and bands[1] == np.uint8
                kind = kind or (
                    "image" if is_photo else likely_role(raster_name(column), bands, (image.channels, image.dtype))
                )
        return kind

    @property
    def picture_columns(self) -> dict[str, str]:
        """The source's column for each column of a row that holds a picture, the image first."""
        mask = {"semantic": str(self.target.column)} if self.metainfo.task == "segmentation" else {}
        return {"image": self.image_column} | mask | {name: column for name, (column, _) in self.rasters.items()}

    def current_metainfo(self) -> Metainfo:
        """Return the metainfo, with the classes that have been seen so far."""
        rasters = tuple(sorted((name, role) for name, (_, role) in self.rasters.items()))
        metainfo = msgspec.structs.replace(self.target.metainfo, pixels=self._pixels, rasters=rasters)
        if metainfo.task != "detection":
            return metainfo
        return msgspec.structs.replace(metainfo, **_earlier_facts(metainfo, self._earlier))

    def row(self, values: Mapping[str, Any], where: str, report: Reporter | None = None) -> Row:
        """Convert a row. With `report` its flaws are told there, and otherwise only those of the first rows."""
        key = _first_value(values, self._keys)
        key = None if key is None else escape_name(str(key))
        where = where if key is None or repr(key) in where else f"{where} ({key!r})"
        given = value_at(values, self.image_column)
        image = row_image(given, f"The image in {where}", self._pixels)
        if key is None:
            # Unlike a row number, this is the same after a shuffle, and where the dataset can only be iterated.
            key = f"{checksum((image.data if isinstance(image, Encoded) else image.to_array()).data):016x}"
        height, width = image.size
        stated = tuple(value_at(values, name) for name in self._sizes) if self._sizes else image.size
        if stated not in (image.size, (None, None)):
            raise DataError(
                f"The image in {where} is {width}x{height}, but its row says {stated[1]}x{stated[0]}. If the "
                "annotations fit the image as it is, remove the columns height and width."
            )
        image_id = _first_value(values, _IMAGE_IDS)
        row = {"key": key, "image": image, "height": height, "width": width, "image_id": image_id}
        row |= self.target.columns(self.target.value(values), image.size, where)
        for name, (column, role) in self.rasters.items():
            value = value_at(values, column)
            row[name] = None if value is None else row_raster(value, f"The {column} in {where}", self._pixels, role)
            if row[name] is None or row[name].size != image.size:
                raise DataError(
                    f"The {where} has no {column} of its image's size, {width}x{height}. Correct it, or leave that "
                    f"column out with columns={{{'depth' if role == 'depth' else 'second_image'!r}: None}}."
                )
        if report or self._inspected < _ROWS_INSPECTED:  # only these, since rows are read again in every epoch
            self._inspected += 1
            _check_pixels(row["image"], given, f"The image in {where}", self._stated_pixels, report or self._report)
            inspect_objects(row, lambda number: f"Object {number} in {where}", report or self._report)
        for name, value in flatten_json(values).items():
            if extra := self._extra_name(name, value):
                row[extra] = _without_arrays(value)
        return row

    def _extra_name(self, name: str, value: Any) -> str | None:
        """Return a column's name as an extra, or None if it is left out. A JSON field drops its prefix if it can."""
        if name not in self._extra_names:
            short = name.removeprefix(f"{JSON}.")
            reserved = _RESERVED | {task_kind(self.metainfo).column, *self.rasters}
            chosen = short if short not in reserved and (short == name or short not in self._columns) else name
            self._extra_names[name] = chosen if chosen not in reserved else f"source_{chosen}"
            if name not in self._columns and not _is_extra(name, _feature_of(value)):
                self._leave_out([name])
        return self._extra_names[name]

    def _leave_out(self, names: list[str]) -> None:
        self._extra_names |= dict.fromkeys(names)
        if names:
            warn(
                f"Left out the columns {', '.join(names)}: files, and what may be places in the image, do not become "
                "extras, since they would not follow the transforms. columns= has the roles keypoints, second_image "
                "and depth."
            )

    def column(self, name: str, read: Callable[[str], pa.Array]) -> pa.Array | None:
        """Return a whole column, or None if its values can be found only by reading each row."""
        if name == "label" and isinstance(target := self.target, LabelTarget) and target.column:
            values = enumerate(read(target.column).to_pylist())
            return pa.array([target.label(value, f"row {number}") for number, value in values], pa.int64())
        return read(name) if self._sizes and name in self._sizes else None

    def stored_column(self, name: str, features: Features, read: Callable[[str], pa.Array]) -> pa.Array | None:
        return read(name) if name in features and self._extra_name(name, None) == name else None


def _first_value(values: Mapping[str, Any], paths: Iterable[str]) -> Any:
    return next((value for path in paths if (value := value_at(values, path)) is not None), None)


def _stored_values(splits: Sequence[Dataset], features: Features) -> Iterator[Row]:
    """Yield the rows of the splits that have these columns, with no image decoded."""
    for split in splits:
        if features.keys() <= split.features.keys():
            for table in split.with_format("arrow").iter(1):
                yield from (row_reader(batch)[0] for batch in table.to_batches() if len(batch))


def _earlier_facts(metainfo: Metainfo, earlier: Metainfo | None) -> dict[str, Any]:
    """Return the category ids and the keypoints' names, as far as those of the earlier metainfo still hold."""
    facts: dict[str, Any] = {}
    unknown = {"category_ids", *metainfo.unknown}
    if earlier and earlier.classes == metainfo.classes:
        facts["category_ids"] = earlier.category_ids
        unknown -= {"category_ids"}.difference(earlier.unknown)
    if earlier and len(earlier.keypoint_names) == len(metainfo.keypoint_names):
        facts |= {name: getattr(earlier, name) for name in ("keypoint_names", "skeleton", "flip_pairs")}
        unknown -= {"flip_pairs"}.difference(earlier.unknown)
    return facts | {"unknown": tuple(sorted(unknown))}


def _is_extra(name: str, feature: Any) -> bool:
    if isinstance(feature, ClassLabel | Value):
        return not feature.dtype.endswith("binary")
    if _GEOMETRY.search(name):
        return False
    if isinstance(feature, dict):
        return all(_is_extra(field, inner) for field, inner in feature.items())
    return _is_extra(name, feature.feature) if hasattr(feature, "feature") else hasattr(feature, "shape")


def _without_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_arrays(element) for name, element in value.items()}
    if isinstance(value, list):
        return [_without_arrays(element) for element in value]
    return value.tolist() if isinstance(value, np.ndarray) else value


def _check_pixels(image: Encoded | Raster, given: Any, name: str, pixels: Pixels | None, report: Reporter) -> None:
    """Tell what reading an image loses, or refuse it, as a build does."""
    if isinstance(image, Encoded) and not is_link(image.data.data):
        losses = pixel_losses(image.data.tobytes(), name, pixels)
    else:
        losses = pixel_losses(given, name, pixels) if isinstance(given, PIL.Image.Image) else []
    for loss in losses:
        report.warning("lost_pixels", name, f"{name} {loss}.", loss)


class HfvisionRows:
    """Converts rows that hfvision made. `images` are their image columns, or None for a tar's samples."""

    def __init__(self, metainfo: Metainfo, images: Sequence[str] | None) -> None:
        self.metainfo = metainfo
        self._images = images

    def row(self, values: Mapping[str, Any], where: str) -> Row:
        if self._images is None:
            row = _json_columns(values["json"], where)
            images = tar_images(values)
        else:
            row = dict(values)
            images = {name: values[name] for name in self._images}
        if missing := _needed(self.metainfo) - row.keys() - images.keys():
            raise DataError(f"{where} lacks {min(missing)!r}, which {self.metainfo.task} needs. Keep all its parts.")
        name = f"Image {row['key']!r} in {where}"
        for column, value in images.items():
            read = partial(self._picture, column, name=name)
            row[column] = read(value) if column == "image" else map_images(read, value)
        return {name: value for name, value in row.items() if value is not None or name == "label"}

    def column(self, name: str, read: Callable[[str], pa.Array]) -> pa.Array | None:
        return read(name) if self._images is not None else read("json").field(name)

    def stored_column(self, name: str, features: Features, read: Callable[[str], pa.Array]) -> pa.Array | None:
        return read(name) if self._images is not None and name in features and name not in self._images else None

    def _picture(self, column: str, value: Any, name: str) -> Encoded | Raster:
        if (role := role_of_column(column, self.metainfo)) == "image":
            return row_image(value, name, self.metainfo.pixels)
        if (data := file_bytes(value, name)) is not None:
            return column_raster(column, data, name, self.metainfo)
        if role or is_depth(column) or getattr(value, "mode", None) == "F":
            return array_raster(native_values(value, name), role or ("depth" if is_depth(column) else "continuous"))
        values = decoded_values(value, name)
        fill = mask_fill(column, self.metainfo)
        if fill > IGNORE_INDEX and values.dtype == np.uint8:
            raise DataError(f"{name} has a 16-bit mask, which was decoded to 8 bits. Leave the decoding to hfvision.")
        has_colors = column == "color" and values.ndim == 3
        return label_raster(values[..., :3] if has_colors else one_plane(values, name), fill)


def hfvision_rows(features: Features, description: str, pixels: Pixels | None = None) -> HfvisionRows | None:
    """Return a converter for rows that hfvision made, or None if the dataset lacks its metainfo or columns."""
    metainfo = described_metainfo(description)
    if metainfo is None or metainfo.task not in KINDS or not task_kind(metainfo).gives_items:
        return None
    in_tar = "jpg" in features and isinstance(features.get("json"), dict)
    columns = features["json"] | tar_images(features) if in_tar else features
    if _needed(metainfo) - columns.keys() or not isinstance(columns["image"], Image):
        return None
    if feature_classes(columns, metainfo) not in (None, metainfo.classes):
        raise DataError(
            "The dataset's classes were changed after hfvision loaded it. Take the original, or give classes=."
        )
    return HfvisionRows(with_pixels(metainfo, pixels, "The dataset"), None if in_tar else image_columns(features))


def _needed(metainfo: Metainfo) -> set[str]:
    return {"key", "image", "height", "width", task_kind(metainfo).column, *dict(metainfo.rasters)}


def feature_classes(columns: Mapping[str, Any], metainfo: Metainfo) -> tuple[str, ...] | None:
    """Return the class names in the columns' features, or None if they have none."""
    column = task_kind(metainfo).column
    feature: Any = columns.get(column)
    feature = feature.get("category") if isinstance(feature, dict) else feature
    feature = feature.feature if isinstance(feature, List) else feature
    return tuple(feature.names) if hasattr(feature, "names") else None


def _json_columns(member: Any, where: str) -> Row:
    try:
        row = msgspec.json.decode(member, type=dict) if isinstance(member, bytes) else dict(member)
    except msgspec.DecodeError as error:
        raise DataError(f"{where} has a damaged json member: {error}. Copy or build the shard again.") from None
    if "objects" in row:
        # JSON gives an empty list no type, and a batch has only the fields that are numbers in all of its items.
        empty = np.zeros(0, np.int64)
        row["objects"] = {name: values if len(values) else empty for name, values in row["objects"].items()}
    return row
