"""Makes the image columns of rows, in files that every reader can decode, the way up that annotations see them."""

import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import cv2
import numpy as np

from hfvision.codecs.conversion_warnings import pixel_losses
from hfvision.codecs.decode import encoded_file, file_header
from hfvision.codecs.encoded import is_link
from hfvision.codecs.headers import MAX_PIXELS, MAX_SIDE, UNREADABLE, Header, read_header, strip_metadata
from hfvision.codecs.jpeg.libjpeg import ends_early
from hfvision.codecs.jpeg.segments import JPEG_MAGIC
from hfvision.codecs.png import PNG_MAGIC
from hfvision.codecs.seek_tables import make_seek_table
from hfvision.codecs.tiled_codec import encode_tiff, tiff_summary
from hfvision.data.extras import file_raster, storable_values
from hfvision.data.file_raster import TIFF_SUFFIXES, link_to, not_rgb
from hfvision.data.metainfo import Metainfo
from hfvision.errors import DataError
from hfvision.formats.common.file import Derived, File
from hfvision.formats.common.file_tree import FileTree, ImageOptions
from hfvision.formats.common.records import Contents, Record
from hfvision.formats.common.report import Location, Reporter
from hfvision.shards.schema import Row, image_features
from hfvision.shards.writer import MAX_IMAGE_BYTES
from hfvision.window import Size

_ENDINGS = (b"\xff\xd9", b"IEND\xaeB`\x82")
_SUFFIXES = re.compile(r"\.(jpe?g|jpe|jfif|png|bmp|gif|tiff?|btf|svs|webp|avif|ppm|pgm|jp2|mpo)")
ARRAY_SUFFIXES = (".npy", ".mat")
_PACKAGES = {".dcm": "pydicom", ".dicom": "pydicom", ".mat": "scipy"}
_PACKAGES |= dict.fromkeys((".heic", ".heif", ".hif"), "pillow-heif")
_MASK_NAMES = ("segmentation", "type_map", "mask", "label", "labels")


def encode_png(pixels: np.ndarray) -> bytes:
    """Encode (H, W) grey or (H, W, 3) RGB pixels as PNG."""
    return cv2.imencode(".png", pixels[..., ::-1] if pixels.ndim == 3 else pixels)[1].tobytes()


def missing_package(file: File) -> str | None:
    """Return the package that would read the file, unless it is installed."""
    package = _PACKAGES.get(file.suffix)
    return package if package and not find_spec(package.replace("-", "_")) else None


def converted_files(files: Iterable[File], with_arrays: bool) -> list[File]:
    """Return the files that can be converted, each as one whose bytes are a PNG or a TIFF."""
    found = (file for file in files if file.suffix in _READERS and (with_arrays or file.suffix not in ARRAY_SUFFIXES))
    return [
        file if isinstance(file.member, Derived) else replace(file, member=Derived(partial(_convert, file)))
        for file in found
        if not missing_package(file)
    ]


def _convert(file: File) -> bytes:
    data = file.read()
    try:
        pixels = np.atleast_3d(storable_values(_READERS[file.suffix](data), file.name))
    except MemoryError:
        raise
    except Exception as error:  # each library has errors of its own
        message = f"{file} cannot be read as one image: {str(error).rstrip('.')}. Convert it, or take it out."
        raise DataError(message).about("unreadable_image", file) from None
    is_plain = pixels.dtype in (np.uint8, np.uint16) and pixels.shape[2] in (1, 3)
    return encode_png(pixels) if is_plain else encode_tiff(pixels, None, None)


def _read_dicom(data: bytes) -> np.ndarray:
    """Decode one frame in the units of its modality, such as Hounsfield's, with high values bright."""
    import pydicom.pixels

    dataset = pydicom.dcmread(io.BytesIO(data), force=True)
    if (frames := int(dataset.get("NumberOfFrames") or 1)) > 1:
        raise ValueError(f"it has {frames} frames")
    pixels = dataset.pixel_array
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        return pydicom.pixels.apply_color_lut(pixels, dataset)
    if dataset.PhotometricInterpretation == "MONOCHROME1":
        pixels = (-1 if dataset.PixelRepresentation else 2**dataset.BitsStored - 1) - pixels
    values = pydicom.pixels.apply_modality_lut(pixels, dataset)
    if (values % 1).any():
        return values
    return values.astype(pixels.dtype if pixels.itemsize == 1 == values.itemsize else int)


def _read_heif(data: bytes) -> np.ndarray:
    import pillow_heif

    return np.asarray(pillow_heif.open_heif(io.BytesIO(data)).to_pillow().convert("RGB"))


def _read_npy(data: bytes) -> np.ndarray:
    return _channels_last(np.load(io.BytesIO(data)))


