"""Finds the scenes that vector shapes lie on, and brings the shapes into the scenes' pixels."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from hfvision.codecs.coordinate_systems import system_of, transformer
from hfvision.codecs.geo_info import GeoInfo
from hfvision.codecs.tiff import held_tiff
from hfvision.data.file_raster import TIFF_SUFFIXES
from hfvision.errors import DataError
from hfvision.formats.common.file import File
from hfvision.formats.common.images import RowImage
from hfvision.formats.common.pairs import fold_name
from hfvision.formats.common.report import OptionError, Reporter
from hfvision.formats.common.splits import split_of
from hfvision.formats.common.vector_files import PIXELS, Layer, parse_system
from hfvision.window import Size

_ENDING = re.compile(r"(\.(tiff?|svs|btf|ome|png|jpe?g))+$|[ ._-](labels?|annotations?|shapes|polygons)$")
_SPACENET = re.compile(r"(aoi_\d+_[a-z]+).*?_((?:img|chip)\d+)")
_WHICH_SYSTEM = 'Name their coordinate system, such as crs="EPSG:32633" or crs="pixels".'
_POLYGON, _MULTIPOLYGON, _COLLECTION = 3, 6, 7  # shapely's type ids
_TURNS = (0, 360, -360)  # in degrees of longitude
_LONGEST_EDGE = 1000  # a projection bends a kilometre by centimetres
_LONGEST_EDGE_DEGREES = 0.01


class Part(NamedTuple):
    """The features of a layer that belong to one scene: their (N,) positions, and their shapes before `matrix`.

    `matrix` is (2, 3) and leads to the scene's pixels. It is None for shapes that are in pixels.
    """

    layer: Layer
    positions: np.ndarray
    geometries: np.ndarray
    matrix: np.ndarray | None


def _name_key(stem: str) -> str:
    """Return what the names of a scene and of its own file of shapes share."""
    name = fold_name(stem)
    return "".join(found.groups()) if (found := _SPACENET.search(name)) else _ENDING.sub("", name)


class SceneFinder:
    """Gives each layer's features to the images that it is named after, or else to those that they lie on."""

    def __init__(self, images: Sequence[File], report: Reporter) -> None:
        self._images = images
        self._report = report
        self._by_key = defaultdict(list)
        self._by_name = defaultdict(list)
        for image in images:
            self._by_key[_name_key(image.stem)].append(image)
            self._by_name[image.name].append(image)
        self._ground = cache(_read_ground)

    def namesakes(self, file: File) -> list[File]:
        """Return the images that a file is named after: of several, those in its folder or else in its split."""
        found = self._by_key.get(_name_key(file.stem), [])
        beside = [image for image in found if image.folder == file.folder]
        found = beside or [image for image in found if split_of(image.folder) == split_of(file.folder)] or found
        if len(found) > 1 and not _SPACENET.search(fold_name(file.stem)):
            raise DataError(f"{file} may belong to {found[0]} or to {found[1]}. Name one folder with image_dir.")
        return found

    def parts(self, layer: Layer, split: str | None) -> Iterator[tuple[File, Part]]:
        """Yield each image that the layer has shapes on, with those shapes. Report the shapes that lie on none."""
        import shapely

        has_shape = ~(shapely.is_missing(layer.geometries) | shapely.is_empty(layer.geometries))
        self._warn_of(layer, np.flatnonzero(~has_shape), "has no shape")
        positions = np.flatnonzero(has_shape)
        if len(positions) and all("bounds_imcoords" in properties for properties in layer.properties):
            yield from self._xview_parts(layer, positions)
            return
        namesakes = self.namesakes(layer.file)
        if not namesakes and layer.system == PIXELS and len(self._images) > 1:
            raise DataError(f"{layer.file} has shapes in pixels, and no image has its name. Name it after its image.")
        images = namesakes or [image for image in self._images if not split or split_of(image.folder) in (None, split)]
        is_placed = np.zeros(len(has_shape), bool)
        source = _system_of_shapes(layer)
        tree = cache(lambda: shapely.STRtree(_unwrapped(layer.geometries, source)))
        for image in images:
            size, place = self._ground(image)
            if layer.system == PIXELS or not (len(positions) and place and place.transform):
                part = _pixel_part(layer, positions, image) if namesakes or len(self._images) == 1 else None
            else:
                part = _ground_part(layer, tree(), source, size, place)
            if part and (namesakes or len(part.positions)):
                is_placed[part.positions] = True
                yield image, part
        if len(positions) and not is_placed.any():
            bounds = ", ".join(f"{edge:.7g}" for edge in shapely.total_bounds(layer.geometries))
            where = namesakes[0] if namesakes else "any georeferenced TIFF, and no image has its name"
            raise DataError(f"The shapes of {layer.file}, within ({bounds}), do not lie on {where}. {_WHICH_SYSTEM}")
        self._warn_of(layer, np.flatnonzero(has_shape & ~is_placed), "lies on no image")

    def _xview_parts(self, layer: Layer, positions: np.ndarray) -> Iterator[tuple[File, Part]]:
        """Read xView's boxes from the properties. They are in pixels, and their scenes may overlap."""
        import shapely

        by_image = defaultdict(list)
        for position in positions.tolist():
            by_image[str(layer.properties[position].get("image_id"))].append(position)
        for name, on_image in by_image.items():
            if not (images := self._by_name.get(name)):
                self._warn_of(layer, np.array(on_image), "names an image that is not there")
                continue
            try:
                edges = np.array([layer.properties[n]["bounds_imcoords"].split(",") for n in on_image], float).T
                boxes = shapely.box(*edges.reshape(4, len(on_image)))
            except (ValueError, AttributeError):
                raise DataError(f"{layer.file} has bounds_imcoords for {name} that are no box. Correct them.") from None
            yield images[0], Part(layer, np.array(on_image), boxes, None)

    def _warn_of(self, layer: Layer, positions: np.ndarray, problem: str) -> None:
        for place in map(layer.place, positions.tolist()):
            self._report.warning("left_out", place, f"{place} {problem}, so it is left out.", problem)


