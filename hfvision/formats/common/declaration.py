"""What the catalog knows of a named dataset."""

import inspect
import os
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from hfvision.errors import DataError, choices
from hfvision.formats.common.downloads import Download
from hfvision.formats.common.file_tree import Fit, ImageOptions, Listing
from hfvision.formats.common.records import Contents
from hfvision.formats.common.splits import in_order

Options = Mapping[str, Any]


@dataclass(frozen=True)
class Declaration:
    """A dataset's reader, and where its official files are.

    Attributes:
        read: Takes a FileTree. Its keyword-only parameters, with their annotations, are the dataset's options.
            So are those of its attribute `parse`, if it has one.
        task: In words, for the list of datasets.
        downloads: The official files, or a function from the options to them.
        splits: Those of the official files, where `downloads` does not tell them. Empty for a format.
        how_to_get: For a dataset that must be fetched by hand.
        config_option, configs: The option that a config name of `load_dataset` sets, and its usual values.
        official_names: A pattern for the official folders and archives, to find them among those of other datasets.
        data_dir: The folder to read unless the user gives one.
        sniff: Tells how well a folder fits.
        format: Is shared by the names that read other parts of the same files. "auto" takes the first that fits.
        passes_over: A pattern for the paths, in lower case, of what the official layout holds for other tasks.
        defaults: The options that it was registered with.
    """

    read: Callable[..., Contents]
    task: str
    downloads: Sequence[Download] | Callable[[Options], Sequence[Download]] = ()
    splits: tuple[str, ...] = ()
    how_to_get: str = ""
    config_option: str = ""
    configs: tuple[str, ...] = ()
    official_names: str = ""
    data_dir: str | None = None
    sniff: Callable[[Listing], Fit] | None = None
    format: str = ""
    passes_over: str = ""
    defaults: Options = field(default_factory=dict)

    def files(self, options: Options) -> Sequence[Download]:
        return self.downloads(options) if callable(self.downloads) else self.downloads

    def official_splits(self, options: Options) -> list[str]:
        return in_order({split for download in self.files(options) for split in download.splits})

    def option_types(self) -> dict[str, Any]:
        functions = filter(None, (self.read, getattr(self.read, "parse", None)))
        parameters = [p for one in functions for p in inspect.signature(one, eval_str=True).parameters.values()]
        options = (parameter for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY)
        return {option.name: Any if option.annotation is option.empty else option.annotation for option in options}

    def reader_options(self, options: Options) -> dict[str, Any]:
        """Return the options that the reader accepts."""
        return {name: value for name, value in {**self.defaults, **options}.items() if name in self.option_types()}

    def image_options(self, options: Options) -> ImageOptions:
        """Return the options that all datasets share, except those that the reader has parameters for."""
        given = {**self.defaults, **options}
        return ImageOptions(**{name: given[name] for name in given.keys() - self.option_types()})

    def parse_options(self, name: str, options: Options) -> dict[str, Any]:
        """Validate the options and convert them to their types. The command line gives them as text."""
        types = ImageOptions.__annotations__ | self.option_types()
        checked = {}
        for option, value in options.items():
            if option not in types:
                raise DataError(f"{name} has no option {option!r}. {choices(option, types)}")
            try:
                plain = msgspec.to_builtins(value, enc_hook=os.fspath)
                checked[option] = msgspec.convert(plain, types[option], strict=False, str_keys=_has_text_keys(plain))
            except (msgspec.ValidationError, TypeError) as error:
                allowed = _literals(types[option])
                remedy = choices(str(value), allowed) if allowed else f"{error}."
                raise DataError(f"{name} cannot take {option}={value!r}. {remedy}") from None
        return checked


def _has_text_keys(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(key, str) for key in value)


def _literals(kind: Any) -> list[str]:
    if typing.get_origin(kind) is typing.Literal:
        return [str(value) for value in typing.get_args(kind)]
    return list(dict.fromkeys(value for part in typing.get_args(kind) for value in _literals(part)))
