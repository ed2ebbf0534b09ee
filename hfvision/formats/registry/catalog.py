"""The names of the datasets: ours, and those that users register."""

import importlib
import os
import pkgutil
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from hfvision import formats
from hfvision.errors import DataError, choices
from hfvision.formats.files.downloads import Download, is_checksum
from hfvision.formats.registry.declaration import Declaration
from hfvision.formats.registry.samples import SampleReader

NAMESPACE = "hfvision/"
DATASETS: dict[str, Declaration] = {
    name: declaration
    for module in pkgutil.iter_modules(formats.__path__)
    if module.name not in formats.SHARED
    for name, declaration in importlib.import_module(f"{formats.__name__}.{module.name}").DATASETS.items()
}
AUTO = Declaration(lambda files: NotImplemented, "any, as the files show")
"""Stands for the dataset that fits a folder, which takes its place before anything is read."""
CATALOG = DATASETS | {"auto": AUTO}


def known_name(name: str) -> str:
    """The catalog's name for "NAME" or "hfvision/NAME"."""
    short = name.removeprefix(NAMESPACE)
    if short not in CATALOG:
        raise DataError(f"There is no dataset named {name!r}. {choices(short, CATALOG)}")
    return short


def register(
    name: str,
    reader: str | Callable[..., Iterable[Any]],
    *,
    data_dir: str | os.PathLike[str] | None = None,
    downloads: Mapping[str, str] | None = None,
    **options: Any,
) -> None:
    """Make `name` work in `load_dataset("hfvision/NAME")` and `hfvision.build`. A second call replaces the first.

    Args:
        name: The new name, of letters, digits, _ and -. It lasts as long as this process.
        reader: The name of a format, or a function from the dataset's folder (a Path) to its samples. A sample is a
            dict of `image` (a path), optionally `split`, and one of: `label`; `boxes` (xyxy) with `labels`;
            `semantic` (the path of a mask); `captions`. A label is a name, or a position in `classes`. A sample
            may also be any item, such as an `ImageWithBoxes`, or the pair `(split, item)`. Items wait in a temporary
            file, so `hfvision.write` suits large data better.
        data_dir: The folder to read unless the user gives one.
        downloads: For a format: the address of each file or archive, with its MD5, SHA-1 or SHA-256.
        **options: Defaults for the reader's options. Those of a function are `classes`, `palette` and its own further
            parameters.

    Example:
        ```python
        hfvision.register("my_coco", "coco_detection", data_dir="coco")
        rows = load_dataset("hfvision/my_coco", split="train")
        ```
    """
    name = name.removeprefix(NAMESPACE)
    if name in DATASETS or not re.fullmatch(r"\w[\w-]*", name, re.ASCII):
        raise ValueError(f"{name!r} is taken, or is more than letters, digits, _ and -. Choose another name.")
    if downloads and (callable(reader) or not all(map(is_checksum, downloads.values()))):
        raise ValueError("downloads maps addresses to checksums in hex, and goes with the name of a format.")
    base = Declaration(SampleReader(reader), "own") if callable(reader) else CATALOG[known_name(reader)]
    if base is AUTO:
        raise ValueError("register takes the name of one format. `hfvision check --data-dir DIR` tells which it is.")
    CATALOG[name] = replace(
        Declaration(partial(base.read, **base.checked_options(name, options)), base.task),
        downloads=[Download(url, checksum) for url, checksum in (downloads or {}).items()],
        data_dir=None if data_dir is None else os.fspath(data_dir),
    )