def _read_ground(image: File) -> tuple[Size, GeoInfo | None]:
    if image.suffix not in TIFF_SUFFIXES:
        return (0, 0), None
    tiff = held_tiff(image.array().data, str(image))
    return tiff.sizes[0], tiff.place if tiff.is_upright else None


def _pixel_part(layer: Layer, positions: np.ndarray, image: File) -> Part:
    """Take the shapes as pixels, unless they are plainly on the ground."""
    import shapely

    geometries = layer.geometries[positions]
    if len(positions) and layer.system != PIXELS:
        bounds = shapely.bounds(geometries)
        extent = (bounds[:, 2:] - bounds[:, :2]).max() or np.ptp(bounds, axis=0).max()  # the latter for points
        if layer.system is not None or 0 < extent < 1:
            raise DataError(
                f"{layer.file} has shapes on the ground, but {image} has no georeference. Save it as a GeoTIFF or, if "
                'the shapes are in its pixels, set crs="pixels".'
            )
    return Part(layer, positions, geometries, None)


def _system_of_shapes(layer: Layer) -> Any:
    """Tell a layer's system. GeoJSON's standard is degrees, but many files are in their scenes' and do not say so."""
    import shapely

    if layer.system is None and (np.abs(shapely.bounds(layer.geometries)) > (180, 90, 180, 90)).any():
        return None
    return layer.system or parse_system("OGC:CRS84", layer.file)


def _unwrapped(geometries: np.ndarray, source: Any) -> np.ndarray:
    """Let a shape that steps over the date line go on beyond 180 degrees, and not back around the earth."""
    import shapely

    geometries = geometries.copy()
    west, _, east, _ = shapely.bounds(geometries).T
    is_wide = (west > -180) & (west < -170) & (east > 170)
    for index in np.flatnonzero(is_wide) if source and source.is_geographic else ():
        if (np.abs(shapely.get_coordinates(geometries[index])[:, 0]) > 170).all():
            geometries[index] = shapely.transform(geometries[index], lambda xy: xy + (xy < 0) * (360, 0))
    return geometries


def _ground_part(layer: Layer, tree: Any, source: Any, size: Size, place: GeoInfo) -> Part:
    """Find the shapes on a scene. `tree` is the `shapely.STRtree` of the layer's, which are in the system `source`."""
    import shapely

    to_ground = np.reshape((*(place.transform or ()), 0, 0, 1), (3, 3))
    outline = mapped(shapely.box(0, 0, size[1], size[0]), to_ground[:2])
    system = system_of(place)
    is_on_earth = all(crs and crs.geodetic_crs for crs in (source, system))  # a local grid cannot be converted
    if is_on_earth and not source.equals(system, ignore_axis_order=True):
        found, shapes = _reprojected(tree, source, system, outline.bounds)
    else:
        shapes = tree.geometries[found := np.sort(tree.query(_with_turns(outline, system)))]
    if system and system.is_geographic:
        shapes = _turned_onto(outline, shapes)
    is_on = shapely.intersects(outline, shapes)
    return Part(layer, found[is_on], shapes[is_on], np.linalg.inv(to_ground)[:2])


def _shift_east(geometries: Any, degrees: float) -> Any:
    return mapped(geometries, np.array([(1, 0, degrees), (0, 1, 0)]))


def _with_turns(area: Any, system: Any) -> Any:
    """Return an area with its copies a turn to the west and to the east, if it is in longitudes."""
    import shapely

    return shapely.union_all([_shift_east(area, turn) for turn in _TURNS]) if system and system.is_geographic else area


