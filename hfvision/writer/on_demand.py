"""Opens files for `stream`. Unless they are a shard folder, they are built or indexed into the cache first."""

import os
import re
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from hfvision.data.file_raster import is_tiff_name
from hfvision.errors import DataError, warn
from hfvision.formats.common.file import is_clutter
from hfvision.formats.common.file_tree import FileTree, Fit, Listing, archive_stem, walk_files
from hfvision.formats.common.report import Reporter
from hfvision.formats.registry import DATASETS
from hfvision.parallel import parallel_map
from hfvision.shards.card import parse_card
from hfvision.shards.folders import Access, Folder, LocalFolder, NoBuildError, folder_at
from hfvision.shards.manifest import CARD_NAME, INDEX_FOLDER, MANIFEST_NAME
from hfvision.shards.schema import SPLIT_WORDS, choose_split
from hfvision.shards.staging import STAGING
from hfvision.storage.clients import DownloadState, NoRangesError
from hfvision.storage.hub import is_repository
from hfvision.storage.locks import hold_lock, share_lock
from hfvision.storage.store import Store
from hfvision.storage.urls import local_path, shown_url, url_secrets
from hfvision.streams.sources.columns import IMAGE_SUFFIX, ColumnOptions
from hfvision.streams.sources.parquet_reader import ParquetFile, ParquetReader
from hfvision.streams.sources.shard_reader import RowSource, ShardReader
from hfvision.utils import code_digest
from hfvision.writer.build import build
from hfvision.writer.destinations import REQUESTS_AT_ONCE, open_destination
from hfvision.writer.index import index_files
from hfvision.writer.index_files import SourceFile, files_in_card, find_source_files
from hfvision.writer.index_tasks import Scanner
from hfvision.writer.tasks import hash_facts

_OURS = re.compile(rf"(|.*/)({re.escape(MANIFEST_NAME)}|{re.escape(STAGING)}/.*|{INDEX_FOLDER}/\w+-\d+\.(idx|seek))")
_SHARD = re.compile(r"(?!(.*/)?metadata\.parquet$).*\.(tar|parquet|arrow)", re.IGNORECASE)
_NUMBERED_TAR = re.compile(r"(^|[\W_]|shard|part|data|train|val|test)\d+\.tar$", re.IGNORECASE)
_MOST_ILLUSTRATIONS = 20  # loose images beside tars or tables that are taken to be a README's
_OTHER_OPTIONS = "For other options, make a folder with hfvision.build or hfvision.index, and stream that."


class _Plan(NamedTuple):
    """How to `make` a shard folder of `source`. `version` changes whenever its files do."""

    source: object
    version: object
    make: Callable[[Path], object]


def open_files(source: Any, split: str | None, layout: ColumnOptions, access: Access) -> RowSource:
    """Open a shard folder, or any other folder, file, pattern or list that `build` or `index` reads."""
    folder = folder_at(source, access) if _is_folder(source) else None
    if folder is not None:
        try:
            reader = ShardReader(folder, split, layout.pixels)
        except NoBuildError:
            if not (names := list_unless_ours(folder)):
                raise
        else:
            if not layout.fits_our_rows:
                raise ValueError("A shard folder describes itself. Leave out box_format, columns and classes.")
            return reader
    access = _at_current_revision(source, access)
    plan = _plan_archive(source, layout) if folder is None else _plan_folder(folder, names, layout, access)
    if isinstance(plan, _Plan):
        return _open_made(plan, source, split, layout, access)
    return _open_shards(plan or source, source, split, layout, access)


def _is_folder(source: Any) -> bool:
    """Tell whether a source is one place that is neither a pattern, nor a shard, nor an archive."""
    if not isinstance(source, str | os.PathLike):
        return False
    if (path := local_path(source)) and path.is_dir():
        return True
    name = str(path) if path else shown_url(os.fspath(source))
    is_pattern = re.search(r"[*?[{]" if path else r"[*?{]", name)
    return not (is_pattern or _SHARD.fullmatch(name) or archive_stem(name))


def list_unless_ours(folder: Folder) -> dict[str, object]:
    """Return a folder's files, the local ones with their stamps. A build, even a damaged one, has none to read."""
    names: dict[str, object] = {}
    if isinstance(folder, LocalFolder):
        if folder.path.is_dir() and not any((folder.path / name).exists() for name in (MANIFEST_NAME, STAGING)):
            names = {file.path: (file.size, file.changed) for file in walk_files(str(folder.path), "", ())}
    elif not folder.store.url.lower().startswith("http"):  # a web server cannot be listed
        with suppress(PermissionError, FileNotFoundError):
            names = dict.fromkeys(folder.store.names())
    inner = sorted({found[1] for found in map(_OURS.fullmatch, names) if found})
    if "" in inner or (CARD_NAME in names and b"<!-- Written by hfvision" in (folder.store.read(CARD_NAME) or b"")):
        return {}
    names = {name: names[name] for name in sorted(names) if not any(map(_is_hidden, name.split("/")))}
    if inner and not any(IMAGE_SUFFIX.search(name.lower()) for name in names):
        raise DataError(f"{folder} is no shard folder, but holds some. Name one, such as {folder}/{inner[0][:-1]}.")
    return {} if names.keys() <= {CARD_NAME} else names


