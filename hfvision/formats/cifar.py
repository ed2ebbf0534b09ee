"""CIFAR-10 and CIFAR-100, in their binary and their Python version."""

import io
import pickle
import pickletools
from functools import partial
from typing import Any, Literal

import numpy as np
from datasets import ClassLabel

from hfvision.errors import DataError
from hfvision.formats.common import limits
from hfvision.formats.common.class_names import distinct_names, read_class_names
from hfvision.formats.common.declaration import Declaration
from hfvision.formats.common.downloads import Download
from hfvision.formats.common.file import File
from hfvision.formats.common.file_tree import FileTree, by_paths
from hfvision.formats.common.packed_arrays import label_contents, parse_labels, pixel_records, whole_records
from hfvision.formats.common.records import Contents, Record

_SIDE = 32
_IMAGE_BYTES = 3 * _SIDE * _SIDE
_BATCHES = {
    10: {"train": [f"data_batch_{number}" for number in range(1, 6)], "test": ["test_batch"]},
    100: {"train": ["train"], "test": ["test"]},
}
# Each column with what the Python version calls its labels, in the order of a binary record's first bytes.
_COLUMNS = {10: {"label": "label"}, 100: {"coarse_label": "coarse_label", "label": "fine_label"}}
_MARKS = {10: r"/(data_batch_\d|test_batch)(\.bin)?$", 100: r"/cifar-100-\w+/|/fine_label_names\.txt$"}
_PLAIN = ("STRING", "UNICODE", "BYTES", "GLOBAL", "REDUCE")
_MAX_TUPLES = 60_000  # one for each name of a file, in some protocols


def read(count: Literal[10, 100], files: FileTree) -> Contents:
    """Read the batches of the binary version or, if there are none, of the Python one."""
    batches = _BATCHES[count]
    columns = _COLUMNS[count]
    suffix = ".bin" if files.named(*(f"{name}.bin" for names in batches.values() for name in names)) else ""
    found = {
        split: [file for name in names if (file := files.one(name + suffix, f"the batch {name}"))]
        for split, names in batches.items()
    }
    if not any(found.values()):
        raise DataError(f"{files.root} holds no {batches['train'][0]} or {batches['train'][0]}.bin. Check data_dir.")
    if 0 < len(found["train"]) < len(batches["train"]):
        lacking = next(name for name in batches["train"] if not files.named(name + suffix))
        raise DataError(f"{found['train'][0]} is there, but {lacking}{suffix} is not. Unpack the archive again.")
    names = {column: _read_names(files, count, key, binary=bool(suffix)) for column, key in columns.items()}
    splits = {
        split: [record for file in batch_files for record in _read_batch(file, columns, names)]
        for split, batch_files in found.items()
        if batch_files
    }
    coarse = {"coarse_label": ClassLabel(names=list(names["coarse_label"]))} if count == 100 else {}
    return label_contents(names["label"], splits, **coarse)


def _read_names(files: FileTree, count: int, key: str, binary: bool) -> tuple[str, ...]:
    text_file, pickle_file = ("batches.meta.txt", "batches.meta") if count == 10 else (f"{key}_names.txt", "meta")
    name = text_file if binary else pickle_file
    if not (file := files.one(name, "the list of classes")):
        raise DataError(f"{files.root} lacks {name}, which names the classes. Unpack the archive again.")
    if binary:
        return read_class_names(file, files.report)
    return distinct_names(_unpickle(file, f"{key}_names")[0].ravel(), file, files.report)


def _read_batch(file: File, columns: dict[str, str], names: dict[str, tuple[str, ...]]) -> list[Record]:
    if file.suffix == ".bin":
        records = whole_records(file, file.array(), len(columns) + _IMAGE_BYTES)
        pixels = records[:, len(columns) :]
        values = list(records[:, : len(columns)].T)
    else:
        pixels, *values = _unpickle(file, "data", *(f"{key}s" for key in columns.values()))
        if pixels.dtype != np.uint8 or pixels.shape[1:] != (_IMAGE_BYTES,):
            raise DataError(f"{file} does not hold rows of {_IMAGE_BYTES} bytes. Get the file again.")
    labels = {
        column: parse_labels(file, stored_labels, len(pixels), len(names[column]))
        for column, stored_labels in zip(columns, values, strict=True)
    }
    return pixel_records(file.stem, pixels.reshape(-1, 3, _SIDE, _SIDE).transpose(0, 2, 3, 1), labels)


