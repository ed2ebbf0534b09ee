"""Reads the shapes of GeoJSON, GeoPackage, shapefile and ASAP files, with their properties and coordinate system."""

import codecs
import json
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from hfvision.errors import DataError
from hfvision.formats.common import limits
from hfvision.formats.common.file import File
from hfvision.formats.common.parsers import explain_json_errors, number, read_xml
from hfvision.formats.common.report import Location

PIXELS = "pixels"
"""Stands in the place of a coordinate system."""

SHAPEFILE_PARTS = (".shx", ".dbf", ".prj", ".cpg")
_MAGICS = {".shp": b"\0\0\x27\x0a", ".gpkg": b"SQLite format 3\0"}
_UNCLASSIFIED = "unclassified"
_QUPATH_TYPES = ("annotation", "detection", "cell", "tile", "tmaCore", "root")


@dataclass(eq=False)
class Layer:
    """Some features of one file.

    Attributes:
        geometries: (N,) shapely geometries, with None for a feature that has none.
        system: A `pyproj.CRS`, PIXELS, or None if the file does not tell.
    """

    file: File
    name: str
    geometries: np.ndarray
    properties: list[dict[str, Any]]
    system: Any

    def place(self, position: int) -> Location:
        layer = "" if self.name == self.file.stem else f" of the layer {self.name!r}"
        return Location(self.file, f"feature {position + 1}{layer}")


class _Feature(msgspec.Struct):
    type: str
    geometry: msgspec.Raw = msgspec.Raw(b"null")
    properties: dict[str, Any] | None = None
    features: "list[_Feature] | None" = None
    crs: dict[str, Any] | None = None


def read_layers(file: File, parts: Sequence[File], is_named_after_image: bool) -> list[Layer]:
    """Read a file of shapes. `parts` are the other files of a shapefile."""
    if file.suffix in _MAGICS:
        return list(_read_with_gdal(file, parts, is_named_after_image and file.suffix == ".gpkg"))
    return [_read_asap(file) if file.suffix == ".xml" else _read_geojson(file)]


def parse_system(text: str, place: object) -> Any:
    """Return the `pyproj.CRS` that a text such as "EPSG:32633" names, or PIXELS."""
    import pyproj

    try:
        return PIXELS if text == PIXELS else pyproj.CRS(text)
    except pyproj.exceptions.CRSError:
        raise DataError(f"{place} names the unknown coordinate system {text[:60]!r}. Give an EPSG code.") from None


def _read_geojson(file: File) -> Layer:
    import shapely

    data = file.read(limits.ANY_FILE).removeprefix(codecs.BOM_UTF8)
    with explain_json_errors(file, data):
        if re.search(rb":\s*NaN", data):  # it is no JSON, but Python and QuPath write it
            data = msgspec.json.encode(json.loads(data, parse_int=msgspec.Raw))  # the next line checks those
        found = msgspec.json.decode(data, type=_Feature | list[_Feature])  # QuPath also writes a bare list
    whole = _Feature("FeatureCollection", features=found) if isinstance(found, list) else found
    features = [whole] if whole.features is None else whole.features
    texts = np.array([bytes(feature.geometry) for feature in features], object)
    geometries = shapely.from_geojson(texts, on_invalid="ignore")
    layer = Layer(file, file.stem, geometries, [feature.properties or {} for feature in features], None)
    for position, feature in enumerate(features):
        if feature.type != "Feature":
            raise DataError(
                f"{layer.place(position)} is a {feature.type[:40]!r}. Save a FeatureCollection of Features."
            )
        if geometries[position] is None and texts[position] != b"null":
            geometries[position] = _lenient_geometry(texts[position], layer.place(position))
    if whole.crs:
        named = whole.crs.get("properties")
        layer.system = parse_system(str(named.get("name") if isinstance(named, dict) else whole.crs), file)
    if any(map(_is_of_qupath, layer.properties)):
        layer.system = layer.system or PIXELS
        layer.properties = list(map(_qupath_properties, layer.properties))
    return layer


