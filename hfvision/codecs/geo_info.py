"""Where an image lies on the ground, and how large its pixels are on a slide, as a TIFF's tags tell."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_DESCRIPTION = 270
_X_RESOLUTION = 282
_Y_RESOLUTION = 283
_RESOLUTION_UNIT = 296
_PIXEL_SCALE = 33550
_TIE_POINTS = 33922
_TRANSFORMATION = 34264
_KEY_TAGS = {34735: "H", 34736: "d", 34737: "s"}
_MODEL_TYPE = 1024
_RASTER_TYPE = 1025
_GEOGRAPHIC_CRS = 2048
_PROJECTED_CRS = 3072
_IS_GEOGRAPHIC = 2
_PIXEL_IS_POINT = 2
_USER_DEFINED = 32767
_CENTIMETER = 3
_MICRONS_IN = {"nm": 1e-3, "\u00b5m": 1.0, "\u03bcm": 1.0, "um": 1.0, "mm": 1e3, "cm": 1e4}
_MORE_MICRONS_IN = {"pm": 1e-6, "m": 1e6, "micron": 1.0, "microns": 1.0, "\\u00B5m": 1.0, "&#181;m": 1.0}
_OME_UNIT = re.compile('PhysicalSizeXUnit="([^"]+)"')

GeoTransform = tuple[float, ...]
"""(a, b, c, d, e, f), which takes (x, y) to (a * x + b * y + c, d * x + e * y + f)."""


class Georeference(NamedTuple):
    """An image's place on the ground.

    Attributes:
        crs: Such as "EPSG:32618". None if the file's system has no EPSG code.
        transform: (a, b, c, d, e, f), as `rasterio.Affine` takes them. The point (x, y) of the image, in which pixel i
            spans i to i + 1, lies at (a * x + b * y + c, d * x + e * y + f).
    """

    crs: str | None
    transform: GeoTransform


class GeoInfo(NamedTuple):
    """An image's place on the ground, GeoTIFF's tags for its coordinate system, and a pixel's size in microns."""

    transform: GeoTransform | None
    key_tags: tuple[tuple[int, Any], ...]
    microns: tuple[float, float] | None

    @property
    def georeference(self) -> Georeference | None:
        keys = _keys(self.key_tags)
        code = keys.get(_GEOGRAPHIC_CRS if keys.get(_MODEL_TYPE) == _IS_GEOGRAPHIC else _PROJECTED_CRS, 0)
        crs = f"EPSG:{code}" if 0 < code < _USER_DEFINED else None
        return None if self.transform is None else Georeference(crs, self.transform)

    def moved(self, back: Sequence[float]) -> "GeoInfo":
        """Return the place of a warped image, whose points the affine map `back` takes to those of this one."""
        transform = self.transform and _compose(self.transform, back)
        microns = self.microns
        if microns:
            width, height = microns
            a, b, _, d, e, _ = back
            microns = math.hypot(a * width, d * height), math.hypot(b * width, e * height)
        return GeoInfo(transform, self.key_tags, microns)

    def tiff_settings(self) -> dict[str, Any]:
        """Return the arguments with which tifffile writes it."""
        settings: dict[str, Any] = {"extratags": []}
        if self.microns:
            settings |= {"resolution": [1e4 / side for side in self.microns], "resolutionunit": _CENTIMETER}
        if self.transform:
            a, b, c, d, e, f = _compose(self.transform, _shift(_corner_offset(self.key_tags)))
            tags = [(code, _KEY_TAGS[code], len(value), value, True) for code, value in self.key_tags]
            matrix = a, b, 0, c, d, e, 0, f, 0, 0, 0, 0, 0, 0, 0, 1
            settings["extratags"] = [(_TRANSFORMATION, "d", len(matrix), matrix, True), *tags]
        return settings


def read_place(tags: Any) -> GeoInfo | None:
    """Read the georeference and the pixel size from the tags of a page that tifffile has parsed."""
    key_tags = tuple((code, _as_stored(tags[code].value)) for code in _KEY_TAGS if code in tags)
    transform = _transform(tags)
    microns = _microns(tags)
    transform = transform and _compose(transform, _shift(-_corner_offset(key_tags)))
    return GeoInfo(transform, key_tags, microns) if transform or microns else None


