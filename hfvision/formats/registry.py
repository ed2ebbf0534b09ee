"""The catalog of built-in and registered datasets: recognises a folder's format, and opens a dataset by name."""

import importlib
import os
import pkgutil
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import datasets
import msgspec
import numpy as np
import xxhash

from hfvision import formats
from hfvision.errors import DataError, choices, logger, printable
from hfvision.formats.common.class_names import warn_of_lookalikes
from hfvision.formats.common.custom_readers import SampleReader
from hfvision.formats.common.declaration import Declaration, Options
from hfvision.formats.common.downloads import MIRROR_VARIABLE, Download, Fetcher, is_checksum
from hfvision.formats.common.file_tree import FileTree, Fit, Listing
from hfvision.formats.common.records import Contents, Record, without_leaks
from hfvision.formats.common.report import Reporter, ReportMode
from hfvision.formats.common.splits import in_order
from hfvision.formats.common.unread_files import (
    account_for_rest,
    find_annotations,
    is_known_clutter,
    left_over,
    package_hint,
    refuse_annotations,
    warn_of_unread_images,
)
from hfvision.shards.schema import for_stock_readers, standard_name
from hfvision.storage.urls import is_protocol, shown_url
from hfvision.utils import code_digest, no_garbage_collection

NAMESPACE = "hfvision/"
_IMAGES_COMPARED = 20
_STRAY_SHARE = 0.02
_FORMATS = [
    importlib.import_module(f"hfvision.formats.{name}")
    for _, name, _ in pkgutil.iter_modules(formats.__path__)
    if name not in ("common", "registry")
]
DATASETS: dict[str, Declaration] = {name: entry for module in _FORMATS for name, entry in module.DATASETS.items()}
AUTO = Declaration(lambda files: NotImplemented, "any, as the files show")
"""Stands for the dataset that fits a folder, which takes its place before anything is read."""
CATALOG = DATASETS | {"auto": AUTO}


def known_name(name: str) -> str:
    """Return the catalog's name for "NAME" or "hfvision/NAME"."""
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
        Declaration(base.read, base.task, passes_over=base.passes_over),
        defaults={**base.defaults, **base.parse_options(name, options)},
        downloads=[Download(url, checksum) for url, checksum in (downloads or {}).items()],
        data_dir=None if data_dir is None else os.fspath(data_dir),
    )


def recognise_format(files: FileTree) -> list[str]:
    """Return the dataset names of the one format that fits best, the usual name first."""
    best = _best_formats(_fits(files))
    if not best:
        hint = package_hint(files) or _format_hint(files)
        raise DataError(f"{files.root} holds no images in a format that is known.{hint}")
    if len(best) > 1 and len(best := _without_copies(best, files.root)) > 1:
        names = " and ".join(group[0] for group in best)
        raise DataError(f"{files.root} fits several formats: {names}. Name the one that you want in place of auto.")
    return best[0]


