"""CIFAR-10 and CIFAR-100, in their binary and their Python version."""

import io
import pickle
from typing import Any, Literal

import numpy as np
from datasets import ClassLabel

from hfvision.builders.class_names import distinct_names, read_class_names
from hfvision.builders.contents import Contents, Record
from hfvision.builders.files import File, only
from hfvision.builders.packed import checked_labels, pixel_records, whole_records
from hfvision.builders.tree import FileTree
from hfvision.errors import DataError
from hfvision.items.metainfo import with_classes
from hfvision.shards.schema import image_features

_SIDE = 32
_IMAGE_BYTES = 3 * _SIDE * _SIDE
_BATCHES = {
    10: {"train": [f"data_batch_{number}" for number in range(1, 6)], "test": ["test_batch"]},
    100: {"train": ["train"], "test": ["test"]},
}
# Each column with what the Python version calls its labels, in the order of a binary record's first bytes.
_COLUMNS = {10: {"label": "label"}, 100: {"coarse_label": "coarse_label", "label": "fine_label"}}


def read(count: Literal[10, 100], files: FileTree) -> Contents:
    batches, columns = _BATCHES[count], _COLUMNS[count]
    suffix = ".bin" if files.named(*(f"{name}.bin" for names in batches.values() for name in names)) else ""
    found = {
        split: [file for name in names if (file := only(files.named(name + suffix), f"the batch {name}"))]
        for split, names in batches.items()
    }
    if not any(found.values()):
        raise DataError(f"{files.root} holds no {batches['train'][0]} or {batches['train'][0]}.bin. Check data_dir.")
    if 0 < len(found["train"]) < len(batches["train"]):
        lacking = next(name for name in batches["train"] if not files.named(name + suffix))
        raise DataError(f"{found['train'][0]} is there, but {lacking}{suffix} is not. Unpack the archive again.")
    names = {column: _class_names(files, count, key, binary=bool(suffix)) for column, key in columns.items()}
    splits = {split: [r for file in own for r in _records(file, columns, names)] for split, own in found.items() if own}
    features = image_features(**{column: ClassLabel(names=list(names[column])) for column in reversed(columns)})
    return Contents(features, with_classes("classification", names["label"]), splits)


def _class_names(files: FileTree, count: int, key: str, binary: bool) -> tuple[str, ...]:
    name = (
        ("batches.meta.txt" if binary else "batches.meta") if count == 10 else f"{key}_names.txt" if binary else "meta"
    )
    if not (file := only(files.named(name), "the list of classes")):
        raise DataError(f"{files.root} lacks {name}, which names the classes. Unpack the archive again.")
    return read_class_names(file) if binary else distinct_names(map(_text, _unpickle(file, f"{key}_names")[0]), file)


def _records(file: File, columns: dict[str, str], names: dict[str, tuple[str, ...]]) -> list[Record]:
    if file.suffix == ".bin":
        records = whole_records(file, file.array(), len(columns) + _IMAGE_BYTES)
        pixels, values = records[:, len(columns) :], list(records[:, : len(columns)].T)
    else:
        data, *lists = _unpickle(file, "data", *(f"{key}s" for key in columns.values()))
        pixels, values = data, [np.asarray(labels) for labels in lists]
        if not isinstance(data, np.ndarray) or data.dtype != np.uint8 or data.shape[1:] != (_IMAGE_BYTES,):
            raise DataError(f"{file} does not hold rows of {_IMAGE_BYTES} bytes. Get the file again.")
    labels = {
        column: checked_labels(file, own, len(pixels), len(names[column]))
        for column, own in zip(columns, values, strict=True)
    }
    return pixel_records(file.stem, pixels.reshape(-1, 3, _SIDE, _SIDE).transpose(0, 2, 3, 1), labels)


class _Call:
    """Stands for whatever a pickle would call to make an array: it only takes note of the arguments."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments, self.state = arguments, ()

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
    def find_class(self, module: str, name: str) -> type[_Call]:
        of_numpy = module.partition(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype")
        if not of_numpy and (module, name) != ("_codecs", "encode"):
            raise pickle.UnpicklingError(f"it would run {module}.{name}")
        return _Call


def _unpickle(file: File, *keys: str) -> list[Any]:
    """Those entries of a pickled dict. Nothing that the file names is imported or run."""
    try:
        entries = {_text(k): value for k, value in _Unpickler(io.BytesIO(file.read()), encoding="bytes").load().items()}
        return [entries[key].array() if isinstance(entries[key], _Call) else list(entries[key]) for key in keys]
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise DataError(f"{file} is cut off, or is no CIFAR file ({error!r}). Get the file again.") from None


def _text(value: Any) -> str:
    value = value.arguments[0] if isinstance(value, _Call) else value
    return value.decode("latin1") if isinstance(value, bytes) else str(value)
