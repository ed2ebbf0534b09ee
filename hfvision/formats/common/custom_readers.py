"""Datasets that a user's function gives, as dicts or as items."""

import inspect
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import chain, islice
from typing import Annotated, Any

import msgspec
from datasets import ClassLabel, Image, List, Value

from hfvision.data.item import Item
from hfvision.data.metainfo import Metainfo, with_classes
from hfvision.errors import DataError
from hfvision.formats.common.class_names import ClassesOption, Palette, given_classes, label_finder
from hfvision.formats.common.file_tree import FileTree
from hfvision.formats.common.images import Sample, fixed_columns, image_contents
from hfvision.formats.common.item_rows import ItemRows, spool_row
from hfvision.formats.common.masks import MaskRules, mask_sample
from hfvision.formats.common.objects import box_object, detection_features, object_column
from hfvision.formats.common.records import Contents, Record
from hfvision.formats.common.report import Location, Reporter
from hfvision.formats.common.splits import is_split_name
from hfvision.shards.schema import standard_name
from hfvision.shards.writer import Spool

_Finite = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]
_KINDS = ("label", "boxes", "semantic", "captions")


def _is_item(sample: object) -> bool:
    """Return whether the sample is an item, or a pair of a split's name and an item."""
    return isinstance(sample[-1] if isinstance(sample, tuple) and len(sample) == 2 else sample, Item)


def _item_contents(files: FileTree, samples: Iterable[Any], function: str, default: Metainfo | None) -> Contents:
    """Turn items into records. Their rows wait in a temporary file, since the images may exist nowhere else."""
    rows = ItemRows(default, files.options.pixels or "rgb")
    spool = None
    numbers = defaultdict[str, list[int]](list)
    for number, sample in enumerate(samples):
        if not _is_item(sample):
            raise DataError(f"Sample {number} of {function} is a {type(sample).__name__}. Give items throughout.")
        split, item = sample if isinstance(sample, tuple) else ("train", sample)
        if not isinstance(split, str) or not is_split_name(split):
            raise DataError(f"Sample {number} of {function} needs a split of letters and digits, not {split!r}.")
        in_split = numbers[standard_name(split)]
        with files.report.catching("bad_annotation", Location(function, f"sample {number}")):
            row = rows.row(item, len(in_split), Reporter())  # its flaws are told when it is read
            encoded = rows.encode_row(row, "png")
            spool = Spool(rows.column) if spool is None else spool
            spool_row(spool, encoded)
            in_split.append(len(spool) - 1)
    if spool is None or rows.metainfo is None:
        raise DataError(f"{function} gives no item that can be read.")
    features = spool.features(rows.metainfo)

    def record(number: int) -> Record:
        nbytes = spool.ends[number + 1] - spool.ends[number]
        return Record(nbytes, lambda _: spool.row(number, features), f"Sample {number} of {function}")

    splits = {name: list(map(record, in_split)) for name, in_split in numbers.items()}
    return Contents(features, rows.metainfo, splits, frames=spool.frames, arrays=tuple(sorted(spool.arrays.items())))


class _SampleFields(msgspec.Struct, forbid_unknown_fields=True):
    image: str
    split: str = "train"
    label: int | str | None = None
    boxes: list[tuple[_Finite, _Finite, _Finite, _Finite]] | None = None
    labels: list[int | str] = []
    semantic: str | None = None
    captions: list[str] | None = None


class SampleReader:
    """A user's function as a reader. Its options are `classes`, `palette` and the function's further parameters."""

    def __init__(self, function: Callable[..., Iterable[Any]]) -> None:
        self._function = function
        self._name = getattr(function, "__name__", repr(function))

    @property
    def __signature__(self) -> inspect.Signature:
        files, *ours, _ = inspect.signature(self.__call__).parameters.values()
        _, *theirs = inspect.signature(self._function, eval_str=True).parameters.values()
        return inspect.Signature([files, *ours, *(p.replace(kind=p.KEYWORD_ONLY) for p in theirs)])

    def __call__(
        self, files: FileTree, *, classes: ClassesOption = None, palette: Palette = None, **options: Any
    ) -> Contents:
        samples = iter(self._function(files.root, **options))
        first = list(islice(samples, 1))
        if first and _is_item(first[0]):
            names = given_classes(files, classes)
            default = with_classes("", names, palette or ()) if names else None
            return _item_contents(files, chain(first, samples), self._name, default)
        return self._from_dicts(files, chain(first, samples), classes, palette)

    def _from_dicts(
        self, files: FileTree, samples: Iterable[Any], classes: ClassesOption, palette: Palette
    ) -> Contents:
        """Make a dataset of dicts that name their images' files."""
        placed = ((f"Sample {number} of {self._name}", sample) for number, sample in enumerate(samples))
        given = {place: _parse_sample(sample, place) for place, sample in placed}
        kinds = {kind for sample in given.values() for kind in _KINDS if getattr(sample, kind) is not None}
        kinds = kinds or ({"label"} if given else set())  # images alone
        if len(kinds) != 1:
            raise DataError(f"The samples of {self._name} must have one of {', '.join(_KINDS)}, not {sorted(kinds)}.")
        (kind,) = kinds
        used = {label for sample in given.values() for label in (sample.label, *sample.labels) if label is not None}
        names = given_classes(files, classes) or tuple(sorted(label for label in used if isinstance(label, str)))
        label_of = label_finder(names)
        rules = MaskRules(names, tuple(palette or ()), follows_colors=True)
        splits: dict[str, list[Sample]] = defaultdict(list)
        for place, sample in given.items():
            with files.report.catching("bad_annotation", Location(files.root, place)):
                image = files.file_option(f"{place}: image", sample.image)
                if kind == "semantic":
                    mask = files.file_option(f"{place}: semantic", sample.semantic or "")
                    made = mask_sample(image, mask, rules, files.options)
                elif kind == "boxes":
                    pairs = zip(sample.boxes or (), sample.labels, strict=True)
                    objects = object_column([box_object(box, label_of(label, place)) for box, label in pairs])
                    made = Sample(image, fixed_columns(**objects))
                else:
                    label = None if sample.label is None else label_of(sample.label, place)
                    made = Sample(image, fixed_columns(**{kind: label if kind == "label" else sample.captions or []}))
                splits[standard_name(sample.split)].append(made)
        metainfo, columns = {
            "boxes": (with_classes("detection", names, palette or ()), detection_features(names, {})),
            "semantic": (rules.metainfo(), {"semantic": Image()}),
            "label": (with_classes("classification", names, palette or ()), {"label": ClassLabel(names=list(names))}),
            "captions": (with_classes("captioning", ()), {"captions": List(Value("string"))}),
        }[kind]
        return image_contents(files, metainfo, splits, columns)


def _parse_sample(sample: Mapping[str, Any], place: str) -> _SampleFields:
    try:
        given = msgspec.convert(msgspec.to_builtins(sample, enc_hook=_to_builtin), _SampleFields)
    except (msgspec.ValidationError, TypeError) as error:
        raise DataError(f"{place}: {error}. See help(hfvision.register).") from None
    if len(given.boxes or ()) != len(given.labels) or not is_split_name(given.split):
        raise DataError(f"{place} needs one label for each box, and a split of letters and digits.")
    return given


def _to_builtin(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else os.fspath(value)