def _read_mat(data: bytes) -> np.ndarray:
    """Take the only picture among a file's variables and their fields, or the only one with a mask's usual name."""
    from scipy.io import loadmat

    found = list(_pictures("", loadmat(io.BytesIO(data), simplify_cells=True)))
    chosen = [picture for name, picture in found if name.lower() in _MASK_NAMES] or [picture for _, picture in found]
    if not found:
        raise ValueError("it has none. If no file of its folder has, name the right folders with img_dir and ann_dir")
    if len(chosen) != 1:
        raise ValueError(f"it has {len(found)} pictures ({', '.join(name for name, _ in found)}). Keep one")
    return _channels_last(chosen[0])


def _pictures(name: str, value: Any) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else ((name, part) for part in value):
            yield from _pictures(key, part)
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.ndim in (2, 3):
        yield name, value


def _channels_last(values: np.ndarray) -> np.ndarray:
    """Put the channels of a (C, H, W) array last. They are its shortest axis."""
    return np.moveaxis(values, 0, 2) if values.ndim == 3 and values.shape[0] < min(values.shape[1:]) else values


_READERS: dict[str, Callable[[bytes], np.ndarray]] = {".npy": _read_npy, ".mat": _read_mat}
_READERS |= dict.fromkeys((".dcm", ".dicom"), _read_dicom) | dict.fromkeys((".heic", ".heif", ".hif"), _read_heif)


def stays_in_place(file: File, options: ImageOptions) -> bool:
    """Return whether a row links to the file. By default it does to slides, and to tiled TIFFs too big for a shard."""
    if file.suffix not in TIFF_SUFFIXES or (wanted := options.in_place) is False:
        return False
    if file.member is not None:
        if wanted:
            raise DataError(f"{file} lies in an archive, where it cannot be read in place. Unpack the archive.")
        return False
    if wanted or file.suffix == ".svs":
        return True
    try:
        summary = tiff_summary(file.array().data)
    except OSError:  # reading it will tell
        return False
    if not summary or not summary.is_tiled:
        return False
    height, width = summary.size
    return height * width > MAX_PIXELS or max(height, width) > MAX_SIDE or file.size > MAX_IMAGE_BYTES


class RowImage(NamedTuple):
    """The image of the row that is being read, with that row's reporter."""

    file: File
    size: Size
    report: Reporter


class Sample(NamedTuple):
    """An image file, and what makes the other columns of its row once its size is known.

    Attributes:
        declared, declared_in: The size that the annotations state, and where.
        annotation, place_of: The file that has its objects, or a function from an object's number to its place.
        mask: A file whose size tells which way up the annotations see the image.
        extra_bytes: About the size of the other columns.
        key: In the place of the file's name.
    """

    image: File
    columns: Callable[[RowImage], Row]
    declared: Size | None = None
    declared_in: str = ""
    mask: File | None = None
    extra_bytes: int = 0
    annotation: File | None = None
    place_of: Callable[[int], object] | None = None
    key: str = ""

    def object_place(self, number: int) -> object:
        if self.place_of:
            return self.place_of(number)
        return Location(self.annotation or self.mask or self.image, f"object {number + 1}")


def image_files(files: Iterable[File], with_arrays: bool = False) -> list[File]:
    """Return the images. A file that must be converted counts only if no picture of its name lies beside it."""
    files = list(files)
    images = [file for file in files if _SUFFIXES.fullmatch(file.suffix)]
    if others := converted_files(files, with_arrays):
        names = {(file.folder, file.stem) for file in images}
        images += [file for file in others if (file.folder, file.stem) not in names]
        images.sort(key=lambda file: file.path)
    return images


def is_image_name(name: str) -> bool:
    return bool(_SUFFIXES.fullmatch(f".{name.rpartition('.')[2].lower()}"))


def image_contents(
    files: FileTree, metainfo: Metainfo, splits: Mapping[str, Sequence[Sample]], columns: Mapping[str, Any]
) -> Contents:
    """Make a dataset with a lazy record of each sample. `columns` has the features of what the samples add to a row.

    An `image_id` among those counts from 1 in each split. The key is the file's name, or its path if another file has
    that name. So images keep their keys when one is added, which `hold_out` relies on.
    """
    records: dict[str, list[Record]] = {}
    for split, samples in splits.items():
        names = Counter(sample.image.name for sample in samples)
        uses = Counter[str]()
        records[split] = []
        for image_id, sample in enumerate(samples, 1):
            key = sample.key or (sample.image.name if names[sample.image.name] == 1 else sample.image.path)
            uses[key] += 1
            if uses[key] == 2:
                message = f"{sample.image} is listed more than once in {split}. Keep one."
                files.report.warning("repeated_id", sample.image, message, "")
            if uses[key] > 1:
                key = f"{key}#{uses[key]}"
            files.report.account_for(sample.image, sample.mask, sample.annotation)
            identity = {"image_id": image_id} if "image_id" in columns else {}
            load = partial(_sample_row, sample, key, identity, files.options)
            nbytes = sample.image.size + sample.extra_bytes
            records[split].append(Record(nbytes, load, sample.image, sample.object_place))
    return Contents(image_features(**columns), metainfo, records)


