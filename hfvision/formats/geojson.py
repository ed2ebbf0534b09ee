"""Vector shapes on scenes and slides: GeoJSON, GeoPackage and shapefiles, and the files of QuPath and ASAP."""

import io
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from datasets import Image

from hfvision.codecs.coordinate_systems import require_geo
from hfvision.codecs.tiled_codec import write_by_windows
from hfvision.data.box_grid import BoxGrid
from hfvision.data.masks import Polygons, join_holes
from hfvision.data.metainfo import IGNORE_INDEX, with_classes
from hfvision.errors import DataError, choices
from hfvision.formats.common.annotations import ONE_CLASS, class_finder
from hfvision.formats.common.class_names import ClassesOption, by_number, given_classes, plain_name
from hfvision.formats.common.declaration import Declaration
from hfvision.formats.common.extra_fields import ExtraFields
from hfvision.formats.common.file import File
from hfvision.formats.common.file_tree import FileTree, Fit, Listing, by_text, excerpt, has_all
from hfvision.formats.common.images import RowImage, Sample, encode_png, image_contents, image_files
from hfvision.formats.common.objects import box_object, detection_features, is_crowd, object_column
from hfvision.formats.common.records import Contents
from hfvision.formats.common.splits import PathOption, group_by_split, split_of
from hfvision.formats.common.vector_files import SHAPEFILE_PARTS, Layer, parse_system, read_layers
from hfvision.formats.common.vector_scenes import Part, SceneFinder, pixel_areas
from hfvision.shards.schema import Row, mask_fields
from hfvision.window import Window

_SUFFIXES = (".geojson", ".gpkg", ".shp")
_MARKS = {".json": r'"type"\s*:\s*"Feature(Collection)?"', ".xml": "<ASAP_Annotations"}
_CLASS_PROPERTIES = ("class", "classname", "classification", "label", "category", "typeid", "classid")
_MOST_LIKELY_CLASSES = 50
_LEAST_SHAPES_A_CLASS = 10  # with more classes than those
_LAYER = "layer"
_WHICH_CLASS = (
    'Set class_property to a property, to "layer" for a class for each file or layer, or to "" for one class.'
)
_BACKGROUND = "background"
_MOST_PNG_PIXELS = 2**26
_BYTES_PER_SHAPE = 400


def read(
    files: FileTree,
    *,
    ann_file: PathOption = None,
    ann_dir: str | None = None,
    image_dir: str | None = None,
    classes: ClassesOption = None,
    class_property: str | None = None,
    label_type: Literal["objects", "semantic"] = "objects",
    crs: str | None = None,
    line_width: Annotated[float, msgspec.Meta(gt=0, le=10_000)] | None = None,
) -> Contents:
    """Give each scene the shapes that lie on it, as objects or painted into a mask."""
    require_geo("The format geojson")
    images = image_files(files.folder_option("image_dir", image_dir).files)
    finder = SceneFinder(images, files.report)
    scenes: dict[File, list[Part]] = defaultdict(list)
    splits: dict[File, str | None] = {}
    shared: dict[File, str | None] = {}
    for file, split in _find_files(files, ann_file, ann_dir, finder).items():
        if not (namesakes := finder.namesakes(file)):
            shared[file] = split
        files.report.account_for(file, *namesakes)
        # Without a file that concerns several scenes, they would be read with some of their objects missing.
        with files.report.catching("bad_annotation" if namesakes else "unreadable_dataset", file, not namesakes):
            for layer in read_layers(file, _shapefile_parts(files, file), bool(namesakes)):
                layer.system = parse_system(crs, "crs") if crs else layer.system
                for image, part in finder.parts(layer, split):
                    scenes[image].append(part)
                    if splits.setdefault(image, split or split_of(image.folder)) != (split or split_of(image.folder)):
                        raise DataError(f"{image} has shapes of several splits. Cut it apart, or join their files.")

    names = _class_names(scenes, class_property, shared)
    used = set(chain.from_iterable(names.values()))
    if not (given := given_classes(files, classes) or tuple(sorted(used, key=by_number))):
        raise DataError(f"No shape in {files.root} lies on an image. Check data_dir, image_dir and ann_file.")
    label_of = class_finder(given, used)
    labels = {
        layer: np.array([label_of(name, layer.place(position)) for position, name in enumerate(names[layer])], np.int64)
        for layer in names
    }
    extras = ExtraFields((feature for layer in names for feature in layer.properties), files, mask_fields())
    rows = _Rows(labels, extras, line_width)
    is_semantic = label_type == "semantic"
    with_background = (_BACKGROUND, *(name for name in given if name.lower() != _BACKGROUND))
    values = [0 if name.lower() == _BACKGROUND else with_background.index(name) for name in given]
    columns = partial(rows.semantic, values) if is_semantic else rows.objects

    def sample(image: File) -> tuple[str | None, Sample]:
        count = sum(len(part.positions) for part in scenes[image])
        file = scenes[image][0].layer.file
        found = Sample(image, partial(columns, scenes[image]), extra_bytes=count * _BYTES_PER_SHAPE, annotation=file)
        return splits[image], found

    entries = [sample(image) for image in images if image in scenes]
    samples = group_by_split(entries, lambda entry: entry.image, "Put each scene into a split's folder.", files.report)
    if not is_semantic:
        features = detection_features(given, mask_fields() | extras.features)
        return image_contents(files, with_classes("detection", given), samples, features)
    if len(with_background) > IGNORE_INDEX:
        raise DataError(f"{files.root} has {len(given)} classes, and its masks hold 254. Check class_property.")
    metainfo = with_classes("segmentation", with_background, [(0, 0, 0)])
    return image_contents(files, metainfo, samples, {"semantic": Image()})


