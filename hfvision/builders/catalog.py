"""The names of the datasets, and how each is opened."""

import inspect
import os
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from hfvision.builders import coco
from hfvision.builders.contents import Contents
from hfvision.builders.files import FileTree
from hfvision.errors import DataError, choices, warn

NAMESPACE = "hfvision/"

Reader = Callable[..., Contents]
"""Takes a FileTree. Its keyword-only parameters, with their annotations, are the dataset's options."""

CATALOG: dict[str, Reader] = {
    "coco_detection": coco.read_detection,
    "coco_segmentation": coco.read_segmentation,
}


def known_name(name: str) -> str:
    """The catalog's name for "NAME" or "hfvision/NAME"."""
    short = name.removeprefix(NAMESPACE)
    if short not in CATALOG:
        raise DataError(f"There is no dataset named {name!r}. {choices(short, CATALOG)}")
    return short


@dataclass
class SourceDataset:
    """A named dataset in a folder. It pickles as its few arguments, and is read again where it arrives."""

    name: str
    data_dir: Path
    options: dict[str, Any]

    @classmethod
    def open(cls, name: str, data_dir: str | os.PathLike[str] | None, options: Mapping[str, Any]) -> "SourceDataset":
        name = known_name(name)
        checked = checked_options(name, options)
        if data_dir is None:
            raise DataError(f"{name} needs data_dir (--data-dir): the folder that holds the dataset.")
        return cls(name, Path(data_dir).expanduser().absolute(), checked)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self.data_dir, self.options)

    @cached_property
    def contents(self) -> Contents:
        contents = CATALOG[self.name](self._files, **self.options)
        splits = {name: records for name, records in contents.splits.items() if records}
        if not splits:
            raise DataError(f"{self.name} found no images in {self.data_dir}. Check data_dir and the annotations.")
        for name in contents.splits.keys() - splits.keys():
            warn(f"Left out the {name} split of {self.data_dir}, which has no images.")
        return replace(contents, splits=splits)

    def fingerprint(self) -> str:
        """Changes with the options, with any file of the dataset, and with the code that reads them."""
        self.contents  # noqa: B018 - reading adds the files that options name
        digest = xxhash.xxh3_128(repr((self.name, sorted(self.options.items()), self._files.fingerprint())).encode())
        for module in sorted(Path(__file__).parents[1].rglob("*.py")):
            digest.update(module.read_bytes())
        return digest.hexdigest()

    @cached_property
    def _files(self) -> FileTree:
        return FileTree(self.data_dir)


def option_types(name: str) -> dict[str, Any]:
    reader = CATALOG[name]
    hints, parameters = typing.get_type_hints(reader), inspect.signature(reader).parameters.values()
    return {p.name: hints.get(p.name, Any) for p in parameters if p.kind is p.KEYWORD_ONLY}


def checked_options(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    types, checked = option_types(name), {}
    for option, value in options.items():
        if option not in types:
            raise DataError(f"{name} has no option {option!r}. {choices(option, types)}")
        try:
            checked[option] = msgspec.convert(
                msgspec.to_builtins(value, enc_hook=os.fspath), types[option], strict=False
            )
        except (msgspec.ValidationError, TypeError) as error:
            literal = typing.get_origin(types[option]) is typing.Literal
            remedy = choices(str(value), map(str, typing.get_args(types[option]))) if literal else f"{error}."
            raise DataError(f"{name} cannot take {option}={value!r}. {remedy}") from None
    return checked