def _unpickle(file: File, *keys: str) -> list[np.ndarray]:
    """Return those entries of a pickled dict, as arrays of integers or of strings. Nothing that it names is run."""
    data = file.read()
    try:
        _check_steps(data)
        entries = {_text(key): value for key, value in _Unpickler(io.BytesIO(data), encoding="bytes").load().items()}
        return [_array(entries[key]) for key in keys]
    except Exception as error:  # a damaged pickle can raise nearly anything
        problem = f"{type(error).__name__}: {str(error)[:200]}"
        raise DataError(f"{file} is cut off, or is no CIFAR file ({problem}). Get the file again.") from None


class _Call:
    """Stands for whatever a pickle would call to make an array: it only takes note of the arguments."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.state = ()

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def array(self) -> np.ndarray:
        if self.state:
            _, shape, dtype, fortran, data = self.state
        else:  # protocol 5
            data, dtype, shape, order = self.arguments
            fortran = order == "F"
        data = data.arguments[0].encode("latin1") if isinstance(data, _Call) else data
        kind = np.dtype(_text(dtype.state[1]) + _text(dtype.arguments[0]))
        if kind.kind not in "iu":
            raise ValueError(f"it holds an array of {kind}")
        return np.frombuffer(data, kind).reshape(shape, order="F" if fortran else "C")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        of_numpy = module.partition(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype")
        if not of_numpy and (module, name) != ("_codecs", "encode"):
            raise pickle.UnpicklingError(f"it would run {module}.{name}")
        return lambda *arguments: _Call(*arguments)  # not the class, which the pickle could alter


def _check_steps(data: bytes) -> None:
    """Refuse a pickle that could exhaust memory, by the counts that it announces or by lists that share lists."""
    reusable: dict[Any, bool] = {}
    previous = ""
    tuples = 0
    for step, (operation, argument, _) in enumerate(pickletools.genops(data)):
        name = operation.name
        tuples += name.startswith("TUPLE")
        if step > limits.PICKLE_STEPS or tuples > _MAX_TUPLES or (name.endswith("PUT") and int(argument or 0) > step):
            raise ValueError("it has or announces too many values")
        if name.endswith(("PUT", "MEMOIZE")):
            reusable[len(reusable) if argument is None else argument] = any(word in previous for word in _PLAIN)
        elif name == "DUP" or (name.endswith("GET") and not reusable.get(argument)):
            raise ValueError("it uses one list in several places")
        previous = previous if name == "FRAME" else name


def _array(value: Any) -> np.ndarray:
    if isinstance(value, _Call):
        return value.array()
    if all(type(entry) is int for entry in value):
        return np.array(value, np.int64)
    return np.array([_text(entry) for entry in value], object)


def _text(value: Any) -> str:
    value = value.arguments[0] if isinstance(value, _Call) else value
    if not isinstance(value, bytes | str):
        raise ValueError(f"it has a {type(value).__name__} in the place of a name")
    return value.decode("latin1") if isinstance(value, bytes) else value.encode().decode()  # no lone surrogate


def _declare(count: Literal[10, 100], checksum: str) -> Declaration:
    sites = "https://www.cs.toronto.edu/~kriz", "https://cave.cs.toronto.edu/kriz"
    url, mirror = (f"{site}/cifar-{count}-binary.tar.gz" for site in sites)
    download = Download(url, checksum, ("train", "test"), mirrors=(mirror,))
    return Declaration(
        partial(read, count),
        "label",
        [download],
        official_names=f"cifar-{count}-.*",
        sniff=by_paths(_MARKS[count]),
        passes_over=r"(^|/)cifar-10",
    )


DATASETS = {
    "cifar10": _declare(10, "c32a1d4ab5d03f1284b67883e8d87530"),
    "cifar100": _declare(100, "03b5dce01913d631647c71ecec9e9cb8"),
}