def with_described_microns(place: GeoInfo | None, tags: Any) -> GeoInfo | None:
    """Add the pixel size that a description of Philips, of ImageJ, or of OME in a rare unit gives."""
    description = str(tags.valueof(_DESCRIPTION, ""))
    units = _MICRONS_IN | _MORE_MICRONS_IN
    sides: Sequence[float] = ()
    if found := re.findall(r'"DICOM_PIXEL_SPACING"[^>]*>([^<]*)', description.split("PixelDataRepresentation", 1)[-1]):
        sides = [1e3 * float(side) for side in re.findall(r"\d*\.?\d+(?:[eE][-+]?\d+)?", found[0])[::-1]]
    elif description.startswith("ImageJ=") and (unit := re.search(r"^unit=(.*)", description, re.MULTILINE)):
        resolutions = (tags.valueof(code, (0, 0)) for code in (_X_RESOLUTION, _Y_RESOLUTION))
        sides = [units.get(unit[1].strip(), 0) * length / pixels for pixels, length in resolutions if pixels]
    elif unit := _OME_UNIT.search(description):
        sides = [units.get(unit[1], 0) * side for side in _ome_sides(description)]
    if len(sides) != 2 or not all(sides):
        return place
    return (place or GeoInfo(None, (), None))._replace(microns=(sides[0], sides[1]))


def _as_stored(value: Any) -> Any:
    if isinstance(value, str | bytes):
        return value.encode() if isinstance(value, str) else value
    return tuple(np.ravel(value).tolist())


def _transform(tags: Any) -> GeoTransform | None:
    """Read the map from pixels to the ground. Ground control points without a scale give none."""
    if len(matrix := np.ravel(tags.valueof(_TRANSFORMATION, ()))) == 16:
        return tuple(matrix[[0, 1, 3, 4, 5, 7]].tolist())
    scale, ties = (np.ravel(tags.valueof(code, ())).tolist() for code in (_PIXEL_SCALE, _TIE_POINTS))
    if len(scale) < 2 or len(ties) < 6:
        return None
    column, row, _, x, y = ties[:5]
    down = abs(scale[1])  # GDAL, and so QGIS, takes a negative one for a writer's mistake
    return scale[0], 0.0, x - column * scale[0], 0.0, -down, y + row * down


def _microns(tags: Any) -> tuple[float, float] | None:
    """Read a pixel's size from Aperio's or OME's description, or a resolution in cm. One in inches is for print."""
    description = str(tags.valueof(_DESCRIPTION, ""))
    if found := re.search(r"\|\s*MPP = (\d+(?:[.,]\d+)?)", description):
        side = float(found[1].replace(",", "."))
        return side, side
    if sides := _ome_sides(description):
        unit = _OME_UNIT.search(description)
        factor = _MICRONS_IN.get(unit[1].replace("&#181;", "u")) if unit else 1.0
        return (sides[0] * factor, sides[1] * factor) if factor else None
    across, down = (tags.valueof(code, (0, 0)) for code in (_X_RESOLUTION, _Y_RESOLUTION))
    if tags.valueof(_RESOLUTION_UNIT) == _CENTIMETER and all((*across, *down)):
        return 1e4 * across[1] / across[0], 1e4 * down[1] / down[0]
    return None


def _ome_sides(description: str) -> tuple[float, ...]:
    """Read a pixel's width and height from OME's description, in its unit. Return () unless it has both."""
    width, height = (re.search(rf'PhysicalSize{axis}="([\d.eE+-]+)"', description) for axis in "XY")
    return (float(width[1]), float(height[1])) if width and height else ()


def _keys(key_tags: tuple[tuple[int, Any], ...]) -> dict[int, int]:
    """Read the GeoTIFF keys that are one short number. An entry is a key, its value's tag, a count and a value."""
    numbers = dict(key_tags).get(min(_KEY_TAGS), ())
    return {numbers[at]: numbers[at + 3] for at in range(4, len(numbers) - 3, 4) if numbers[at + 1] == 0}


def _corner_offset(key_tags: tuple[tuple[int, Any], ...]) -> float:
    """Return 0.5 if the file states the place of a pixel's centre, and 0 if that of its corner."""
    return 0.5 if _keys(key_tags).get(_RASTER_TYPE) == _PIXEL_IS_POINT else 0.0


def _shift(by: float) -> GeoTransform:
    return 1, 0, by, 0, 1, by


def _compose(second: Sequence[float], first: Sequence[float]) -> GeoTransform:
    return tuple((np.reshape(second, (2, 3)) @ np.reshape((*first, 0, 0, 1), (3, 3))).ravel().tolist())
