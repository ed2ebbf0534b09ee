"""Makes the image columns of rows, from files or arrays. An image is stored the way up that its annotations see it."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal, NamedTuple

import cv2
import numpy as np
from datasets import ClassLabel, List

from hfvision.codecs.conversion_warnings import file_warnings, tiff_warnings
from hfvision.codecs.decode import encoded_file, file_header
from hfvision.codecs.encoded import is_link
from hfvision.codecs.headers import MAX_PIXELS, MAX_SIDE, UNREADABLE, Header, check_size, read_header, strip_metadata
from hfvision.codecs.jpeg.libjpeg import ends_early
from hfvision.codecs.jpeg.segments import JPEG_MAGIC
from hfvision.codecs.png import PNG_MAGIC
from hfvision.codecs.seek_tables import make_seek_table
from hfvision.codecs.tiled_codec import tiff_summary
from hfvision.data.extras import file_raster
from hfvision.data.file_raster import TIFF_SUFFIXES, link_to, not_rgb
from hfvision.data.metainfo import Metainfo, Pixels, with_classes
from hfvision.errors import DataError
from hfvision.formats.common import limits
from hfvision.formats.common.file import File
from hfvision.formats.common.file_tree import FileTree
from hfvision.formats.common.pairs import FilePairs, Stems, find_pairs, fold_name, plain_stems
from hfvision.formats.common.records import Contents, Record
from hfvision.formats.common.report import Location, remark
from hfvision.formats.common.splits import IMAGE_FOLDERS, LABEL_FOLDERS, PathOption, lies_in, split_of
from hfvision.shards.schema import Row, image_features
from hfvision.shards.writer import MAX_IMAGE_BYTES
from hfvision.window import Size

ExifOrientation = Literal["auto", "apply", "ignore"]
"""Whether annotations belong to the upright picture ("apply"), to the stored one, or as the declared size shows."""

_ENDINGS = (b"\xff\xd9", b"IEND\xaeB`\x82")
_SUFFIXES = re.compile(r"\.(jpe?g|jpe|jfif|png|bmp|gif|tiff?|btf|svs|webp|avif|ppm|pgm|jp2|mpo)")
_UNREAD_SUFFIXES = re.compile(
    r"\.(hei[cf]|hif|jxl|j2k|jpx|exr|hdr|psd|tga|pcx|pbm|pnm|dib|svg|dcm|dicom|nii|ndpi|mrxs|czi|fits"
    r"|dng|cr[23]|nef|arw|orf|rw2|raf)"
)
_NO_LABELS = ("classes", "class_names", "labels", "readme", "license")


class ImageOptions(NamedTuple):
    """The options that every dataset has. See `build`."""

    pixels: Pixels = "rgb"
    in_place: bool | None = None


# A context, since every format leaves its images to `image_row`, and need not know of these.
_options = ContextVar("image options", default=ImageOptions())  # noqa: B039 - it is immutable
image_options = _options.get


@contextmanager
def reading_with(options: ImageOptions) -> Iterator[None]:
    token = _options.set(options)
    try:
        yield
    finally:
        _options.reset(token)


def load_with(options: ImageOptions, load: Callable[[], Row]) -> Row:
    with reading_with(options):
        return load()


def stays_in_place(file: File) -> bool:
    """Return whether a row links to the file. By default it does to slides, and to tiled TIFFs too big for a shard."""
    if file.suffix not in TIFF_SUFFIXES or (wanted := image_options().in_place) is False:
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
        return Location(self.annotation or self.mask or self.image, f"object {number + 1}")


def image_files(files: Iterable[File]) -> list[File]:
    return [file for file in files if _SUFFIXES.fullmatch(file.suffix)]


def is_image_name(name: str) -> bool:
    return bool(_SUFFIXES.fullmatch(f".{name.rpartition('.')[2].lower()}"))


def is_unread_image(file: File) -> bool:
    return bool(_UNREAD_SUFFIXES.fullmatch(file.suffix))


def remark_on_unread_images(files: Iterable[File]) -> None:
    """Report the images of unsupported types, unless a converted copy lies beside them."""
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
    """Make a lazy record of each sample. With `with_ids`, `image_id` counts from 1 in each split.

    The key is the file's name, or its path if another file has that name. So images keep their keys when one is added,
    which `hold_out` relies on.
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
            load = partial(
                _sample_row, sample, key if uses[key] == 1 else f"{key}#{uses[key]}", identity, exif_orientation
            )
            nbytes = sample.image.size + sample.extra_bytes
            records[split].append(Record(nbytes, load, sample.image, sample.object_place))
    return records


