"""The IDX files of MNIST and its variants, and Moving MNIST's array of clips."""

import gzip
import io
import math
import re
import zlib
from functools import partial

import numpy as np
from datasets import Image, List

from hfvision.data.metainfo import Metainfo
from hfvision.errors import DataError
from hfvision.formats.common import limits
from hfvision.formats.common.class_names import parse_names
from hfvision.formats.common.declaration import Declaration, Options
from hfvision.formats.common.downloads import Download
from hfvision.formats.common.file import File, single_file
from hfvision.formats.common.file_tree import FileTree, Fit, Listing, by_paths
from hfvision.formats.common.images import encode_png
from hfvision.formats.common.packed_arrays import check_counts, label_contents, parse_labels, pixel_records, pixel_row
from hfvision.formats.common.records import Contents, Record
from hfvision.formats.common.report import Location, Reporter
from hfvision.shards.schema import Row, image_features

_NAME = re.compile(r"(train|t10k)-(images|labels)[-.]idx[13]-ubyte(\.gz)?", re.IGNORECASE)
_VARIANT = re.compile(r"\b(fashion|k|e|q|)[-_]?mnist\b")
_SPLITS = {"train": "train", "t10k": "test"}
_NPY_HEADER_BYTES = 2**12
_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4"}


def read(variant: str, classes: tuple[str, ...], files: FileTree) -> Contents:
    """Read one variant. All have the same file names, so a folder such as KMNIST counts only for its variant."""
    found = [file for file in files if _NAME.fullmatch(file.name) and _variant_of(files, file) in (None, variant)]
    splits = {}
    for prefix, split in _SPLITS.items():
        images, labels = (_find_file(found, f"{prefix}-{kind}") for kind in ("images", "labels"))
        if images and labels:
            pixels = _read_idx(images)
            if pixels.ndim != 3 or pixels.dtype != np.uint8:
                raise DataError(f"{images} holds {pixels.dtype} {pixels.shape}, not images of bytes. Get it again.")
            check_counts(images, *pixels.shape)
            columns = {"label": parse_labels(labels, _read_idx(labels), len(pixels), len(classes))}
            splits[split] = pixel_records(f"{prefix}-images", pixels, columns)
        elif images or labels:
            raise DataError(f"{images or labels} lacks its {prefix}-{'labels' if images else 'images'} file. Add it.")
    if not splits:
        raise DataError(
            f"{files.root} holds no train-images-idx3-ubyte or t10k-images-idx3-ubyte, gzipped or not, outside "
            "folders that are named for another kind of MNIST. Check data_dir and the dataset's name."
        )
    return label_contents(classes, splits)


def _variant_of(files: FileTree, file: File) -> str | None:
    """Return the variant that a file's folders name. A root called "mnist" names none: people call them all that."""
    of_root = list(filter(None, _VARIANT.findall(files.root.name.lower())))
    named = _VARIANT.findall(file.folder.lower()) or of_root
    return named[-1] if named else None


def _find_file(files: list[File], start: str) -> File | None:
    named = [file for file in files if file.name.lower().startswith(start)]
    named = [file for file in named if file.suffix != ".gz"] or named
    distinct = {file.read(): file for file in named}.values() if len(named) > 1 else named  # Kaggle has each twice
    return single_file(list(distinct), f"the file of {start}")


def _read_idx(file: File) -> np.ndarray:
    data = file.read()
    try:
        return _parse_idx(gzip.open(io.BytesIO(data)) if data.startswith(b"\x1f\x8b") else io.BytesIO(data), file)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise DataError(f"{file} is cut off or damaged: {error}. Get the file again.") from None


def _parse_idx(stream: io.BufferedIOBase, file: File) -> np.ndarray:
    """Parse an IDX file. Read little more than its header announces, and allocate no more than is there."""
    start = stream.read(4)
    is_idx = len(start) == 4 and start[:2] == b"\0\0" and start[2] in _TYPES and 1 <= start[3] <= 4
    if not is_idx or len(sides := stream.read(4 * start[3])) < 4 * start[3]:
        raise DataError(f"{file} does not start as an IDX file of integers does. Get the file again.")
    shape = np.frombuffer(sides, ">u4").tolist()
    dtype = np.dtype(_TYPES[start[2]])
    length = max(math.prod(shape[1:]), 1) * dtype.itemsize
    if max(shape[0], 1) * length > limits.ANY_FILE:
        raise DataError(f"{file} announces {shape}, beyond the limit of {limits.ANY_FILE:,} bytes. Get it again.")
    data = bytearray()
    while len(data) <= shape[0] * length and (block := stream.read(2**20)):
        data += block
    if len(data) != shape[0] * length or 0 in shape[1:]:
        problem = "has more" if len(data) > shape[0] * length else f"ends in record {len(data) // length}"
        raise DataError(f"{file} announces {shape[0]} records, but {problem}. Get the file again.")
    return np.frombuffer(data, dtype).reshape(shape)


def _sniff(variant: str, listing: Listing) -> Fit:
    """Look for the files of one variant. Those that name no variant fit them all, unless the root is "mnist"."""
    files = listing.files
    named = {_variant_of(files, file) for file in files if _NAME.fullmatch(file.name)}
    unnamed_fit = not variant or files.root.name.lower() != "mnist"
    return Fit.DATASET.when(variant in named or (None in named and unnamed_fit))