def _find_files(files: FileTree, ann_file: PathOption, ann_dir: str | None, finder: SceneFinder) -> dict[File, Any]:
    """Return the files of shapes, each with the split that the user or its path gives."""

    def has_shapes(file: File) -> bool:
        return file.suffix in _SUFFIXES or (file.suffix in _MARKS and has_all(excerpt(file), _MARKS[file.suffix]))

    def named_split(file: File) -> str | None:
        return files.split_of(file.folder if finder.namesakes(file) else file.path)

    usual = filter(has_shapes, files.folder_option("ann_dir", ann_dir).files)
    if not (found := files.annotation_files(ann_file, usual, named_split)):
        raise DataError(f"{files.root} holds no GeoJSON, GeoPackage, shapefile or file of ASAP. Check data_dir.")
    firsts: dict[tuple[str, str], File] = {}
    for file in () if ann_file else found:
        if (first := firsts.setdefault((file.folder, file.stem), file)) is not file:
            raise DataError(f"{first} and {file} may have the same shapes. Keep one, or name it with ann_file.")
    return found


def _shapefile_parts(files: FileTree, file: File) -> list[File]:
    if file.suffix != ".shp":
        return []
    start = file.location[: -len(file.suffix)]
    if not any(other.location == file.location for other in files):  # an option has named it, outside the folder
        files.folder_option("ann_file", start.rpartition("/")[0])
    beside = {other.suffix: other for other in files.with_outside() if other.location[: -len(other.suffix)] == start}
    files.report.account_for(*(parts := [beside[suffix] for suffix in SHAPEFILE_PARTS if suffix in beside]))
    return parts


def _class_names(
    scenes: Mapping[File, Sequence[Part]], class_property: str | None, shared: Mapping[File, str | None]
) -> dict[Layer, list[str]]:
    """Name each feature's class, and take that property from the others. `shared` files are named after no image."""
    layers = list(dict.fromkeys(part.layer for parts in scenes.values() for part in parts))
    properties = [feature for layer in layers for feature in layer.properties]
    keys = list(dict.fromkeys(chain.from_iterable(properties)))
    if class_property is None:
        plain = {re.sub(r"[\W_]", "", key.lower()): key for key in keys}
        class_property = next((plain[key] for key in _CLASS_PROPERTIES if key in plain), None)
    elif class_property not in ("", _LAYER, *keys):
        raise DataError(f"No shape has the property {class_property!r}. {choices(class_property, keys)}")
    if class_property and class_property in keys:
        return {layer: list(_take_classes(layer, class_property)) for layer in layers}
    # As buildings.shp beside roads.shp, or in such folders, or as the layers of a GeoPackage.
    is_layered = any(len(parts) > 1 for parts in scenes.values()) or len({one.file for one in layers}) < len(layers)
    if class_property is None and is_layered:
        in_all = [key for key in keys if all(any(key in feature for feature in layer.properties) for layer in layers)]
        _refuse_likely_classes(properties, in_all, layers[0].file)
    if class_property == _LAYER or (class_property is None and is_layered):
        by_layer = all(len({part.layer.name for part in parts}) == len(parts) for parts in scenes.values())
        return {layer: [layer.name if by_layer else layer.file.folder_name] * len(layer.properties) for layer in layers}
    is_spacenet = all(re.search(r"aoi_\d", layer.file.name.lower()) for layer in layers)
    if properties and all(feature.get("building") == "yes" for feature in properties):  # as OpenStreetMap has it
        return {layer: ["building"] * len(layer.properties) for layer in layers}
    if class_property is None and not is_spacenet:
        _refuse_likely_classes(properties, keys, layers[0].file if layers else None)
        firsts: dict[str | None, File] = {}
        for file, split in shared.items():
            if re.sub(r"\d", "", (first := firsts.setdefault(split, file)).stem) != re.sub(r"\d", "", file.stem):
                raise DataError(f"{first} and {file} may be two classes or two areas. {_WHICH_CLASS}")
    kind = re.search("building|road", layers[0].file.path.lower()) if is_spacenet and layers else None
    return {layer: [kind[0] if kind else ONE_CLASS] * len(layer.properties) for layer in layers}