def _turned_onto(outline: Any, shapes: np.ndarray) -> np.ndarray:
    """Move shapes by whole turns onto a scene, whose longitudes may count from 0 to 360 or from -180 to 180.

    A shape on the seam of a map of the whole earth gets a part at each edge.
    """
    import shapely

    result = np.full(len(shapes), None)
    for turn in _TURNS:
        moved = _shift_east(shapes, turn)
        is_on = shapely.intersects(outline, moved)
        is_further = is_on & ~shapely.is_missing(result)
        moved[is_further] = shapely.union(shapely.make_valid(result[is_further]), shapely.make_valid(moved[is_further]))
        result[is_on] = moved[is_on]
    return result


def _reprojected(tree: Any, source: Any, system: Any, bounds: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N,) positions of the shapes near a scene's bounds, and those shapes in the scene's system.

    They are cut first, since a projection tears and folds what is far away. Long edges get corners to bend at.
    """
    import shapely

    left, bottom, right, top = around = transformer(system, source).transform_bounds(*bounds)
    if not np.isfinite(around).all():  # as for a map of the whole earth
        left, bottom, right, top = shapely.total_bounds(tree.geometries) + np.array((-1, -1, 1, 1))
    near = shapely.box(left, bottom, right + 360 * (right < left), top).buffer((top - bottom) / 2, join_style="mitre")
    near = _with_turns(near, source)
    shapes = tree.geometries[found := np.sort(tree.query(near))]
    step = _LONGEST_EDGE_DEGREES if source.is_geographic else _LONGEST_EDGE
    is_large = (shapely.length(shapes) > step) | ~shapely.covers(near, shapely.envelope(shapes))
    valid = shapely.make_valid(shapes[is_large], method="structure", keep_collapsed=False)
    shapes[is_large] = shapely.segmentize(shapely.intersection(valid, near), step)
    convert = transformer(source, system).transform
    shapes = shapely.transform(shapes, lambda xy: np.column_stack(convert(*xy.T)).clip(-1e30, 1e30))
    shapes[np.abs(shapely.bounds(shapes)).max(axis=1) >= 1e30] = None
    return found, shapes


def mapped(geometries: Any, matrix: np.ndarray) -> Any:
    """Apply a (2, 3) affine map to shapely geometries."""
    import shapely

    return shapely.transform(geometries, lambda xy: xy @ matrix[:, :2].T + matrix[:, 2])


def pixel_areas(part: Part, image: RowImage, line_width: float | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N,) positions and the polygons or multipolygons, in pixels, of what lies on the image."""
    import shapely

    # Rounding takes away the noise of the map, so that a shape on the edges of pixels stays on them.
    shapes = part.geometries if part.matrix is None else mapped(part.geometries, part.matrix)
    shapes = shapely.transform(shapes, lambda xy: xy.round(4))
    for index in np.flatnonzero(~np.isin(shapely.get_type_id(shapes), (_POLYGON, _MULTIPOLYGON))).tolist():
        pieces = shapely.get_parts(shapes[index])
        if (is_thin := shapely.get_dimensions(pieces) < 2).any():
            if line_width is None:
                raise OptionError(
                    f"{part.layer.place(part.positions[index])} is a {shapes[index].geom_type}, which has no area. "
                    "Give the width of lines and points in pixels, as line_width."
                )
            pieces[is_thin] = shapely.buffer(pieces[is_thin], line_width / 2)
        shapes[index] = shapely.union_all(shapely.make_valid(pieces))
    height, width = image.size
    bounds = shapely.bounds(shapes)
    is_cut = (bounds[:, :2] < 0).any(axis=1) | (bounds[:, 2:] > (width, height)).any(axis=1)
    is_changed = is_cut | ~shapely.is_valid(shapes)
    valid = shapely.make_valid(shapes[is_changed], method="structure", keep_collapsed=False)
    shapes[is_changed] = shapely.intersection(valid, shapely.box(0, 0, width, height))
    for index in np.flatnonzero(shapely.get_type_id(shapes) == _COLLECTION).tolist():
        shapes[index] = shapely.union_all([piece for piece in shapely.get_parts(shapes[index]) if piece.area])
    has_area = shapely.area(shapes) > 0
    if part.matrix is None and is_cut.any() and not has_area.any():
        raise DataError(f"The shapes of {part.layer.file} all lie outside of {image.file}. {_WHICH_SYSTEM}")
    # On the ground, a shape that only touches this scene lies on its neighbour.
    for position in part.positions[~has_area & (~is_cut | (part.matrix is None))].tolist():
        place = part.layer.place(position)
        image.report.warning("left_out", place, f"{place} has no area on {image.file}, so it is left out.", "area")
    return part.positions[has_area], shapes[has_area]
