"""Finds the files that `index` is given, and the split of each."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from hfvision.data.file_raster import is_tiff_name
from hfvision.errors import DataError
from hfvision.formats.common.splits import checked_split
from hfvision.shards.folders import open_folder
from hfvision.shards.manifest import MANIFEST_NAME, Format
from hfvision.shards.schema import SPLIT_WORDS, choose_split
from hfvision.storage.store import Store
from hfvision.storage.urls import local_path, shown_url
from hfvision.streams.sources.loose_files import refuse_compressed
from hfvision.validation import check_utf_8

_CONTAINERS: dict[str, Format] = {".tar": "tar", ".parquet": "parquet", ".arrow": "arrow"}
_COMPRESSED_TAR = re.compile(r"\.(tar\.(gz|bz2|xz|zstd?|lz4)|t[gbx]z2?)$", re.IGNORECASE)
_HUB_NAME = re.compile(r"(\w+)-\d{5}-of-\d{5}")


class SourceFile(NamedTuple):
    """`folder` is an absolute path or a URL, with any token. `split` is empty if nothing tells it.

    With the name of the manifest, it stands for a whole shard folder.
    """

    folder: str
    name: str
    split: str = ""

    def __str__(self) -> str:
        return f"{shown_url(self.folder) if self.is_remote else self.folder}/{self.name}"

    @property
    def is_remote(self) -> bool:
        return local_path(self.folder) is None

    @property
    def container(self) -> Format:
        return _CONTAINERS.get(Path(self.name).suffix.lower(), "tar")


def source_files(source: Any, split: str | None, out: str, options: Mapping[str, Any]) -> list[SourceFile]:
    """In the order given, and in a folder by name. `out` is no shard folder to join, even if it has a manifest."""
    if isinstance(source, Mapping):
        chosen = source if split is None else [choose_split(split, list(source), "The source")]
        named = ((checked_split(name), _listed(source[name], out, options)) for name in chosen)
        files = [file._replace(split=name) for name, own in named for file in own]
    else:
        files = _in_splits(_listed(source, out, options), split)
    seen: set[tuple[str, ...]] = set()
    for file in files:
        if (place := tuple(file if file.name == MANIFEST_NAME else file[:2])) in seen:
            raise DataError(f"{file} is given twice, so its samples would count twice. Give it once.")
        seen.add(place)
        check_utf_8(file)
    return files


def _listed(source: Any, out: str, options: Mapping[str, Any]) -> list[SourceFile]:
    places = list(source) if isinstance(source, Iterable) and not isinstance(source, str) else [source]
    if not all(isinstance(own, str | os.PathLike) for own in places):
        raise TypeError("index takes a folder, a file, a pattern or a URL, or a list of those. For items, use write.")
    if not places:
        raise DataError("The list of files to index is empty.")
    files = [file for place in places for one in _expanded(os.fspath(place)) for file in _at(one, out, options)]
    return _with_whole_folders(files, options)


def _with_whole_folders(files: list[SourceFile], options: Mapping[str, Any]) -> list[SourceFile]:
    """Shards that hfvision wrote give way to their folder, since only its manifest tells what their labels mean."""
    given = defaultdict[str, list[str]](list)
    for file in files:
        if file.name != MANIFEST_NAME:
            given[file.folder].append(file.name)
    whole: dict[SourceFile, SourceFile] = {}
    for file in files:
        if (names := given.pop(file.folder, None)) and (own := _own_shards(file, options)) & set(names):
            if own != set(names):
                raise DataError(
                    f"{file} is a shard of a folder that hfvision wrote. Give the folder, and choose with split=."
                )
            whole[file] = SourceFile(file.folder, MANIFEST_NAME)
    folders = {file.folder for file in whole}
    return [whole.get(file, file) for file in files if file in whole or file.folder not in folders]


def _own_shards(file: SourceFile, options: Mapping[str, Any]) -> set[str]:
    """The names of those that hfvision wrote into the file's folder."""
    with suppress(DataError, PermissionError):
        manifest = open_folder(file.folder, options if file.is_remote else None).manifest()
        return {shard.path for shard in manifest.shards() if shard.outside is None}
    return set()


def _expanded(place: str) -> Iterable[str]:
    from braceexpand import braceexpand

    path = local_path(place)
    return [place] if path and path.exists() else braceexpand(place, escape=False)


