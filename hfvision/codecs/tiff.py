"""Any TIFF as it is stored, window by window: its bands, its levels, and only the chunks that a window touches."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO, Any

import cv2
import imagecodecs
import numpy as np
import pyarrow as pa

from hfvision.codecs.encoded import Encoded, checksum
from hfvision.codecs.geo_info import GeoInfo, read_place, with_described_microns
from hfvision.codecs.headers import TIFF_MAGICS, unreadable_error
from hfvision.codecs.tiled_codec import CHECKSUMS_TAG, NODATA_TAG, chunk_spans, tiff_summary
from hfvision.errors import DataError
from hfvision.timing import timed
from hfvision.window import Size, Window

DTYPES = tuple(map(np.dtype, ("uint8", "uint16", "int16", "float32")))
_BLACK_IS_ZERO = 1
_RGB = 2
_YCBCR = 6
_JPEG = (6, 7)
_APERIO_YCBCR = 33003
_LERC = 34887
_PLAIN_SPACES = {1: "GRAYSCALE", 3: "RGB", 4: "CMYK"}
_WHITE = 255
_ORIENTATION = 274
_TILE_OFFSETS = 324
_TILE_LENGTHS = 325
_ASSOCIATED_ALPHA = 1
_CHROMA_STEP = 46  # the byte of a JPEG 2000 stream that tells whether colour is subsampled
_CHUNKS_AT_ONCE = 256

ReadRanges = Callable[[list[tuple[int, int]]], Sequence[Any]]
"""Gives the bytes of a file from each start to before each stop."""


class DamagedChunkError(Exception):
    pass


class _Level:
    """The pages of one resolution. A plane is what one chunk has of a pixel: all bands of a page, or one of them."""

    def __init__(self, pages: Sequence[Any], is_slide: bool) -> None:
        first = pages[0].keyframe
        planes_a_page, _, height, width, self._bands_a_plane = first.shaped
        self.size: Size = height, width
        self.bands = len(pages) * planes_a_page * self._bands_a_plane
        self._chunk = (first.tilelength, first.tilewidth) if first.is_tiled else (first.rowsperstrip, width)
        grid = -(-height // self._chunk[0]), -(-width // self._chunk[1])
        shape = len(pages) * planes_a_page, *grid
        places = np.array([(page.dataoffsets, page.databytecounts) for page in pages], np.int64).swapaxes(0, 1)
        if is_slide and shape[0] == 1 and not places.shape[2] % grid[1]:  # scanners leave out the last rows of glass
            places = np.pad(places, ((0, 0), (0, 0), (0, max(math.prod(grid) - places.shape[2], 0))))
        self._starts = places[0].reshape(shape).copy()
        self.stops = self._starts + places[1].reshape(shape)
        self._planes_a_page = planes_a_page
        self._compression = first.compression
        self._decode = first.decode
        self._dtype = first.dtype
        self._jpeg_space = _unconverted_space(first, self._bands_a_plane)
        self._header = first.jpegheader
        self._tables = [page.jpegtables for page in pages]
        checksums = first.tags.valueof(CHECKSUMS_TAG)
        self.checksums = None if checksums is None else np.array(checksums).reshape(shape)
        for page in pages:  # offsets kept as Python ints would take megabytes for each open slide
            page.dataoffsets = page.databytecounts = ()
        for code in (_TILE_OFFSETS, _TILE_LENGTHS):
            if code in first.tags:
                del first.tags[code]

    def read(self, window: Window, bands: Sequence[int], ranges: ReadRanges, out: np.ndarray, blank: float) -> None:
        columns = list(chunk_spans(window.left, window.right, self._chunk[1]))
        chunks = [
            ((plane, row, column), (inner_rows, inner_columns, inner), (outer_rows, outer_columns, outer))
            for plane, inner, outer in self._planes(bands)
            for row, inner_rows, outer_rows in chunk_spans(window.top, window.bottom, self._chunk[0])
            for column, inner_columns, outer_columns in columns
        ]
        for first in range(0, len(chunks), _CHUNKS_AT_ONCE):
            some = chunks[first : first + _CHUNKS_AT_ONCE]
            stored = ranges([(self._starts.item(at), self.stops.item(at)) for at, _, _ in some])
            for (at, inner, outer), data in zip(some, stored, strict=True):
                # A sparse file leaves out the chunks that have nothing.
                out[outer] = self._pixels(at, data)[inner] if self.stops[at] > self._starts[at] else blank

    def _planes(self, bands: Sequence[int]) -> list[tuple[int, Any, Any]]:
        """List each plane that is needed, with the bands that are taken from it and their places in the result."""
        found: dict[int, list[tuple[int, int]]] = {}
        for place, band in enumerate(bands):
            found.setdefault(band // self._bands_a_plane, []).append((band % self._bands_a_plane, place))
        return [(plane, *map(_as_index, zip(*pairs, strict=True))) for plane, pairs in found.items()]  # type: ignore[misc]

    @timed("decode")
    def _pixels(self, at: tuple[int, int, int], data: Any) -> np.ndarray:
        if self.checksums is not None and checksum(data) & 0xFFFFFFFF != self.checksums[at]:
            raise DamagedChunkError("a chunk does not match its checksum")
        page, plane = divmod(at[0], self._planes_a_page)
        number = (plane * self.stops.shape[1] + at[1]) * self.stops.shape[2] + at[2]
        tables = self._tables[page]
        try:
            if self._compression == _LERC:
                pixels = _decode_lerc(bytes(data), self._bands_a_plane, self._dtype)
            elif space := self._jpeg_space:
                decoded = imagecodecs.jpeg8_decode(data, tables=tables, colorspace=space, outcolorspace=space)
                pixels = np.atleast_3d(decoded)
            else:
                pixels = self._decode(bytes(data), number, jpegtables=tables, jpegheader=self._header)[0][0]
        except MemoryError:
            raise
        except Exception as error:  # each codec has errors of its own
            raise DamagedChunkError(str(error)) from None
        if self._compression == _APERIO_YCBCR and data[_CHROMA_STEP] == 1:  # the codec converts only subsampled colour
            return cv2.cvtColor(np.ascontiguousarray(pixels[..., (0, 2, 1)]), cv2.COLOR_YCrCb2RGB)
        return pixels


def _unconverted_space(page: Any, bands_a_plane: int) -> str | None:
    """Return the colour space that leaves a JPEG's bands as they are, if they are no colours of a picture."""
    is_picture = page.photometric != _BLACK_IS_ZERO and bands_a_plane == page.samplesperpixel
    return None if page.compression != _JPEG[1] or is_picture else _PLAIN_SPACES.get(bands_a_plane)


