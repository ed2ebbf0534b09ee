"""Images for rows. Every reader of a row will show its image the way that its annotations see it."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import cv2
import numpy as np

from hfvision.codecs.headers import UNREADABLE, Header, read_header, strip_metadata
from hfvision.codecs.jpeg.libjpeg import ends_early
from hfvision.codecs.jpeg.seek_tables import make_seek_table
from hfvision.codecs.jpeg.segments import JPEG_MAGIC
from hfvision.codecs.links import is_link
from hfvision.codecs.losses import file_losses, tiff_losses
from hfvision.codecs.opening import encoded_file, file_header
from hfvision.codecs.png import PNG_MAGIC
from hfvision.errors import DataError
from hfvision.formats.files.file import File
from hfvision.formats.records.contents import Record
from hfvision.formats.records.findings import Place, remark
from hfvision.formats.records.in_place import image_options, stays_in_place
from hfvision.items.file_raster import not_rgb
from hfvision.items.further_rasters import file_raster
from hfvision.items.linked import link_to
from hfvision.items.metainfo import Metainfo
from hfvision.shards.schema import Row
from hfvision.window import Size

ExifOrientation = Literal["auto", "apply", "ignore"]
"""Whether annotations belong to the upright picture ("apply"), to the stored one, or as the declared size shows."""

_ENDINGS = (b"\xff\xd9", b"IEND\xaeB`\x82")
_SUFFIXES = re.compile(r"\.(jpe?g|jpe|jfif|png|bmp|gif|tiff?|btf|svs|webp|avif|ppm|pgm|jp2|mpo)")
_UNREAD_SUFFIXES = re.compile(
    r"\.(hei[cf]|hif|jxl|j2k|jpx|exr|hdr|psd|tga|pcx|pbm|pnm|dib|svg|dcm|dicom|nii|ndpi|mrxs|czi|fits"
    r"|dng|cr[23]|nef|arw|orf|rw2|raf)"
)


class Sample(NamedTuple):
    """An image file, and what makes the other columns of its row once its size is known.

    Attributes:
        declared, declared_in: The size that the annotations state, and where.
        annotation, places: The file that has its objects, or the place of each.
        mask: A file whose size tells which way up the annotations see the image.
        extra_bytes: About the size of the other columns.
    """

    image: File
    columns: Callable[[Size], Row]
    declared: Size | None = None
    declared_in: str = ""
    mask: File | None = None
    extra_bytes: int = 0
    annotation: File | None = None
    places: Sequence[object] = ()

    def object_place(self, number: int) -> object:
        if self.places:
            return self.places[number]
        return Place(self.annotation or self.mask or self.image, f"object {number + 1}")


def image_files(files: Iterable[File]) -> list[File]:
    return [file for file in files if _SUFFIXES.fullmatch(file.suffix)]


def is_image_name(name: str) -> bool:
    return bool(_SUFFIXES.fullmatch(f".{name.rpartition('.')[2].lower()}"))


def is_unread_image(file: File) -> bool:
    return bool(_UNREAD_SUFFIXES.fullmatch(file.suffix))


def remark_on_unread_images(files: Iterable[File]) -> None:
    """Those of a type that is not read, unless a converted copy lies beside them."""
    files = list(files)
    unread = list(filter(is_unread_image, files))
    converted = {(file.folder, file.stem) for file in image_files(files)} if unread else set()
    for file in unread:
        if (file.folder, file.stem) not in converted:
            message = f"{file} is left out, as an image of a type that is not read. Convert it to PNG or JPEG."
            remark("left_out", file, message, "image type")


def image_records(
    splits: Mapping[str, Sequence[Sample]], exif_orientation: ExifOrientation = "auto", with_ids: bool = False
) -> dict[str, list[Record]]:
    """The key is the file's name, or its path if another file has that name. `image_id` counts from 1 in each split.

    Other images keep their keys when one is added, since `hold_out` goes by them.
    """
    records: dict[str, list[Record]] = {}
    for split, samples in splits.items():
        names = Counter(sample.image.name for sample in samples)
        uses = Counter[str]()
        records[split] = []
        for image_id, sample in enumerate(samples, 1):
            key = sample.image.name if names[sample.image.name] == 1 else sample.image.path
            uses[key] += 1
            if uses[key] == 2:
                remark("repeated_id", sample.image, f"{sample.image} is listed more than once in {split}. Keep one.")
            identity = {"image_id": image_id} if with_ids else {}
            load = partial(_row, sample, key if uses[key] == 1 else f"{key}#{uses[key]}", identity, exif_orientation)
            nbytes = sample.image.size + sample.extra_bytes
            records[split].append(Record(nbytes, load, sample.image, sample.object_place))
    return records


def _row(sample: Sample, key: str, identity: Row, exif_orientation: ExifOrientation) -> Row:
    declared = sample.declared
    if declared is None and sample.mask and not stays_in_place(sample.mask):
        try:
            declared = read_header(sample.mask.read(), str(sample.mask)).upright_size
        except DataError as error:
            raise error.about("bad_mask", sample.mask) from None
    row = image_row(sample.image, key, exif_orientation, declared, sample.declared_in)
    return row | identity | sample.columns((row["height"], row["width"]))


def image_row(
    file: File, key: str, exif_orientation: ExifOrientation, declared: Size | None = None, declared_in: str = ""
) -> Row:
    """The columns `key`, `image`, `height` and `width`.

    `declared` is the size that the annotations are for. With `declared_in`, it is an error if the image has another.
    """
    is_native = image_options().pixels == "native"
    data, header = stored_file(file, is_native)
    size = header.upright_size
    as_stored = exif_orientation == "ignore" or (exif_orientation == "auto" and size != declared == header.stored_size)
    if header.orientation == UNREADABLE or (header.orientation != 1 and as_stored):
        data, size = strip_metadata(data, str(file)), header.stored_size
    # With an explicit choice, the user has said which of the two sizes holds.
    if declared_in and declared is not None and declared not in (header.upright_size, header.stored_size):
        raise DataError(
            f"{file} is {size[1]}x{size[0]}, but {declared_in} says {declared[1]}x{declared[0]}, so its annotations "
            "may not fit. Use the image that was annotated, or correct the size and the coordinates."
        ).about("size_mismatch", file)
    if not data.endswith(_ENDINGS) and data.startswith((JPEG_MAGIC, PNG_MAGIC)):
        _decode(data, file, is_native)  # it may be cut off, or only have something appended
    return {"key": key, "image": data, "height": size[0], "width": size[1]}


def stored_file(file: File, is_native: bool) -> tuple[bytes, Header]:
    """The bytes that stand for an image in a row: its own, or a link. It remarks on what will not be read of it."""
    if stays_in_place(file):
        link, tiff = link_to(file.location)
        if not is_native and not tiff.rgb_bands:
            raise not_rgb(tiff, file)
        data, header, losses = link.to_bytes(), Header(tiff.sizes[0], 1), tiff_losses(tiff, is_native)
    else:
        data = file.read()
        header, losses = file_header(data, str(file), is_native), file_losses(data, str(file), is_native)
    for loss in losses:
        remark("lost_pixels", file, f"{file} {loss}.", loss)
    return data, header


def decoded_row(record: Record, metainfo: Metainfo) -> Row:
    """The row, once its image and its further rasters have proved to decode."""
    row = record.read()
    _decode(row["image"], record.origin, metainfo.pixels == "native")
    for name, role in metainfo.rasters:
        _decode(row[name], f"The {name} of {record.origin}", role != "image" or metainfo.pixels == "native")
    return row


def _decode(data: bytes, name: object, is_native: bool) -> None:
    """Of a linked file only the smallest level is decoded."""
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


def encode_png(pixels: np.ndarray) -> bytes:
    """Of (H, W) grey or (H, W, 3) RGB pixels."""
    return cv2.imencode(".png", pixels[..., ::-1] if pixels.ndim == 3 else pixels)[1].tobytes()


def pixel_row(key: str, pixels: np.ndarray) -> Row:
    """As `image_row`, for a source that has pixels and no image files."""
    return {"key": key, "image": encode_png(pixels), "height": pixels.shape[0], "width": pixels.shape[1]}


def fixed_columns(**columns: Any) -> Callable[[Size], Row]:
    """For a sample whose other columns do not depend on the size of its image."""
    return lambda size: columns