def _is_hidden(part: str) -> bool:
    return not part or is_clutter(part)  # so no name on a server leads out of the folder that it is copied to


def _at_current_revision(source: Any, access: Access) -> Access:
    """Pin a source on the Hub to its current commit, so that it is indexed and read as one version."""
    if not isinstance(source, str) or not is_repository(source):
        return access
    store = access.store(source).at_current_revision(MANIFEST_NAME)
    return replace(access, storage_options=access.storage_options | store.pin_for(source))


def _plan_folder(
    folder: Folder, names: Mapping[str, object], layout: ColumnOptions, access: Access
) -> _Plan | dict[str, list[str]]:
    """Plan to build a folder. For one of WebDataset tars or of tables, return any that its card lists by split."""
    store = folder.store
    cache = access.cache_folder.resolve()
    root = Path(store.url).resolve()
    if store.is_local and cache.is_relative_to(root) and not any(map(is_clutter, cache.relative_to(root).parts)):
        raise ValueError(f"The cache, {cache}, is inside {folder}. Choose another cache_dir.")
    shards = list(filter(_SHARD.fullmatch, names))
    images = [name for name in names if IMAGE_SUFFIX.search(name.lower())]
    if shards and not any(map(_OURS.fullmatch, names)):
        card = (CARD_NAME in names and store.read(CARD_NAME)) or b""
        listed = files_in_card(parse_card(card).header, store.url, names)
        is_archive = store.is_local and _is_archive(Path(store.url, shards[0]), layout)
        if not is_archive and (listed or layout.columns or len(images) <= _MOST_ILLUSTRATIONS):
            if not listed and (unread := [name for name in images if name.encode() not in card]):
                warn(f"Left out {len(unread)} loose image(s) beside the shards of {folder}, such as {unread[0]}.")
            return listed
    if store.is_local:
        return _Plan(store.url, names, partial(_build, Path(store.url), layout))
    if not images and not any(map(archive_stem, names)):
        raise DataError(f"{folder} holds no finished build, and no images, archives or tables. Check the address.")
    store = access.store(store.url)
    version = _stamps([SourceFile(store.url, name) for name in names], access)
    return _Plan(str(store), version, partial(_download_and_build, store, list(names), layout))


def _plan_archive(source: Any, layout: ColumnOptions) -> _Plan | None:
    """Plan to build a source if it is one local archive of a dataset."""
    path = local_path(source) if isinstance(source, str | os.PathLike) else None
    if path and path.is_file() and _is_archive(path, layout):
        return _Plan(str(path.absolute()), Store.local(path.parent).stamp(path.name), partial(_build, path, layout))
    return None


def _is_archive(path: Path, layout: ColumnOptions) -> bool:
    """Tell a dataset's files that were only packed from the samples of a WebDataset, and from a table."""
    if path.suffix.lower() != ".tar":
        return archive_stem(path.name) is not None
    if layout.columns:
        return False
    with suppress(DataError):  # `index` will tell what is wrong with it
        files = FileTree.scan(path, Reporter("check"))
        listing = Listing(files)
        if any(entry.sniff and entry.sniff(listing) >= Fit.FORMAT for entry in DATASETS.values()):
            return True
        keys = [(file.folder, file.name.partition(".")[0]) for file in files]
        has_few_pairs = len(set(keys)) > 0.75 * len(keys)
        # Then its folders or its name are all that could tell a class.
        return has_few_pairs and (len({folder for folder, _ in keys}) > 1 or not _NUMBERED_TAR.search(path.name))
    return False


def _open_shards(listed: Any, source: Any, split: str | None, layout: ColumnOptions, access: Access) -> RowSource:
    """Open the tars or tables that are `listed` for a source. Only Parquet files need no index."""
    files = find_source_files(listed, None, "", access.storage_options)
    if image := next((file for file in files if IMAGE_SUFFIX.search(file.name.lower())), None):
        raise DataError(f"{image} is an image, and no tar or table. Give the folder of the images.")
    if all(file.split for file in files):
        splits = list(dict.fromkeys(file.split for file in files))
        names_all = split is not None and len(splits) == 1
        split = choose_split(split, splits, _shown(source))
        is_parquet = all(file.container == "parquet" for file in files)
        if is_parquet and (reader := _open_parquet(files, split, layout, access, names_all)):
            return reader
        if layout.classes is not None:  # or the other splits are needed, to number the classes alike in all
            files = [file for file in files if file.split == split]
    scanner = Scanner(layout, False, access.storage_options, True, access.cache)
    given = _shown(source) if isinstance(source, str | os.PathLike) else list(map(str, files))
    name = given, sorted({(shown_url(file.folder), file.split) for file in files})
    plan = _Plan(name, _stamps(files, access), partial(_index, files, scanner))
    addresses = {str(file): file.folder for file in files if file.is_remote and url_secrets(file.folder)}
    return _open_made(plan, source, split, layout, replace(access, addresses=addresses))