def _decode_lerc(data: bytes, bands: int, dtype: np.dtype) -> np.ndarray:
    """Decode a chunk as (h, w, bands). LERC keeps NaN, and an alpha band of 0 and 255, as a mask beside the values."""
    values, valid = imagecodecs.lerc_decode(data, masks=True)
    if valid is not None and valid.ndim == 3:  # a mask for each band, which then come one after another
        values = np.moveaxis(values, 0, 2)
        valid = np.moveaxis(valid, 0, 2)
    values = np.atleast_3d(values)
    valid = np.atleast_3d(np.ones(values.shape[:2], bool) if valid is None else valid)
    if values.shape[2] == bands - 1:
        return np.dstack((values * valid, valid * np.uint8(255)))
    return np.where(valid, values, dtype.type(np.nan if dtype.kind == "f" else 0))


def _as_index(numbers: Sequence[int]) -> slice | list[int]:
    """Turn consecutive numbers into a slice, which copies nothing, and others into a list."""
    is_run = list(numbers) == list(range(numbers[0], numbers[0] + len(numbers)))
    return slice(numbers[0], numbers[0] + len(numbers)) if is_run else list(numbers)


class TiffImage:
    """The first image of a TIFF of `nbytes`. `file` is read only here, and `name` is for messages.

    Attributes:
        sizes: The (height, width) of each level, the largest first.
        rgb_bands: The bands that show as red, green and blue, or None if more than that is needed to show it.
        has_other_images: Whether it holds more than its levels, a slide's label and a mask of valid pixels.
        fingerprint: Changes with the length of any chunk, and with its place.
    """

    def __init__(self, file: IO[bytes], nbytes: int, name: str) -> None:
        import tifffile

        try:
            with tifffile.TiffFile(file, _multifile=False) as tiff:
                self._parse(tiff, name)
        except (DataError, MemoryError, ConnectionError, PermissionError):
            raise
        except Exception as error:  # tifffile raises nearly anything at a damaged file
            raise unreadable_error(name, f"is no TIFF, or is damaged ({error}). Replace it, or take it out") from None
        if max(int(level.stops.max()) for level in self._levels) > nbytes:
            raise unreadable_error(name, f"is cut off after {nbytes:,} bytes. Copy it again, or take it out")

    def _parse(self, tiff: Any, name: str) -> None:
        import tifffile

        series = tiff.series[0]
        page = series.keyframe
        _check_axes(series, name)
        if page.compression not in tifffile.TIFF.DECOMPRESSORS:
            raise unreadable_error(
                name, f"has the compression {page.compression!r}, which is not read. Save it with another"
            )
        _check_one_file(tiff, name)
        stated = read_place(page.tags)
        self.place = with_described_microns(stated, page.tags)
        has_microns_only = bool(self.place and not self.place.transform)
        is_slide = page.is_tiled and page.photometric in (_RGB, _YCBCR) and (tiff.is_svs or has_microns_only)
        self._levels = [_Level(list(level.pages), is_slide) for level in _pyramid(tiff)]
        for level in self._levels[1:] if tiff.is_philips else ():  # each is padded to whole tiles
            factor = 2 ** round(math.log2(page.imagewidth / level.size[1]))
            level.size = min(page.imagelength // factor, level.size[0]), min(page.imagewidth // factor, level.size[1])
        self.sizes = [level.size for level in self._levels]
        self.bands = self._levels[0].bands
        self.dtype = check_dtype(page.dtype, name)
        self.is_tiled = page.is_tiled
        self.has_checksums = self._levels[0].checksums is not None
        self.nodata = _nodata(page.tags.valueof(NODATA_TAG), self.dtype)
        self.is_upright = page.tags.valueof(_ORIENTATION, 1) == 1
        self._blank = _WHITE if is_slide and self.nodata is None and self.dtype == np.uint8 else self.nodata or 0
        self.rgb_bands = _rgb_bands(page, self.bands) if self.is_upright else None
        others = (other.keyframe for other in tiff.series[1:] if not tiff.is_svs)
        self.has_other_images = any(not (other.is_reduced or other.is_mask) for other in others)
        # Stored links have this, so it may not change with what else is read from a description.
        self.fingerprint = checksum(self._levels[0].stops.tobytes() + repr(stated).encode())
        self.is_compressed = page.compression != 1
        if page.photometric == _YCBCR and page.compression not in (*_JPEG, _APERIO_YCBCR):
            raise unreadable_error(name, "holds YCbCr colours outside of JPEG, which are not read. Save it as RGB")

    def read(self, level: int, window: Window, bands: Sequence[int], ranges: ReadRanges) -> np.ndarray:
        """Decode a window, in that level's pixels, as (h, w, len(bands)). Raises DamagedChunkError."""
        out = np.empty((*window.size, len(bands)), self.dtype)
        try:
            self._levels[level].read(window, bands, ranges, out, self._blank)
        except (ValueError, IndexError) as error:
            if isinstance(error, DataError):
                raise
            raise DamagedChunkError("a chunk has another shape than the file states") from None
        return out


def held_tiff(data: bytes | memoryview, name: str) -> TiffImage:
    """Parse a TIFF that is in memory."""
    return TiffImage(pa.BufferReader(pa.py_buffer(data)), len(data), name)


def rgb_tiff(data: bytes | memoryview, name: str) -> TiffImage | None:
    """Parse a tiled TIFF whose regions can be shown as RGB. Return None for any other file."""
    if (summary := tiff_summary(data)) and summary.is_tiled:
        with suppress(DataError):
            tiff = held_tiff(data, name)
            return tiff if tiff.rgb_bands else None
    return None


def tiff_geo_info(file: Encoded) -> GeoInfo | None:
    """Read the georeference and pixel size of a file that is decoded whole. Only an upright TIFF has them."""
    if file.data[:4].tobytes() in TIFF_MAGICS:
        with suppress(DataError):
            tiff = held_tiff(file.data.data, file.name)
            return tiff.place if tiff.is_upright else None
    return None


def check_dtype(dtype: Any, name: str) -> np.dtype:
    native = np.dtype(np.uint8 if dtype == np.bool_ else dtype).newbyteorder("=")
    if native not in DTYPES:
        raise unreadable_error(
            name, f"has pixels of {native}, which are not read. Save it as uint8, uint16, int16 or float32"
        )
    return native


def _check_axes(series: Any, name: str) -> None:
    """Refuse stacks of slices or times. Other pages count as bands."""
    page = series.keyframe
    axes = dict(zip(series.axes, series.shape, strict=True))
    if page.imagedepth > 1 or any(axes.get(axis, 1) > 1 for axis in "ZT"):
        raise unreadable_error(
            name, f"is a stack with the axes {series.axes}, which is not read. Save each slice as a file"
        )
    if "C" not in axes and len(series.pages) > min(page.imagelength, page.imagewidth):
        raise unreadable_error(
            name,
            f"has {len(series.pages)} pages of {page.imagewidth}x{page.imagelength}, as tifffile writes an (H, W, C) "
            "array unless it is told otherwise. Write it with photometric='minisblack', planarconfig='contig'",
        )


def _check_one_file(tiff: Any, name: str) -> None:
    """Refuse an OME-TIFF whose first image has planes in other files."""
    first_image = (tiff.ome_metadata or "").partition("Pixels>")[0]
    if len(files := sorted(set(re.findall(r'FileName="([^"]*)"', first_image)))) > 1:
        raise unreadable_error(
            name,
            f"has its channels in {len(files)} files, such as {files[0]} and {files[1]}. Join them into one, as with "
            "bfconvert of Bio-Formats",
        )


def _pyramid(tiff: Any) -> list[Any]:
    """List the first image's levels, the largest first. tifffile finds only those at steps of 2, 3 or 4."""
    series = tiff.series[0]
    levels = {level.keyframe.imagewidth: level for level in series.levels}
    for other in () if tiff.is_svs else tiff.series[1:]:
        for level in other.levels:
            if len(level.pages) == len(series.pages) and _is_reduction_of(level.keyframe, series.keyframe):
                levels.setdefault(level.keyframe.imagewidth, level)
    return [levels[width] for width in sorted(levels, reverse=True)]


def _is_reduction_of(smaller: Any, page: Any) -> bool:
    """Tell whether one page shows the same picture as another, at a lower resolution."""
    is_alike = smaller.samplesperpixel == page.samplesperpixel and smaller.dtype == page.dtype
    if not is_alike or not smaller.is_reduced or smaller.is_mask or (page.is_tiled and not smaller.is_tiled):
        return False
    factor = page.imagewidth / smaller.imagewidth
    return factor > 1 and abs(page.imagelength / factor - smaller.imagelength) <= 1 + page.imagelength / page.imagewidth


def _nodata(text: Any, dtype: np.dtype) -> float | None:
    """Parse GDAL's no-data tag. Return None if no pixel can have that value."""
    with suppress(ValueError, TypeError):
        value = float(str(text).replace(",", "."))
        if dtype.kind == "f":
            most = float(np.finfo(dtype).max)
            return float(dtype.type(min(max(value, -most), most))) if math.isfinite(value) else value
        if value.is_integer() and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
            return int(value)
    return None


def _rgb_bands(page: Any, bands: int) -> tuple[int, ...] | None:
    is_plain = (
        page.bitspersample in (8, 16)
        and page.dtype.kind == "u"
        and _ASSOCIATED_ALPHA not in page.extrasamples
        and bands == page.samplesperpixel
    )
    if is_plain and page.photometric in (_RGB, _YCBCR) and bands in (3, 4):
        return 0, 1, 2
    return (0, 0, 0) if is_plain and page.photometric == _BLACK_IS_ZERO and bands == 1 else None