def _without_copies(rivals: list[list[str]], root: Path) -> list[list[str]]:
    """Return only the format with the most images, if the others are stray files or the same annotations converted."""
    read = []
    for names in rivals:
        try:
            splits = SourceDataset(names[0], DATASETS[names[0]], root, {}, Fetcher(), mode="check").contents.splits
        except DataError:
            return rivals
        records = {str(record.origin): record for found in splits.values() for record in found}
        tried = list(records)[:: len(records) // _IMAGES_COMPARED + 1]
        annotated = [image for image in tried if _objects_of(records[image]).get("bbox", True)]
        read.append((len(records) * len(annotated) / len(tried), len(splits), names, records, annotated))
    (count, split_count, best, records, _), *others = sorted(read, key=lambda entry: entry[:2], reverse=True)
    for other_count, other_splits, _, other, annotated in others:
        is_copy = all(image in records and _has_same_boxes(records[image], other[image]) for image in annotated)
        tells_more = not is_copy or other_splits > split_count  # or its test images would be trained on
        if tells_more and other_count > _STRAY_SHARE * count:
            return rivals
    return [best]


def _objects_of(record: Record) -> dict[str, Any]:
    with suppress(DataError):
        return record.load(Reporter("check")).get("objects", {})
    return {"bbox": []}


def _has_same_boxes(kept: Record, other: Record) -> bool:
    first = _objects_of(kept)
    second = _objects_of(other)
    if "bbox" not in first or "bbox" not in second or (second.keys() - first.keys()) & {"rle", "keypoints", "corners"}:
        return False
    return len(first["bbox"]) == len(second["bbox"]) and np.allclose(first["bbox"], second["bbox"], atol=2)


def _format_hint(files: FileTree) -> str:
    if table := next((file for file in files if file.suffix in (".parquet", ".arrow")), None):
        return f" To read tables such as {table}, call hfvision.stream on the folder, or hfvision.index."
    return " `hfvision list` shows the formats."


def _other_format_hint(name: str, files: FileTree) -> str:
    """Return a sentence that names a format which fits the files better than `name` does, or ""."""
    fits = _fits(files)
    fit = fits.get(name, Fit.NONE)
    if name not in fits or fit >= Fit.FORMAT or max(fits.values()) <= fit:
        return ""
    if max(fits.values()) == Fit.IMAGES and _unknown_annotations(files):  # which would all be lost
        return ""
    return f" These files look like {' or '.join(names[0] for names in _best_formats(fits))}: give that name, or auto."


def _unknown_annotations(files: FileTree) -> str:
    """Return a sentence on a file that looks like annotations, or ""."""
    found = find_annotations(files, (file for file in files if not is_known_clutter(file)))
    return f" {found[1]}." if found else ""


def _fits(files: FileTree) -> dict[str, Fit]:
    listing = Listing(files)
    return {name: declaration.sniff(listing) for name, declaration in DATASETS.items() if declaration.sniff}


def _best_formats(fits: dict[str, Fit]) -> list[list[str]]:
    groups: dict[str, list[str]] = {}
    for name, fit in fits.items():
        if fit and fit == max(fits.values()):
            groups.setdefault(DATASETS[name].format or name, []).append(name)
    return list(groups.values())


def _shuffle(records: Sequence[Record]) -> list[Record]:
    return [records[n] for n in sorted(range(len(records)), key=lambda n: xxhash.xxh3_64_intdigest(n.to_bytes(8)))]


def _refuse_url(data_dir: str | os.PathLike[str] | None) -> None:
    """Refuse a URL, also one of which a Path has taken a slash, without showing its secrets."""
    if (url := re.match(r"(\w{2,}):/+(.*)", os.fspath(data_dir or ""))) and is_protocol(url[1]):
        shown = shown_url(f"{url[1]}://{url[2]}")
        raise DataError(
            f"data_dir is a folder on this machine, not {shown}. Download it, or give it to hfvision.stream."
        )


def _recognise_name(data_dir: str | os.PathLike[str] | None, options: Options) -> str:
    """Return the name that takes the place of "auto", which must have these options."""
    if data_dir is None:
        raise DataError(
            "Give data_dir (--data-dir), the folder that holds the dataset, or the name of one to download."
        )
    # The reader will tell of the folder's flaws.
    files = FileTree.scan(Path(data_dir).expanduser().absolute(), Reporter("check"))
    name, *others = recognise_format(files)
    try:
        CATALOG[name].parse_options(name, options)
    except DataError as error:
        cause = _unknown_annotations(files) if name == "image_folder" else ""
        raise DataError(f"{data_dir} is taken for {name}.{cause} {error}") from None
    more = f" For its other annotations, name {' or '.join(others)}." if others else ""
    logger.info(printable(f"Reading {data_dir} as {name}.{more}"))
    return name


@dataclass
class SourceDataset:
    """A dataset's source files with their reader. It pickles as its arguments, and is read again on arrival.

    Without `data_dir` the files are downloaded, for `splits` only if that is given. `shuffled` puts the records in a
    fixed random order. `mode` is that of the reporter. `is_guessed` means that "auto" chose the reader.
    """

    name: str
    declaration: Declaration
    data_dir: Path | None
    options: dict[str, Any]
    fetcher: Fetcher
    splits: tuple[str, ...] | None = None
    shuffled: bool = False
    mode: ReportMode = "raise"
    is_guessed: bool = False

    def __post_init__(self) -> None:
        self._files: FileTree | None = None
        self._contents: Contents | None = None
        self.report = Reporter(self.mode)
        self.all_splits: Mapping[str, Sequence[Record]] = {}  # once it is read, with those that were not chosen

    @classmethod
    def open(cls, name: str, data_dir: str | os.PathLike[str] | None, options: Options) -> "SourceDataset":
        """Check the arguments without reading the dataset. Every dataset takes `mirror` beside its options."""
        if not isinstance(name, str):
            raise TypeError(
                f"Give the name of a dataset or format with its data_dir, not a {type(name).__name__}. "
                "hfvision.stream reads a datasets.Dataset as it is, and hfvision.register names a reader of your own."
            )
        name = known_name(name)
        _refuse_url(data_dir)
        given = {option: value for option, value in options.items() if option != "mirror"}
        if is_guessed := CATALOG[name] is AUTO:
            name = _recognise_name(data_dir, given)
        declaration = CATALOG[name]
        checked = declaration.parse_options(name, given)
        data_dir = declaration.data_dir if data_dir is None else data_dir
        if data_dir is None and not declaration.files(checked):
            needs = f"{name} needs data_dir (--data-dir): the folder that holds the dataset."
            raise DataError(f"{needs} {declaration.how_to_get}".strip())
        folder = None if data_dir is None else Path(data_dir).expanduser().absolute()
        # Read now: a worker from a fork server has the environment as it was when that server started.
        mirror = options.get("mirror") or os.environ.get(MIRROR_VARIABLE)
        return cls(name, declaration, folder, checked, Fetcher(mirror), is_guessed=is_guessed)

    def __reduce__(self) -> tuple[Any, ...]:
        # The files are here by now, and another process must not fetch them anew.
        config = self.fetcher.config.copy()
        config.force_download = False
        settled = replace(self, fetcher=replace(self.fetcher, config=config))
        return type(self), tuple(getattr(settled, field.name) for field in fields(self))

    @property
    def downloadable_splits(self) -> list[str]:
        """The splits to choose from before anything is fetched. Empty if only the files can tell."""
        return [] if self.data_dir else self.declaration.official_splits(self.options)

    def only(self, splits: Iterable[str]) -> "SourceDataset":
        chosen = tuple(in_order({standard_name(split) for split in splits}))
        if self.downloadable_splits:
            self._check_splits(chosen, self.downloadable_splits)
        return replace(self, splits=chosen)

    @property
    def skips(self) -> bool:
        return self.mode == "skip"

    @property
    def contents(self) -> Contents:
        """What the files hold. They are parsed on first use."""
        if self._contents is None:
            with no_garbage_collection():
                try:
                    self._contents = self._arrange_splits(self._parse())
                except DataError as error:
                    raise self.with_other_format(error) from None
            self.report.tally.warn()
        return self._contents

    def with_other_format(self, error: DataError) -> DataError:
        """Return the error, with the name of the files' format added if it is another."""
        files = self._files if self.data_dir else None
        hint = "" if files is None else _other_format_hint(self.name, files) + package_hint(files)
        if hint not in str(error):
            error.args = (f"{error}{hint}",)
        return error

    def _parse(self) -> Contents:
        """Read the files, account for those that the reader has left, and take held-out images from train."""
        files = self.find_files()
        warn_of_unread_images(files)  # at once, since it may explain why the reader finds nothing
        options = self.declaration.reader_options(self.options)
        contents = self.declaration.read(files, **options)
        is_whole = not any(finding.kind == "unreadable_dataset" for finding in self.report.findings)
        if self.data_dir and is_whole and not self.has_users_reader:
            rest = left_over(files, self.declaration.passes_over)
            if self.is_guessed and self.name == "image_folder":
                refuse_annotations(files, rest, has_classes=len(contents.metainfo.classes) > 1)
            elif self.name == "image_folder" and rest and (hint := _other_format_hint(self.name, files)):
                self.report.warning("left_out", rest.pop(0), f"No annotation in {files.root} is read.{hint}")
            is_narrowed = any(name.endswith(("_file", "_dir")) or name in ("year", "dataset") for name in options)
            contents = account_for_rest(files, contents, rest, is_narrowed)
        metainfo = msgspec.structs.replace(contents.metainfo, pixels=files.options.pixels or contents.metainfo.pixels)
        contents = replace(contents, features=for_stock_readers(contents.features, metainfo), metainfo=metainfo)
        return without_leaks(contents, self.report)

    def _arrange_splits(self, contents: Contents) -> Contents:
        """Put the splits in order, without those that are empty or were not chosen."""
        splits = {name: contents.splits[name] for name in in_order(contents.splits) if contents.splits[name]}
        self.all_splits = splits
        if self.shuffled and "video" not in contents.features:  # frames are decoded, and read as clips, in order
            splits = {name: _shuffle(records) for name, records in splits.items()}
        where = self.data_dir or "its downloads"
        if not splits:
            raise DataError(f"{self.name} found no images in {where}. Check data_dir and the annotations.")
        warn_of_lookalikes(contents.metainfo.classes, where, self.report)
        if self.splits is not None:
            self._check_splits(self.splits, list(splits))
            return replace(contents, splits={name: splits[name] for name in self.splits})
        if empty := in_order(contents.splits.keys() - splits.keys()):
            message = f"Left out the {' and '.join(empty)} split of {where}, which has no images to read."
            self.report.warning("left_out", where, message)
        return replace(contents, splits=splits)

    def fingerprint(self) -> str:
        """Hash the options, the size and time of each file, and the code that reads them."""
        _ = self.contents  # reading adds the files that options name
        files = self.find_files().fingerprint()
        facts = self.name, sorted(self.options.items()), self.splits, self.shuffled, self.mode, files
        reader = datasets.fingerprint.Hasher.hash((self.declaration.read, self.declaration.defaults))
        return xxhash.xxh3_128_hexdigest((repr(facts) + reader + code_digest()).encode())

    @property
    def has_users_reader(self) -> bool:
        """Whether a user's function reads it. Its rows can then change while the fingerprint does not."""
        return isinstance(self.declaration.read, SampleReader)

    def portable_fingerprint(self) -> str:
        """Hash the dataset alike on every machine whose copies of the files kept their modification times."""
        contents = self.contents
        digest = xxhash.xxh3_128(repr((contents.features.to_dict(), contents.metainfo)).encode())
        for split, records in contents.splits.items():
            digest.update(repr((split, [record.nbytes for record in records])).encode())
        for file in self.find_files().with_outside():
            # Each machine downloads at a time of its own.
            digest.update(repr((file.path, file.size, self.data_dir and file.changed[0])).encode())
        return digest.hexdigest()

    def find_files(self) -> FileTree:
        """Scan the folder, or download the files, on the first call."""
        if self._files is not None:
            return self._files
        if self.data_dir is not None:
            self._files = FileTree.scan(self.data_dir, self.report, self.declaration.official_names)
        else:
            self._files = self.fetcher.tree(self.declaration.files(self.options), self.splits, self.report)
        self._files.options = self.declaration.image_options(self.options)
        return self._files

    def _check_splits(self, wanted: Iterable[str], known: list[str]) -> None:
        for split in wanted:
            if split not in known:
                raise DataError(f"{self.name} has no split {split!r}. {choices(split, known)}")
