"""MovingMNIST's array of (frames, clips, height, width)."""

import io
import math

import numpy as np
from datasets import Image, List

from hfvision.data.metainfo import Metainfo
from hfvision.errors import DataError
from hfvision.formats.common.declaration import Declaration, Options
from hfvision.formats.common.downloads import Download
from hfvision.formats.common.file import File, single_file
from hfvision.formats.common.file_tree import FileTree, by_paths
from hfvision.formats.common.images import encode_png
from hfvision.formats.common.packed_arrays import check_counts, pixel_row
from hfvision.formats.common.records import Contents, Record
from hfvision.formats.common.report import Location, Reporter
from hfvision.shards.schema import Row, image_features

_HEADER_BYTES = 2**12


def read(files: FileTree, *, split_ratio: int | None = 10) -> Contents:
    """Read the clips. Train gets the first `split_ratio` frames of each and test the rest, or with None, train all."""
    arrays = files.named("mnist_test_seq.npy") or [file for file in files if file.suffix == ".npy"]
    if not (file := single_file(arrays, "the array of clips")):
        raise DataError(f"{files.root} holds no mnist_test_seq.npy. Check data_dir.")
    files.report.account_for(file)
    frames = _read_array(file)
    if split_ratio is not None and not 0 < split_ratio < len(frames):
        raise DataError(f"{file} has {len(frames)} frames a clip, so split_ratio runs from 1 to {len(frames) - 1}.")
    parts = {"train": frames} if split_ratio is None else {"train": frames[:split_ratio], "test": frames[split_ratio:]}
    splits = {split: [_clip_record(file, part, clip) for clip in range(part.shape[1])] for split, part in parts.items()}
    longest = max(map(len, parts.values()))
    return Contents(image_features(frames=List(Image())), Metainfo(task="video"), splits, frames=longest)


def _read_array(file: File) -> np.ndarray:
    """Return a .npy file as uint8 (frames, clips, H, W). `np.load` could not map a member of an archive."""
    data = file.array()
    header = io.BytesIO(data[:_HEADER_BYTES].tobytes())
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
        return pixel_row(f"{file.stem}/{clip:05d}", frames[0, clip]) | {
            "frames": list(map(encode_png, frames[:, clip]))
        }

    return Record(frames[:, clip].size // 10, load, Location(file, f"clip {clip}"))  # they are mostly black


def _downloads(options: Options) -> list[Download]:
    url = "http://www.cs.toronto.edu/~nitish/unsupervised_video/mnist_test_seq.npy"
    whole_clips = options.get("split_ratio", 1) is None
    return [Download(url, "be083ec986bfe91a449d63653c411eb2", ("train",) if whole_clips else ("train", "test"))]


DATASETS = {
    "moving_mnist": Declaration(
        read,
        "clips",
        _downloads,
        official_names="MovingMNIST|mnist_test_seq.npy",
        sniff=by_paths(r"/mnist_test_seq\.npy$"),
    )
}
