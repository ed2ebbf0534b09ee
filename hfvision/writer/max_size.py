"""`max_size`: shrinks a row's image, and scales its masks, boxes and points to fit."""

from typing import Any

import numpy as np

from hfvision.codecs.jpeg.segments import JPEG_MAGIC
from hfvision.data.masks import RunLengths, run_length_string
from hfvision.data.raster import ArrayRaster
from hfvision.errors import at_least
from hfvision.render.chain import Chain
from hfvision.render.fused_raster import warp_raster
from hfvision.render.masks import warp_shapes
from hfvision.shards.manifest import ImageCodec
from hfvision.shards.schema import SOURCE_SIZE, Row, map_images
from hfvision.shards.writer import raster_columns, unchanged_file
from hfvision.transforms.history import shrink_warp


def check_max_size(max_size: int | None) -> int | None:
    return None if max_size is None else at_least(1, max_size, "max_size")


def is_too_large(row: Row, max_size: int | None) -> bool:
    return max_size is not None and max(row["height"], row["width"]) > max_size


def shrink_row(row: Row, max_size: int | None, codec: ImageCodec) -> tuple[Row, ImageCodec]:
    """Shrink a row of rasters until its longer side is at most `max_size`, and return it with its codec.

    With "original", a shrunk JPEG stays one, and any other shrunk image becomes a PNG. No image is decoded yet.
    Rows are scaled as they are, not as items, so polygons stay polygons and no object is clipped or left out.
    """
    if max_size is None or not is_too_large(row, max_size):
        return row, codec
    if codec == "original":
        source = unchanged_file(row["image"])
        codec = "jpeg" if source and source.file.data[: len(JPEG_MAGIC)].tobytes() == JPEG_MAGIC else "png"
    old = row["height"], row["width"]
    height, width = (max(1, round(side * max_size / max(old))) for side in old)
    chain = Chain(old, (shrink_warp(old, (height, width)),))
    scale = np.array((width / old[1], height / old[0]))
    changes: Row = {"height": height, "width": width, SOURCE_SIZE: row.get(SOURCE_SIZE) or list(old)}
    for name in raster_columns(row):
        changes[name] = map_images(lambda raster: warp_raster(raster, chain), row[name])
    for name, value in row.items():
        if isinstance(value, np.ndarray) and value.ndim == 3 and value.shape[:2] == old and value.dtype.kind == "f":
            changes[name] = warp_raster(ArrayRaster(value.astype(np.float32), "continuous"), chain).to_array()
    if "objects" in row:
        changes["objects"] = _scale_objects(row["objects"], scale, chain)
    if outlines := row.get("polygons"):
        scaled = [_scale_points(points, scale, centres=True) for points in outlines["points"]]
        changes["polygons"] = outlines | {"points": scaled}
    return row | changes, codec


def _scale_objects(objects: dict[str, Any], scale: np.ndarray, chain: Chain) -> dict[str, Any]:
    changes: dict[str, Any] = {
        name: [_scale_points(points, scale) for points in objects[name]]
        for name in objects.keys() & {"bbox", "corners"}
    }
    changes["area"] = (np.asarray(objects["area"], np.float64) * scale.prod()).tolist()
    if "keypoints" in objects:
        changes["keypoints"] = [_scale_keypoints(points, scale) for points in objects["keypoints"]]
    if "polygons" in objects:
        changes["polygons"] = [[_scale_points(ring, scale) for ring in rings] for rings in objects["polygons"]]
        changes["rle"] = [counts and _scale_mask(counts, chain) for counts in objects["rle"]]
    return objects | changes


def _scale_points(flat: Any, scale: np.ndarray, centres: bool = False) -> list[float]:
    """Scale flat x, y coordinates. With `centres`, they refer to the centres of pixels."""
    shift = 0.5 * centres
    return ((np.asarray(flat, np.float64) + shift) * np.resize(scale, len(flat)) - shift).tolist()


def _scale_keypoints(flat: Any, scale: np.ndarray) -> list[float]:
    """Scale flat x, y, visibility numbers, which refer to the centres of pixels. Unlabelled points stay zeros."""
    keypoints = np.array(flat, np.float64).reshape(-1, 3)
    placed = keypoints.any(axis=1)
    keypoints[placed, :2] = (keypoints[placed, :2] + 0.5) * scale - 0.5
    return keypoints.ravel().tolist()


def _scale_mask(counts: str, chain: Chain) -> str:
    return run_length_string(warp_shapes([RunLengths(counts)], chain)[0], chain.size)