def _stamps(files: Sequence[SourceFile], access: Access) -> list[object]:
    """Describe the version of each file. If nothing tells whether one has changed, its stamp is new on each call."""
    stores = _stores(files, access)
    stamps = parallel_map(lambda file: stores[file.folder].stamp(file.name), files, REQUESTS_AT_ONCE)
    return [(str(file), file.split, stamp or uuid.uuid4()) for file, stamp in zip(files, stamps, strict=True)]


def _stores(files: Sequence[SourceFile], access: Access) -> dict[str, Store]:
    return {place: access.store(place) for place in {file.folder for file in files}}


def _open_parquet(
    files: Sequence[SourceFile], split: str, layout: ColumnOptions, access: Access, names_all: bool
) -> RowSource | None:
    """Open Parquet files by their footers. Return None if only an index can join them, or there are no ranges.

    With `names_all`, the user has asked for `split` by name, and the files' names tell of no other.
    """
    stores = _stores(files, access)
    cache = access.cache
    footers = parallel_map(lambda file: ParquetFile(stores[file.folder], file.name, cache), files, REQUESTS_AT_ONCE)
    try:
        opened = list(zip(files, tqdm(footers, "footers", len(files), unit=" files", delay=1), strict=True))
    except NoRangesError:
        return None
    tables = [table for file, table in opened if file.split == split]
    others = [table for file, table in opened if file.split != split]
    found = {SPLIT_WORDS.get(str(value).lower()) for table in tables for value in table.extremes("split")} - {None}
    if names_all and len(found) > 1:
        raise DataError(
            f"The column 'split' of {files[0]} names several splits, and all its rows would be read as {split}. Leave "
            "out the split, and choose the rows with the stream's filter, by info['split']."
        )
    features = tables[0].features
    named = {name: feature for name, feature in features.items() if "ClassLabel" in repr(feature)}
    if any(table.features != features for table in tables):
        return None
    if any(table.features.get(name, feature) != feature for table in others for name, feature in named.items()):
        return None
    return ParquetReader(tables, others, split, layout)


def _index(files: list[SourceFile], scanner: Scanner, out: Path) -> None:
    index_files(files, open_destination(out, None, has_shards=False), scanner)


def _build(folder: Path, layout: ColumnOptions, out: Path, **options: Any) -> None:
    given = {name: value for name, value in vars(layout).items() if value != getattr(ColumnOptions(), name)}
    build("auto", folder, out, **given, **options)


def _download_and_build(store: Store, names: list[str], layout: ColumnOptions, out: Path) -> None:
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
        copy = Path(scratch, str(store).rpartition("/")[2])  # its name may be that of a split

        def download(name: str) -> None:
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            store.download(name, DownloadState(copy / name))

        list(tqdm(parallel_map(download, names, REQUESTS_AT_ONCE), "download", len(names), unit=" files"))
        _build(copy, layout, out, **({"in_place": False} if any(map(is_tiff_name, names)) else {}))


def _shown(source: Any) -> str:
    return shown_url(os.fspath(source)) if isinstance(source, str | os.PathLike) else "The source"


def _open_made(plan: _Plan, source: Any, split: str | None, layout: ColumnOptions, access: Access) -> ShardReader:
    folder = _make_once(plan, layout, access)
    return ShardReader(folder, choose_split(split, list(folder.manifest().splits), _shown(source)), layout.pixels)


def _make_once(plan: _Plan, layout: ColumnOptions, access: Access) -> LocalFolder:
    """Return the plan's folder in the cache. The first process makes it while the others wait."""
    versions = access.cache.folder / "prepared" / hash_facts((plan.source, layout))
    versions.mkdir(parents=True, exist_ok=True)
    folder = LocalFolder(versions / hash_facts((plan.version, code_digest())), access)
    with hold_lock(versions / "lock"):
        for other in [path for path in versions.iterdir() if path.is_dir() and path != folder.path]:
            with suppress(DataError), hold_lock(other, wait=False):  # unless a stream still reads it
                shutil.rmtree(other, ignore_errors=True)
        if not _is_whole(folder):
            if (folder.path / MANIFEST_NAME).exists():
                shutil.rmtree(folder.path)
            try:
                plan.make(folder.path)
            except DataError as error:
                error.add_note(_OTHER_OPTIONS)
                raise
        weakref.finalize(folder, os.close, share_lock(folder.path))
    return folder


def _is_whole(folder: LocalFolder) -> bool:
    with suppress(DataError, FileNotFoundError):
        return all((folder.path / file.path).stat().st_size == file.bytes for file in folder.manifest().files())
    return False