def _declare(variant: str, classes: str, site: str, checksums: str) -> Declaration:
    """Declare a variant. `checksums` are those of the images and the labels of train, and then of test."""
    names = [
        (f"{prefix}-{kind}-ubyte.gz", split)
        for prefix, split in _SPLITS.items()
        for kind in ("images-idx3", "labels-idx1")
    ]
    downloads = [
        Download(f"{site}/{name}", md5, (split,)) for (name, split), md5 in zip(names, checksums.split(), strict=True)
    ]
    return Declaration(
        partial(read, variant, parse_names(classes)),
        "label",
        downloads,
        official_names=r".*mnist.*|(train|t10k)-.*",
        sniff=partial(_sniff, variant),
        passes_over=r"-ubyte|\.pt$",
    )


def read_moving(files: FileTree, *, split_ratio: int | None = 10) -> Contents:
    """Read the clips. Train gets the first `split_ratio` frames of each and test the rest, or with None, train all."""
    arrays = files.named("mnist_test_seq.npy") or [file for file in files if file.suffix == ".npy"]
    if not (file := single_file(arrays, "the array of clips")):
        raise DataError(f"{files.root} holds no mnist_test_seq.npy. Check data_dir.")
    files.report.account_for(file)
    frames = _read_clips(file)
    if split_ratio is not None and not 0 < split_ratio < len(frames):
        raise DataError(f"{file} has {len(frames)} frames a clip, so split_ratio runs from 1 to {len(frames) - 1}.")
    parts = {"train": frames} if split_ratio is None else {"train": frames[:split_ratio], "test": frames[split_ratio:]}
    splits = {split: [_clip_record(file, part, clip) for clip in range(part.shape[1])] for split, part in parts.items()}
    longest = max(map(len, parts.values()))
    return Contents(image_features(frames=List(Image())), Metainfo(task="video"), splits, frames=longest)


def _read_clips(file: File) -> np.ndarray:
    """Return a .npy file as uint8 (frames, clips, H, W). `np.load` could not map a member of an archive."""
    data = file.array()
    header = io.BytesIO(data[:_NPY_HEADER_BYTES].tobytes())
    try:
        version = np.lib.format.read_magic(header)
        read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        shape, fortran, dtype = read_header(header)
    except Exception as error:  # NumPy passes on whatever parsing the header as Python raises
        raise DataError(f"{file} is no .npy file: {error}. Get it again.") from None
    if len(shape) != 4 or dtype != np.uint8 or min(shape) < 1:
        raise DataError(f"{file} holds {dtype} {shape}, not uint8 (frames, clips, height, width). Check data_dir.")
    check_counts(file, shape[0] * shape[1], shape[2], shape[3])
    if len(values := data[header.tell() :]) != math.prod(shape):
        frame = len(values) // math.prod(shape[1:])
        raise DataError(f"{file} is cut off in frame {frame} of {shape[0]}. Get the file again.")
    return values.reshape(shape, order="F" if fortran else "C")


def _clip_record(file: File, frames: np.ndarray, clip: int) -> Record:
    """Make the record of a clip. Its row's `image` is the first frame."""

    def load(_: Reporter) -> Row:
        row = pixel_row(f"{file.stem}/{clip:05d}", frames[0, clip])
        return row | {"frames": list(map(encode_png, frames[:, clip]))}

    return Record(frames[:, clip].size // 10, load, Location(file, f"clip {clip}"))  # they are mostly black


def _moving_downloads(options: Options) -> list[Download]:
    url = "http://www.cs.toronto.edu/~nitish/unsupervised_video/mnist_test_seq.npy"
    whole_clips = options.get("split_ratio", 1) is None
    return [Download(url, "be083ec986bfe91a449d63653c411eb2", ("train",) if whole_clips else ("train", "test"))]


DATASETS = {
    "mnist": _declare(
        "",
        "0, 1, 2, 3, 4, 5, 6, 7, 8, 9",
        "https://ossci-datasets.s3.amazonaws.com/mnist",
        """f68b3c2dcbeaaa9fbdd348bbdeb94873 d53e105ee54ea40749a09fcbcd1e9432
        9fb629c4189551a2d022fa330f9573f3 ec29112dd5afa0611ce80d1b7f02629c""",
    ),
    "fashion_mnist": _declare(
        "fashion",
        "T-shirt/top, Trouser, Pullover, Dress, Coat, Sandal, Shirt, Sneaker, Bag, Ankle boot",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
        """8d4fb7e6c68d591d4c3dfef9ec88bf0d 25c81989df183df01b3e8a0aad5dffbe
        bef4ecab320f06d8554ea6380940ec79 bb300cfdad3c16e7a12a480ee83cd310""",
    ),
    "kmnist": _declare(
        "k",
        "o, ki, su, tsu, na, ha, ma, ya, re, wo",
        "http://codh.rois.ac.jp/kmnist/dataset/kmnist",
        """bdb82020997e1d708af4cf47b453dcf7 e144d726b3acfaa3e44228e80efcd344
        5c965bf0a639b31b8f53240b1b52f4d7 7320c461ea6c1c855c0b718fb2a4b134""",
    ),
    "moving_mnist": Declaration(
        read_moving,
        "clips",
        _moving_downloads,
        official_names="MovingMNIST|mnist_test_seq.npy",
        sniff=by_paths(r"/mnist_test_seq\.npy$"),
    ),
}