def _take_classes(layer: Layer, key: str) -> Iterator[str]:
    for position, properties in enumerate(layer.properties):
        value = properties.pop(key, None)
        if value is None or not (name := plain_name(int(value) if type(value) is float and not value % 1 else value)):
            raise DataError(f"{layer.place(position)} has no {key!r}, which gives the class. Add it, or take it out.")
        yield name


def _refuse_likely_classes(properties: Sequence[Mapping[str, Any]], keys: Sequence[str], file: File | None) -> None:
    """Refuse to make one class of all shapes if a property has a few values that repeat."""
    for key in keys:
        values = (feature.get(key) for feature in properties)
        counts = Counter(filter(_may_be_class, values))
        is_text = any(isinstance(value, str) for value in counts)
        most = max(_MOST_LIKELY_CLASSES, is_text * counts.total() // _LEAST_SHAPES_A_CLASS)
        if 1 < len(counts) <= most and (is_text or len(counts) < counts.total()):
            raise DataError(
                f"It is not clear which property of {file} gives the class. It may be {key!r}, with values such as "
                f"{next(iter(counts))!r}. {_WHICH_CLASS}"
            )


def _may_be_class(value: object) -> bool:
    return (isinstance(value, str | int) and value != "") or (type(value) is float and not value % 1)


@dataclass(frozen=True)
class _Rows:
    """Makes the target of a scene's row. `labels` has the (N,) classes of each layer's features."""

    labels: Mapping[Layer, np.ndarray]
    extras: ExtraFields
    line_width: float | None

    def objects(self, parts: Sequence[Part], image: RowImage) -> Row:
        objects = []
        for layer, position, bounds, area, rings in self._shapes(parts, image):
            properties = layer.properties[position]
            found = box_object(bounds, self.labels[layer].item(position), area=area, iscrowd=int(is_crowd(properties)))
            mask = {"polygons": [ring.ravel().tolist() for ring in rings], "rle": ""}
            objects.append(found | mask | self.extras.of(properties))
        return object_column(objects, (*mask_fields(), *self.extras.features))

    def semantic(self, values: Sequence[int], parts: Sequence[Part], image: RowImage) -> Row:
        """Paint the shapes in their order. A large mask is painted chunk by chunk, and read so too."""
        bounds = []
        shapes = []
        for layer, position, box, _, rings in self._shapes(parts, image):
            value = IGNORE_INDEX if is_crowd(layer.properties[position]) else values[self.labels[layer][position]]
            bounds.append(box)
            shapes.append((Polygons(tuple(rings)), value))
        grid = BoxGrid(np.reshape(bounds, (-1, 4)))

        def paint(window: Window) -> np.ndarray:
            plane = np.zeros(window.size, np.uint8)
            for number in grid.near(window.xyxy).tolist():
                shape, value = shapes[number]
                patch = shape.drawn_in(window)
                plane[patch.window.relative_to(window).slices][patch.pixels.view(bool)] = value
            return plane

        if math.prod(image.size) <= _MOST_PNG_PIXELS:
            return {"semantic": encode_png(paint(Window.whole(image.size)))}
        write_by_windows(file := io.BytesIO(), image.size, np.dtype(np.uint8), paint)
        return {"semantic": file.getvalue()}

    def _shapes(self, parts: Sequence[Part], image: RowImage) -> Iterator[tuple[Layer, int, Any, float, list[Any]]]:
        """Yield each shape's layer and position there, and its xyxy box, area and rings in pixels."""
        import shapely

        for part in parts:
            positions, shapes = pixel_areas(part, image, self.line_width)
            if not len(shapes):
                continue
            _, points, starts = shapely.to_ragged_array(shapes, include_z=False)
            ring_starts = starts[0].tolist()
            polygon_starts = starts[1].tolist()
            # Without a multipolygon among them, each shape is one polygon.
            shape_starts = starts[2].tolist() if len(starts) > 2 else range(len(shapes) + 1)
            measures = zip(positions.tolist(), shapely.bounds(shapes).tolist(), shapely.area(shapes), strict=True)
            for number, (position, bounds, area) in enumerate(measures):
                polygons = range(shape_starts[number], shape_starts[number + 1])
                ends = (ring_starts[polygon_starts[n] : polygon_starts[n + 1] + 1] for n in polygons)
                rings = [join_holes([points[a:b] for a, b in pairwise(of_polygon)]) for of_polygon in ends]
                yield part.layer, position, bounds, float(area), rings


def _sniff(listing: Listing) -> Fit:
    is_marked = any(by_text(suffix, mark)(listing) for suffix, mark in _MARKS.items())
    return Fit.FORMAT.when(is_marked or listing.has(r"\.(geojson|gpkg|shp)$"))


DATASETS = {
    "geojson": Declaration(read, "boxes and masks, or semantic masks", sniff=_sniff, passes_over=r"\.(qmd|qix|sb[nx])$")
}