def _lenient_geometry(text: bytes, place: Location) -> Any:
    """Read a geometry that GEOS refuses. Scripts often write rings that are not closed."""
    import shapely

    try:
        return shapely.geometry.shape(msgspec.json.decode(text))
    except (shapely.errors.ShapelyError, ValueError, TypeError, KeyError, IndexError, AttributeError) as error:
        raise DataError(f"{place} has no valid geometry: {error}. Correct it, or take it out.") from None


def _is_of_qupath(properties: dict[str, Any]) -> bool:
    return properties.get("objectType") in _QUPATH_TYPES or isinstance(properties.get("classification"), dict)


def _qupath_properties(given: dict[str, Any]) -> dict[str, Any]:
    properties = dict(given)
    named = properties.pop("classification", None)
    if isinstance(named, dict):
        named = named.get("name") or ": ".join(map(str, named.get("names") or ()))
    measurements = properties.pop("measurements", None)
    if not isinstance(measurements, dict):  # older versions write a list
        listed = measurements if isinstance(measurements, list) else ()
        measurements = {str(entry.get("name")): entry.get("value") for entry in listed if isinstance(entry, dict)}
    measurements = {name: value for name, value in measurements.items() if value != "NaN"}
    return measurements | properties | {"class": named or properties.get("class") or _UNCLASSIFIED}


def _read_asap(file: File) -> Layer:
    import shapely

    annotations = list(read_xml(file, limits.TEXT).iter("annotation"))
    layer = Layer(file, file.stem, np.empty(len(annotations), object), [], PIXELS)
    for position, annotation in enumerate(annotations):
        place = layer.place(position)
        said = annotation.attrib
        corners = [corner.attrib for corner in annotation.iter("coordinate")]
        corners.sort(key=lambda corner: number(corner.get("order", "0"), place))
        # ASAP writes the decimal sign of the computer's language.
        points = [[number(corner.get(axis, "").replace(",", "."), place) for axis in "xy"] for corner in corners]
        kind = said.get("type", "").lower()
        if kind in ("dot", "pointset"):
            layer.geometries[position] = shapely.MultiPoint(points)
        elif kind != "measurement" and len(points) >= 3:
            layer.geometries[position] = shapely.Polygon(points)
        group = said.get("partofgroup", "None")
        layer.properties.append({"class": _UNCLASSIFIED if group == "None" else group, "name": said.get("name")})
    return layer


def _read_with_gdal(file: File, parts: Sequence[File], keeps_names: bool) -> Iterator[Layer]:
    import pyogrio
    import shapely

    # GDAL goes by a file's content, and some of its formats point to other files and to URLs.
    if not file.excerpts(16)[0].startswith(_MAGICS[file.suffix]):
        raise DataError(f"{file} is no {file.suffix} file. Export it again, or move it away.")
    if file.suffix == ".shp" and (missing := {".shx", ".dbf"} - {part.suffix for part in parts}):
        raise DataError(f"{file} lacks its {min(missing)} file. Copy all files of that name.")
    with tempfile.TemporaryDirectory() as folder:
        for part in (*parts, file):  # copied, since they may lie in an archive
            (path := Path(folder, f"shapes{part.suffix}")).write_bytes(part.read())
        try:
            names = [name for name, kind in pyogrio.list_layers(path) if kind is not None]
            layers = [(name, pyogrio.raw.read(path, layer=name, datetime_as_string=True)) for name in names]
        except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError, UnicodeDecodeError) as error:
            raise DataError(f"{file} is damaged: {error}. Export it again.") from None
    for name, (facts, _, geometries, columns) in layers:
        values = [[None if value != value else value for value in column.tolist()] for column in columns]
        rows = zip(*values, strict=True) if values else [()] * len(geometries)
        properties = [dict(zip(facts["fields"].tolist(), row, strict=True)) for row in rows]
        system = parse_system(facts["crs"], file) if facts["crs"] else None
        shapes = shapely.from_wkb(geometries, on_invalid="fix")
        yield Layer(file, name if keeps_names or len(layers) > 1 else file.stem, shapes, properties, system)
