"""GeoJSON: a file for each scene or slide, with its shapes on the ground or else in its own pixels."""

from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from tqdm import tqdm

from hfvision.codecs.coordinate_systems import require_geo, system_of
from hfvision.data import rotated_boxes
from hfvision.data.item import Item
from hfvision.data.masks import Polygons, as_patch, split_holes
from hfvision.data.metainfo import Metainfo
from hfvision.data.targets import MaskTarget, Objects
from hfvision.errors import DataError
from hfvision.formats.common.annotations import corners
from hfvision.render.warps import invert
from hfvision.streams.stream import Stream
from hfvision.tiling.rules import background_of
from hfvision.transforms.history import History
from hfvision.window import Window
from hfvision.writer.export.common import ExportReport, FileNames, split_word
from hfvision.writer.write_sources import has_warped_shards

_TRACED_SIDE = 8192
_NO_PROPERTIES = ("boxes", "labels", "area", "iscrowd", "keypoints")

_Polygon = list[np.ndarray]
"""Closed (K, 2) rings: the outline, and then the holes."""


def write(streams: Mapping[str, Stream[Any]], out: Path, report: ExportReport, progress: bool) -> None:
    """Write the targets. The tiles of an image may come in any order, so its file is closed last."""
    require_geo("The export as GeoJSON")
    for split, stream in streams.items():
        folder = out / split_word(split)
        folder.mkdir()
        names = FileNames()
        paths: dict[str, Path] = {}
        started = set()
        is_warped = has_warped_shards(stream)
        for item in tqdm(stream, unit="image", desc="Exporting", disable=not progress):
            if not isinstance(getattr(item, "target", None), Objects | MaskTarget):
                raise DataError(f"A dataset for {stream.metainfo.task} has no shapes, so GeoJSON cannot hold it.")
            if (path := paths.get(item.source_key)) is None:
                name = names.new(item.source_key.removesuffix(".svs"), "TIFF")
                path = paths[item.source_key] = (folder / name).with_suffix(".geojson")
                path.write_bytes(_header(item))
            with path.open("ab") as file:
                for feature in _features(item, _to_source(item, is_warped), report):
                    file.write((b",\n" if path in started else b"\n") + msgspec.json.encode(feature))
                    started.add(path)
        for path in paths.values():
            with path.open("ab") as file:
                file.write(b"\n]}\n")


def _header(item: Item[Any]) -> bytes:
    collection: dict[str, Any] = {"type": "FeatureCollection"}
    if (system := system_of(item.lazy_image.place)) is not None:
        code = system.to_epsg(100)
        name = system.to_wkt() if code is None else f"urn:ogc:def:crs:EPSG::{code}"
        collection["crs"] = {"type": "name", "properties": {"name": name}}
    return msgspec.json.encode(collection | {"features": []}).removesuffix(b"]}")


def _to_source(item: Item[Any], is_warped: bool) -> np.ndarray:
    """Return the (2, 3) map from the item's pixels to the ground, or else to the pixels of its whole image."""
    history = History.of(item)
    back = np.reshape(invert(history.matrix), (2, 3))  # refuses a mosaic, and what else has no way back
    if item.georeference:
        return np.reshape(item.georeference.transform, (2, 3))
    window = item.window
    if window and window.size == history.original_size:  # a tile that was stored as one
        back = np.add(back, ((0, 0, window.left), (0, 0, window.top)))
    elif window and window.overlap(Window.whole(history.original_size)) != window:
        is_warped = True  # shards of earlier releases have no mark
    if is_warped:
        raise DataError(
            f"{item.key!r} is from images that were stored resized or padded, or after another warp, so its place in "
            f"{item.source_key!r} is not known. Export the stream that it was written from, or shrink the images with "
            "max_size, which keeps their place."
        )
    return back


def _features(item: Item[Any], matrix: np.ndarray, report: ExportReport) -> Iterator[dict[str, Any]]:
    target = item.target
    metainfo = item.metainfo or Metainfo()
    if getattr(target, "instances", None) is not None or getattr(target, "keypoints", None) is not None:
        report.add("keypoints, and the instances beside a semantic mask, are left out", item.key)
    for label, polygons, properties in _regions(item) if isinstance(target, MaskTarget) else _objects(target):
        name = metainfo.classes[label] if metainfo.classes else str(label)
        properties = properties | {"class": name}
        if not item.georeference:  # what QuPath reads
            color = {"color": metainfo.palette[label]} if metainfo.palette else {}
            properties |= {"objectType": "annotation", "classification": {"name": name} | color}
        rings = [[(ring @ matrix[:, :2].T + matrix[:, 2]).tolist() for ring in polygon] for polygon in polygons]
        kind, coordinates = ("Polygon", rings[0]) if len(rings) == 1 else ("MultiPolygon", rings)
        yield {"type": "Feature", "geometry": {"type": kind, "coordinates": coordinates}, "properties": properties}


def _objects(objects: Objects) -> Iterator[tuple[int, list[_Polygon], dict[str, Any]]]:
    """Yield each object's label, polygons and properties. One without a mask is its box."""
    fields = {name: values for name, values in objects.object_fields().items() if name not in _NO_PROPERTIES}
    fields = {"score" if name == "scores" else name: values for name, values in fields.items()}
    for number, box in enumerate(objects.boxes.astype(np.float64)):
        shape = None if objects.shapes is None else objects.shapes[number]
        polygons = []
        if isinstance(shape, Polygons):
            polygons = list(map(split_holes, shape.rings))
        elif shape is not None:
            patch = as_patch(shape, objects.canvas_size)
            polygons = [polygon for _, polygon in _trace(patch.pixels, patch.pixels != 0, patch.window)]
        if not polygons:
            ring = np.array(corners(*box)) if len(box) == 4 else rotated_boxes.to_corners(box[None])[0]
            polygons = [split_holes(ring)]
        properties = {name: values[number : number + 1].tolist()[0] for name, values in fields.items()}
        yield objects.labels.item(number), polygons, properties | ({"iscrowd": 1} if objects.iscrowd[number] else {})


def _regions(item: Item[MaskTarget]) -> Iterator[tuple[int, list[_Polygon], dict[str, Any]]]:
    """Yield each connected region of a class. A large mask is traced in squares, at whose edges regions end."""
    whole = Window.whole(item.size)
    for top, left in product(*(range(0, side, _TRACED_SIDE) for side in item.size)):
        window = Window(top, left, _TRACED_SIDE, _TRACED_SIDE).overlap(whole)
        labels = item.target.lazy_semantic.read(window)[..., 0]
        is_shown = (labels != background_of(item)) & (labels != item.target.ignore_index)
        yield from ((label, [polygon], {}) for label, polygon in _trace(labels, is_shown, window))


def _trace(labels: np.ndarray, is_shown: np.ndarray, window: Window) -> Iterator[tuple[int, _Polygon]]:
    """Outline the regions of (h, w) labels along the edges of their pixels."""
    import rasterio.features

    if is_shown.any():
        for geometry, label in rasterio.features.shapes(np.array(labels, order="C"), np.ascontiguousarray(is_shown)):
            yield int(label), [np.add(ring, (window.left, window.top)) for ring in geometry["coordinates"]]