def _sample_row(sample: Sample, key: str, identity: Row, exif_orientation: ExifOrientation) -> Row:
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
    """Return the columns `key`, `image`, `height` and `width` of an image file.

    `declared` is the size that the annotations are for. With `declared_in`, it is an error if the image has another.
    """
    is_native = image_options().pixels == "native"
    data, header = stored_file(file, is_native)
    size = header.upright_size
    as_stored = exif_orientation == "ignore" or (exif_orientation == "auto" and size != declared == header.stored_size)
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
        _check_decodes(data, file, is_native)  # it may be cut off, or only have something appended
    return {"key": key, "image": data, "height": size[0], "width": size[1]}


def stored_file(file: File, is_native: bool) -> tuple[bytes, Header]:
    """Return the bytes that a row stores for an image (the file, or a link) and its header. Report lost pixels."""
    if stays_in_place(file):
        link, tiff = link_to(file.location)
        if not is_native and not tiff.rgb_bands:
            raise not_rgb(tiff, file)
        data = link.to_bytes()
        header = Header(tiff.sizes[0], 1)
        losses = tiff_warnings(tiff, is_native)
    else:
        data = file.read()
        header = file_header(data, str(file), is_native)
        losses = file_warnings(data, str(file), is_native)
    for loss in losses:
        remark("lost_pixels", file, f"{file} {loss}.", loss)
    return data, header


def decoded_row(record: Record, metainfo: Metainfo) -> Row:
    """Read a record's row, and check that its image and its further rasters decode."""
    row = record.read()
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


def encode_png(pixels: np.ndarray) -> bytes:
    """Encode (H, W) grey or (H, W, 3) RGB pixels as PNG."""
    return cv2.imencode(".png", pixels[..., ::-1] if pixels.ndim == 3 else pixels)[1].tobytes()


def pixel_row(key: str, pixels: np.ndarray) -> Row:
    """Return the columns of `image_row` for an array of pixels."""
    return {"key": key, "image": encode_png(pixels), "height": pixels.shape[0], "width": pixels.shape[1]}


def fixed_columns(**columns: Any) -> Callable[[Size], Row]:
    """Return a `Sample.columns` function for values that do not depend on the image's size."""
    return lambda size: columns


def target_column(labels: Iterable[int], multilabel: bool) -> Row:
    distinct = sorted(set(labels))
    return {"labels": distinct} if multilabel else {"label": distinct[0] if distinct else None}


def labelled_contents(
    classes: Sequence[str],
    multilabel: bool,
    samples: Mapping[str, Sequence[Sample]],
    extras: Mapping[str, Any],
    exif_orientation: ExifOrientation,
) -> Contents:
    label = ClassLabel(names=list(classes))
    features = image_features(**{"labels": List(label)} if multilabel else {"label": label}, **extras)
    metainfo = with_classes("multilabel" if multilabel else "classification", classes)
    return Contents(features, metainfo, image_records(samples, exif_orientation))


