"""Writers for the three containers. Each stores an image's bytes in one piece, so the index can point at them."""

import io
import tarfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Features, Image, Value

from hfvision.shards.manifest import Format
from hfvision.shards.schema import Row, image_columns, map_images, row_images

# `jpg` holds the image whatever its codec, since every sample of a tar must have the same members. `instance` has no
# suffix, or webdataset's decoder would cut it to 8 bits.
_TAR_MEMBERS = {"image": "jpg", "instance": "instance"}

_RowGroups = Iterable[list[Row]]


def _tar_members(features: Mapping[str, Any], frames: int) -> list[str]:
    """Return the suffixes of a sample's images, in the order of their columns. A list has `frames` of them."""
    members = []
    for name in image_columns(features):
        if isinstance(features[name], Image):
            members.append(_TAR_MEMBERS.get(name, f"{name}.png"))
        else:
            members.extend(f"{name}.{number:03d}.png" for number in range(frames))
    return members


def tar_images(sample: Mapping[str, Any]) -> dict[str, Any]:
    """Return the image members of a tar's sample, under the names of their columns."""
    images = {column: sample[member] for column, member in _TAR_MEMBERS.items() if member in sample}
    # By length first, as frame 1000 comes after frame 999.
    for member in sorted((name for name in sample if name.endswith(".png")), key=lambda name: (len(name), name)):
        column, _, number = member.removesuffix(".png").partition(".")
        if not number:
            images[column] = sample[member]
        elif sample[member] is not None:  # `datasets` fills up the frames of a shorter clip
            images.setdefault(column, []).append(sample[member])
    return images


def stock_features(features: Features, container: Format, frames: int) -> Features:
    """Return the columns as stock `datasets` sees them, where the longest clip has `frames` frames."""
    if container != "tar":
        return features
    images = image_columns(features)
    members = {member: Image(decode=features["image"].decode) for member in _tar_members(features, frames)}
    others = {name: feature for name, feature in features.items() if name not in images}
    return Features(members | {"json": others, "__key__": Value("string"), "__url__": Value("string")})


def group_by_size(
    values: Iterable[Any], nbytes: Callable[[Any], int], limit: int, most: int | None = None
) -> Iterator[list[Any]]:
    """Group rows or batches. A group ends with the one that brings it to `limit` bytes, or to `most` members."""
    group = []
    size = 0
    for value in values:
        group.append(value)
        if (size := size + nbytes(value)) >= limit or len(group) == most:
            yield group
            group = []
            size = 0
    if group:
        yield group


def to_batch(rows: list[Row], features: Features, schema: pa.Schema) -> pa.RecordBatch:
    images = image_columns(features)
    columns = []
    for column in schema:
        values = [row.get(column.name) for row in rows]
        if column.name in images:
            values = [map_images(lambda data: {"bytes": data}, value) for value in values]
        are_arrays = all(isinstance(value, np.ndarray) for value in values)
        columns.append(_array_column(values).cast(column.type) if are_arrays else pa.array(values, column.type))
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def _array_column(arrays: list[Any]) -> pa.Array:
    """Make an Arrow column of arrays that differ only in length, without a Python object for each number."""
    column = pa.array(np.concatenate([array.ravel() for array in arrays]))
    for length in reversed(arrays[0].shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, length)
    if not arrays[0].ndim:
        return column
    return pa.ListArray.from_arrays(np.cumsum([0, *map(len, arrays)], dtype=np.int32), column)


def _write_arrow(path: Path, features: Features, groups: _RowGroups) -> None:
    schema = features.arrow_schema
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_file(file, schema) as writer:
        for rows in groups:
            writer.write_batch(to_batch(rows, features, schema))


def _write_parquet(path: Path, features: Features, groups: _RowGroups) -> None:
    schema = features.arrow_schema
    # Compressed pages would hide the images from the index, and images do not compress.
    with pq.ParquetWriter(path, schema, compression="none", use_dictionary=False, write_statistics=["key"]) as writer:
        for rows in groups:
            writer.write_batch(to_batch(rows, features, schema))


def _write_tar(path: Path, features: Features, groups: _RowGroups) -> None:
    images = image_columns(features)
    rows = (row for group in groups for row in group)
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as tar:
        for number, row in enumerate(rows):
            present = {name: features[name] for name in images if row[name] is not None}
            members = dict(zip(_tar_members(present, len(row.get("frames", ()))), row_images(row, images), strict=True))
            others = {name: row[name] for name in features if name not in images}
            members["json"] = msgspec.json.encode(others, enc_hook=lambda array: array.tolist())
            for suffix, data in members.items():
                # Readers split a member's name at its first dot, so the row's own key cannot serve.
                info = tarfile.TarInfo(f"{path.stem}-{number:06d}.{suffix}")
                info.size = len(data)
                tar.addfile(info, io.BytesIO(data))


WRITERS: dict[Format, Callable[[Path, Features, _RowGroups], None]] = {
    "arrow": _write_arrow,
    "parquet": _write_parquet,
    "tar": _write_tar,
}