def _at(place: str, out: str, options: Mapping[str, Any]) -> list[SourceFile]:
    if place.startswith("pipe:"):
        raise DataError("A pipe cannot be read at any place, so it cannot be indexed. Give the URL that it reads.")
    if (path := local_path(place)) is None:
        return _at_url(place, out, options)
    path = Path(os.path.abspath(path))  # noqa: PTH100 - a link into a cache must keep its name
    if path.is_file():
        return [_file(str(path.parent), path.name, "")]
    if path.is_dir():
        if (path / MANIFEST_NAME).exists() and str(path) != out:
            return [SourceFile(str(path), MANIFEST_NAME)]
        names = [os.path.relpath(own, path) for own in glob.glob(f"{glob.escape(str(path))}/**", recursive=True)]  # noqa: PTH207
        return _among(str(path), "", names)
    if matches := sorted(glob.glob(str(path), recursive=True), key=_natural):  # noqa: PTH207
        return [file for match in matches for file in _at(match, out, options)]
    raise DataError(f"{path} does not exist. Check the path, or the range in the braces.")


def _at_url(place: str, out: str, options: Mapping[str, Any]) -> list[SourceFile]:
    address, mark, query = place.partition("?")
    folder, _, name = address.rstrip("/").rpartition("/")
    if "*" in name:
        names = Store.at(folder + mark + query, options).names(depth=1)
        return _among(folder, mark + query, [own for own in names if Path(own).match(name)])
    if Path(name).suffix.lower() in _CONTAINERS or _COMPRESSED_TAR.search(name) or is_tiff_name(name):
        return [_file(folder, name, mark + query)]
    if address.rstrip("/") != out:
        with suppress(DataError, PermissionError):
            open_folder(place, options).manifest()
            return [SourceFile(place, MANIFEST_NAME)]
    return _among(address.rstrip("/"), mark + query, Store.at(place, options).names())


def _among(root: str, query: str, names: Iterable[str]) -> list[SourceFile]:
    """The shards among the files of a folder and its subfolders."""
    names = sorted((name for name in names if not re.search(r"(^|/)\.|(^|/)cache-\w+\.arrow$", name)), key=_natural)
    shown = root if local_path(root) else shown_url(root)
    tars = {name.removesuffix(".tar") for name in names if name.endswith(".tar")}
    for name in filter(_COMPRESSED_TAR.search, names):
        if _COMPRESSED_TAR.sub("", name) not in tars:
            raise refuse_compressed(f"{shown}/{name}")
    # img2dataset writes a table of the same fields beside each tar.
    beside_tars = {f"{stem}.parquet" for stem in tars}
    shards = [name for name in names if Path(name).suffix.lower() in _CONTAINERS and name not in beside_tars]
    names = shards or list(filter(is_tiff_name, names))
    if len(kinds := sorted({Path(name).suffix.lower() for name in shards})) > 1 or not names:
        has = f"both {' and '.join(kinds)} files. Choose, as in '{shown}/*{kinds[0]}'" if kinds else ""
        raise DataError(
            f"{shown} has {has or 'no .tar, .parquet, .arrow or TIFF file. For other files, use hfvision.build'}."
        )
    files = []
    folders = defaultdict(set)
    for name in names:
        folder, _, own = f"{root}/{name}".rpartition("/")
        files.append(file := SourceFile(folder + query, own, _split_of(name)))
        if _HUB_NAME.match(own):
            folders[file.split].add(name.rpartition("/")[0])
    if several := next((sorted(own) for own in folders.values() if len(own) > 1), None):
        raise DataError(f"{shown} has one split in {' and '.join(several)}, as configs do. Index one, or list them.")
    return files


def _file(folder: str, name: str, query: str) -> SourceFile:
    file = SourceFile(folder + query, name, _split_of(f"{folder.rpartition('/')[2]}/{name}"))
    if _COMPRESSED_TAR.search(name):
        raise refuse_compressed(file)
    return file


def _split_of(path: str) -> str:
    """The file's own name counts first. A folder counts only if it has the very name of a split."""
    *folders, name = path.split("/")
    if (hub := _HUB_NAME.match(name)) and hub[1] != "data":
        return checked_split(hub[1])
    words = [*re.findall("[a-z]+", name.lower()), *(folder.lower() for folder in reversed(folders))]
    return next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), "")


def _in_splits(files: list[SourceFile], split: str | None) -> list[SourceFile]:
    """A shard folder has its own splits, among which `split` chooses."""
    plain = [file for file in files if file.name != MANIFEST_NAME]
    told = list(dict.fromkeys(file.split for file in plain))
    if len(told) > 1 and "" in told:
        nameless, named = (next(file for file in plain if bool(file.split) == has) for has in (False, True))
        raise DataError(
            f"{named} is named for a split, but {nameless} is not. Give the files of each: {{'train': FILES, ...}}."
        )
    if split is None:
        return [
            file._replace(split="train") if file.name != MANIFEST_NAME and not file.split else file for file in files
        ]
    if len(told) > 1:
        chosen = choose_split(split, told, "The source")
        files = [file for file in files if file.split in (chosen, "")]
    return [file._replace(split=checked_split(split)) for file in files]


def _natural(name: str) -> list[Any]:
    """shard-2 comes before shard-10."""
    return [int(part) if number % 2 else part for number, part in enumerate(re.split(r"(\d+)", name))]