def whole_records(file: File, data: np.ndarray, length: int) -> np.ndarray:
    """Reshape the bytes of `file` to (N, `length`). Raise DataError if the last record is cut off."""
    count, rest = divmod(len(data), length)
    if rest or not count:
        raise DataError(
            f"{file} is cut off in record {count}: it has {rest} of its {length} bytes. Get the file again."
        )
    return data.reshape(count, length)


def check_counts(file: File, images: int, height: int, width: int) -> None:
    if images > limits.PACKED_IMAGES:
        raise DataError(f"{file} announces {images:,} images, and the limit is {limits.PACKED_IMAGES:,}. Split it.")
    check_size((height, width), f"An image of {file}")


def parse_labels(file: File, values: np.ndarray, images: int, classes: int, first: int = 0) -> np.ndarray:
    """Validate class numbers that count from `first`, and return them as (N,) int64 labels from 0."""
    if values.shape != (images,):
        raise DataError(f"{file} has {values.size} labels for {images} images. It may be cut off: get it again.")
    if values.dtype.kind not in "iu":
        raise DataError(f"{file} has labels that are no whole numbers. Check that it is a file of this dataset.")
    labels = values.astype(np.int64) - first
    for record in np.flatnonzero((labels < 0) | (labels >= classes))[:1]:
        raise DataError(
            f"{file}: record {record} has the label {values[record]}, but the classes run from {first} to "
            f"{first + classes - 1}. Check that it is a file of this dataset."
        )
    return labels


def pixel_records(name: str, images: np.ndarray, columns: Mapping[str, np.ndarray | None]) -> list[Record]:
    """Make records of (N, H, W) or (N, H, W, 3) images, keyed by `name` and a number. A column is (N,) or None."""
    nbytes = images[0].size if len(images) else 0
    return [
        Record(nbytes, partial(_array_row, name, images, columns, n), Location(name, f"record {n}"))
        for n in range(len(images))
    ]


def _array_row(name: str, images: np.ndarray, columns: Mapping[str, np.ndarray | None], number: int) -> Row:
    values = {column: None if array is None else array.item(number) for column, array in columns.items()}
    return pixel_row(f"{name}/{number:05d}", images[number]) | values


def find_label_files(
    files: FileTree, image_dir: PathOption, ann_dir: PathOption, other_folders: Collection[str] = ()
) -> FilePairs:
    """Pair images with their .txt label files. Text files in `other_folders` are no labels."""
    image_stems = {fold_name(file.stem) for file in image_files(files)}

    def images(found: list[File], folder_is_named: bool) -> Stems:
        found = image_files(found)
        usual = [file for file in found if lies_in(IMAGE_FOLDERS, file)]
        return plain_stems(found if folder_is_named else usual or found)

    def is_label(file: File, folder_is_named: bool) -> bool:
        if file.folder_name in ("meta", *other_folders):  # DOTA v2 has the origin of each image there
            return False
        if fold_name(file.stem) in image_stems:
            return True
        if file.stem.lower().partition(".")[0] in _NO_LABELS or split_of(file.stem, alone=True):
            return False
        return folder_is_named or lies_in(LABEL_FOLDERS, file)

    def labels(found: list[File], folder_is_named: bool) -> Stems:
        return plain_stems(file for file in found if file.suffix == ".txt" and is_label(file, folder_is_named))

    pairs = find_pairs(files, {"image_dir": image_dir, "ann_dir": ann_dir}, images, labels)
    unlabelled = {pair.stem for pair in pairs if not pair.annotation}
    if astray := [file for file in pairs.orphans if file.stem in unlabelled]:
        namesakes = ", ".join(str(file) for file in astray if file.stem == astray[0].stem)
        raise DataError(
            f"It is not clear which image and which of {namesakes} belong together. Name the folders with image_dir "
            "and ann_dir, for each split if need be."
        )
    if not any(pair.annotation for pair in pairs):
        raise DataError(
            f"No image in {files.root} has a .txt file of its name. Check data_dir, or name the two folders with "
            "image_dir and ann_dir."
        )
    return pairs