def _sample_row(sample: Sample, key: str, identity: Row, options: ImageOptions, report: Reporter) -> Row:
    declared = sample.declared
    if declared is None and sample.mask and sample.image.suffix not in TIFF_SUFFIXES:  # whose mask may be huge
        try:
            summary = tiff_summary(data := sample.mask.read())
            declared = summary.size if summary else read_header(data, str(sample.mask)).upright_size
        except DataError as error:
            raise error.about("bad_mask", sample.mask) from None
    row = image_row(sample.image, key, options, report, declared, sample.declared_in)
    return row | identity | sample.columns(RowImage(sample.image, (row["height"], row["width"]), report))


def image_row(
    file: File, key: str, options: ImageOptions, report: Reporter, declared: Size | None = None, declared_in: str = ""
) -> Row:
    """Return the columns `key`, `image`, `height` and `width` of an image file.

    `declared` is the size that the annotations are for. With `declared_in`, it is an error if the image has another.
    """
    data, header = stored_file(file, options, report)
    size = header.upright_size
    choice = options.exif_orientation
    as_stored = choice == "ignore" or (choice == "auto" and size != declared == header.stored_size)
    if header.orientation == UNREADABLE or (header.orientation != 1 and as_stored):
        data = strip_metadata(data, str(file))
        size = header.stored_size
    # With an explicit choice, the user has said which of the two sizes holds.
    if declared_in and declared is not None and declared not in (header.upright_size, header.stored_size):
        raise DataError(
            f"{file} is {size[1]}x{size[0]}, but {declared_in} says {declared[1]}x{declared[0]}, so its annotations "
            "may not fit. Use the image that was annotated, or correct the size and the coordinates."
        ).about("size_mismatch", file)
    if not data.endswith(_ENDINGS) and data.startswith((JPEG_MAGIC, PNG_MAGIC)):
        _check_decodes(data, file, options.pixels == "native")  # it may be cut off, or only have something appended
    return {"key": key, "image": data, "height": size[0], "width": size[1]}


def stored_file(file: File, options: ImageOptions, report: Reporter) -> tuple[bytes, Header]:
    """Return the bytes that a row stores for an image (the file, or a link) and its header. Report lost pixels."""
    if stays_in_place(file, options):
        link, tiff = link_to(file.location)
        if options.pixels != "native" and not tiff.rgb_bands:
            raise not_rgb(tiff, file)
        data = link.to_bytes()
        header = Header(tiff.sizes[0], 1)
        losses = pixel_losses(tiff, str(file), options.pixels)
    else:
        data = file.read()
        name = f"{file}, once converted," if file.suffix in _READERS else str(file)
        header = file_header(data, name, options.pixels == "native")
        losses = pixel_losses(data, str(file), options.pixels)
    for loss in losses:
        report.warning("lost_pixels", file, f"{file} {loss}.", loss)
    return data, header


def decoded_row(record: Record, metainfo: Metainfo, report: Reporter) -> Row:
    """Read a record's row, and check that its image and its further rasters decode."""
    row = record.read(report)
    _check_decodes(row["image"], record.origin, metainfo.pixels == "native")
    for name, role in metainfo.rasters:
        _check_decodes(row[name], f"The {name} of {record.origin}", role != "image" or metainfo.pixels == "native")
    return row


def _check_decodes(data: bytes, name: object, is_native: bool) -> None:
    """Raise DataError unless the image decodes. A linked file is tested at its smallest level only."""
    if make_seek_table(data, str(name)):  # its walk proves more than decoding would
        return
    file = encoded_file(data, str(name), is_native)
    try:
        raster = file_raster(file, "image", "native" if is_native else "rgb")
        for _ in (raster.levels[-1] if is_link(data) and raster.levels else raster).strips():
            pass
    except MemoryError:
        raise
    except Exception:  # the decoders raise nearly anything at damaged pixels
        raise file.damaged() from None
    if data.startswith(JPEG_MAGIC) and ends_early(data):
        raise file.damaged()


def fixed_columns(**columns: Any) -> Callable[[RowImage], Row]:
    """Return a `Sample.columns` function for values that do not depend on the image."""
    return lambda image: columns
