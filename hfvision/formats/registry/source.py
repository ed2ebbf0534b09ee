"""A named dataset with its options, and where its files come from."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import msgspec
import xxhash

from hfvision.errors import DataError, Tally, choices, printable
from hfvision.formats.files.downloads import MIRROR_VARIABLE, Fetcher
from hfvision.formats.files.tree import FileTree
from hfvision.formats.matching.splits import in_order
from hfvision.formats.records.class_names import warn_of_lookalikes
from hfvision.formats.records.contents import Contents, Record
from hfvision.formats.records.findings import Finding, collecting, counting, warn_or_note
from hfvision.formats.records.images import remark_on_unread_images
from hfvision.formats.records.in_place import ImageOptions, loaded_with, reading_with
from hfvision.formats.records.leaks import remark_on_leaks
from hfvision.formats.registry.catalog import AUTO, CATALOG, known_name
from hfvision.formats.registry.declaration import Declaration, Options
from hfvision.formats.registry.recognising import other_format, recognised
from hfvision.formats.registry.samples import SampleReader
from hfvision.garbage import no_garbage_collection
from hfvision.shards.schema import for_stock_readers
from hfvision.shards.split_names import standard_name
from hfvision.software import code_digest


def _shuffled(records: Sequence[Record]) -> list[Record]:
    return [records[n] for n in sorted(range(len(records)), key=lambda n: xxhash.xxh3_64_intdigest(n.to_bytes(8)))]


def _recognised_name(data_dir: str | os.PathLike[str] | None) -> str:
    if data_dir is None:
        raise DataError(
            "Give data_dir (--data-dir), the folder that holds the dataset, or the name of one to download."
        )
    with collecting("check"):  # the reader will tell of the folder's flaws
        name, *others = recognised(FileTree.scan(Path(data_dir).expanduser().absolute()))
    more = f" For its other annotations, name {' or '.join(others)}." if others else ""
    print(printable(f"Reading {data_dir} as {name}.{more}"), file=sys.stderr)
    return name


def _with_image_options(contents: Contents, options: ImageOptions) -> Contents:
    splits = {
        name: [record._replace(load=partial(loaded_with, options, record.load)) for record in records]
        for name, records in contents.splits.items()
    }
    metainfo = msgspec.structs.replace(contents.metainfo, pixels=options.pixels)
    return replace(contents, features=for_stock_readers(contents.features, metainfo), metainfo=metainfo, splits=splits)


@dataclass
class SourceDataset:
    """It pickles as its few arguments, and is read again where it arrives.

    Without `data_dir` the files are downloaded, for `splits` only if that is given. `shuffled` puts the records in a
    fixed random order. With `skips`, `contents` lacks the records that cannot be read, and `skipped` tells why.
    """

    name: str
    declaration: Declaration
    data_dir: Path | None
    options: dict[str, Any]
    fetcher: Fetcher
    splits: tuple[str, ...] | None = None
    shuffled: bool = False
    skips: bool = False

    def __post_init__(self) -> None:
        self._files: FileTree | None = None
        self._parsed: tuple[Contents, list[Finding]] | None = None
        self.all_splits: Mapping[str, Sequence[Record]] = {}  # once it is read, with those that were not chosen

    @classmethod
    def open(cls, name: str, data_dir: str | os.PathLike[str] | None, options: Options) -> "SourceDataset":
        """Checks the arguments, and reads nothing yet. Every dataset takes `mirror` beside its own options."""
        if not isinstance(name, str):
            raise TypeError(
                f"Give the name of a dataset or format with its data_dir, not a {type(name).__name__}. "
                "hfvision.stream reads a datasets.Dataset as it is, and hfvision.register names a reader of your own."
            )
        name = known_name(name)
        if CATALOG[name] is AUTO:
            name = _recognised_name(data_dir)
        declaration = CATALOG[name]
        checked = declaration.checked_options(name, {k: v for k, v in options.items() if k != "mirror"})
        data_dir = declaration.data_dir if data_dir is None else data_dir
        if data_dir is None and not declaration.files(checked):
            needs = f"{name} needs data_dir (--data-dir): the folder that holds the dataset."
            raise DataError(f"{needs} {declaration.how_to_get}".strip())
        folder = None if data_dir is None else Path(data_dir).expanduser().absolute()
        # Read now: a worker from a fork server has the environment as it was when that server started.
        mirror = options.get("mirror") or os.environ.get(MIRROR_VARIABLE)
        return cls(name, declaration, folder, checked, Fetcher(mirror))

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
    def contents(self) -> Contents:
        return self._read()[0]

    @property
    def skipped(self) -> list[Finding]:
        return self._read()[1]

    def _read(self) -> tuple[Contents, list[Finding]]:
        """Parses the files the first time."""
        if self._parsed is None:
            with no_garbage_collection(), counting(Tally()) as remarks, ExitStack() as stack:
                findings = stack.enter_context(collecting("skip")) if self.skips else []
                try:
                    self._parsed = self._arranged(self._parse()), findings
                except DataError as error:
                    raise self.with_other_format(error) from None
            remarks.warn()
        return self._parsed

    def with_other_format(self, error: DataError) -> DataError:
        """The same error, which also names the format of the files if that is another."""
        if (
            self._files is not None
            and self.data_dir
            and (hint := other_format(self.name, self._files)) not in str(error)
        ):
            error.args = (f"{error}{hint}",)
        return error

    def _parse(self) -> Contents:
        files = self.find_files()
        with counting(Tally()) as unread:
            remark_on_unread_images(files)
        unread.warn()  # at once, since it may explain why the reader finds nothing
        with reading_with(images := self.declaration.image_options(self.options)):
            contents = self.declaration.read(files, **self.declaration.own_options(self.options))
        contents = contents if images == ImageOptions() else _with_image_options(contents, images)
        remark_on_leaks(contents)
        return contents

    def _arranged(self, contents: Contents) -> Contents:
        splits = {name: contents.splits[name] for name in in_order(contents.splits) if contents.splits[name]}
        self.all_splits = splits
        if self.shuffled:
            splits = {name: _shuffled(records) for name, records in splits.items()}
        where = self.data_dir or "its downloads"
        if not splits:
            raise DataError(f"{self.name} found no images in {where}. Check data_dir and the annotations.")
        warn_of_lookalikes(contents.metainfo.classes, where)
        if self.splits is not None:
            self._check_splits(self.splits, list(splits))
            return replace(contents, splits={name: splits[name] for name in self.splits})
        if empty := in_order(contents.splits.keys() - splits.keys()):
            warn_or_note(
                "left_out", where, f"Left out the {' and '.join(empty)} split of {where}, which has no images to read."
            )
        return replace(contents, splits=splits)

    def fingerprint(self) -> str:
        """Changes with the options, with any file of the dataset, and with the code that reads them."""
        self._read()  # it adds the files that options name
        files = self.find_files().fingerprint()
        facts = self.name, sorted(self.options.items()), self.splits, self.shuffled, self.skips, files
        reader = datasets.fingerprint.Hasher.hash(self.declaration.read)
        return xxhash.xxh3_128_hexdigest((repr(facts) + reader + code_digest()).encode())

    @property
    def has_users_reader(self) -> bool:
        """A user's function may read anything, so its rows can change while the fingerprint does not."""
        return isinstance(getattr(self.declaration.read, "func", None), SampleReader)

    def portable_fingerprint(self) -> str:
        """The same on every machine that has these files, or copies of them that kept their modification times."""
        contents = self.contents
        digest = xxhash.xxh3_128(repr((contents.features.to_dict(), contents.metainfo)).encode())
        for split, records in contents.splits.items():
            digest.update(repr((split, [record.nbytes for record in records])).encode())
        for file in self.find_files().with_outside():
            # Each machine downloads at a time of its own.
            digest.update(repr((file.path, file.size, self.data_dir and file.changed[0])).encode())
        return digest.hexdigest()

    def find_files(self) -> FileTree:
        """Scans the folder, or downloads, the first time."""
        if self._files is not None:
            return self._files
        if self.data_dir is not None:
            self._files = FileTree.scan(self.data_dir, self.declaration.own_names)
        else:
            self._files = self.fetcher.tree(self.declaration.files(self.options), self.splits)
        return self._files

    def _check_splits(self, wanted: Iterable[str], known: list[str]) -> None:
        for split in wanted:
            if split not in known:
                raise DataError(f"{self.name} has no split {split!r}. {choices(split, known)}")
