"""Finds the files that `index` is given, and the split of each."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from hfvision.data.file_raster import is_tiff_name
from hfvision.errors import DataError, check_utf_8
from hfvision.formats.common.splits import parse_split
from hfvision.shards.folders import open_folder
from hfvision.shards.manifest import MANIFEST_NAME, Format
from hfvision.shards.schema import SPLIT_WORDS, choose_split
from hfvision.storage.store import Store
from hfvision.storage.urls import join_url, local_path, shown_url, split_query
from hfvision.streams.sources.loose_files import refuse_compressed

_CONTAINERS: dict[str, Format] = {".tar": "tar", ".parquet": "parquet", ".arrow": "arrow"}
_COMPRESSED_TAR = re.compile(r"\.(tar\.(gz|bz2|xz|zstd?|lz4)|t[gbx]z2?)$", re.IGNORECASE)
_SPLIT_KEY = re.compile(r"^(split|subset|set)=")  # as Spark and pyarrow name the folders of partitions
_HUB_NAME = re.compile(r"(\w+)-\d{5}-of-\d{5}")


class SourceFile(NamedTuple):
    """A file to index. If `name` is the manifest's, it stands for a whole shard folder.

    `folder` is an absolute path, or a URL with any token. `split` is empty if no name tells it.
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


def find_source_files(source: Any, split: str | None, out: str, options: Mapping[str, Any]) -> list[SourceFile]:
    """List the files in the order given, and a folder's by name. `out` is never taken for a shard folder to join."""
    if isinstance(source, Mapping):
        chosen = source if split is None else [choose_split(split, list(source), "The source")]
        named = ((parse_split(name), _list_files(source[name], out, options)) for name in chosen)
        files = [file._replace(split=name) for name, split_files in named for file in split_files]
    else:
        files = _assign_splits(_list_files(source, out, options), split)
    seen: set[tuple[str, ...]] = set()
    for file in files:
        if (place := tuple(file if file.name == MANIFEST_NAME else file[:2])) in seen:
            raise DataError(f"{file} is given twice, so its samples would count twice. Give it once.")
        seen.add(place)
        check_utf_8(file)
    return files


def files_in_card(header: Mapping[str, Any], root: str, names: Iterable[str]) -> dict[str, list[str]]:
    """Return the tars or tables of each split, if the header of a dataset card lists them for its default config."""
    configs = [config for config in header.get("configs") or () if isinstance(config, Mapping)]
    default = [config for config in configs if config.get("default") or config.get("config_name") == "default"]
    if len(default or configs) > 1:
        listed = ", ".join(str(config.get("config_name")) for config in configs)
        raise DataError(f"{shown_url(root)} has the configs {listed}. Name the folder of one, or its files.")
    config = next(iter(default or configs), {})
    folder = f"{config.get('data_dir') or ''}/".lstrip("./")
    shards = sorted((name for name in names if Path(name).suffix.lower() in _CONTAINERS), key=_natural_key)
    found = defaultdict[str, list[str]](list)
    for entry in _as_list(config.get("data_files") or (["**"] if folder else [])):
        split, patterns = (entry["split"], entry["path"]) if isinstance(entry, Mapping) else ("", entry)
        for pattern in _as_list(patterns):
            pattern = folder + pattern.removeprefix("./")
            for name in filter(partial(_matches, pattern), shards):
                found[split or _guess_split(name) or "train"].append(join_url(root, name))
            if split and found and split not in found:
                raise DataError(f"The card of {shown_url(root)} lists {pattern}, but no tar or table matches that.")
    return dict(found)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _matches(pattern: str, name: str) -> bool:
    if "**" in pattern:
        return fnmatchcase(name, pattern.replace("**/", "*"))
    return fnmatchcase(name, pattern) and name.count("/") == pattern.count("/")


def _list_files(source: Any, out: str, options: Mapping[str, Any]) -> list[SourceFile]:
    places = list(source) if isinstance(source, Iterable) and not isinstance(source, str) else [source]
    if not all(isinstance(place, str | os.PathLike) for place in places):
        raise TypeError("index takes a folder, a file, a pattern or a URL, or a list of those. For items, use write.")
    if not places:
        raise DataError("The list of files to index is empty.")
    expanded = (name for place in places for name in _expand_braces(os.fspath(place)))
    return _replace_by_folders([file for place in expanded for file in _find_files(place, out, options)], options)


def _replace_by_folders(files: list[SourceFile], options: Mapping[str, Any]) -> list[SourceFile]:
    """Replace shards that hfvision wrote by their folder, since only its manifest tells what their labels mean."""
    given = defaultdict[str, list[str]](list)
    for file in files:
        if file.name != MANIFEST_NAME:
            given[file.folder].append(file.name)
    whole: dict[SourceFile, SourceFile] = {}
    for file in files:
        if (names := given.pop(file.folder, None)) and (written := _written_shards(file, options)) & set(names):
            if written != set(names):
                raise DataError(
                    f"{file} is a shard of a folder that hfvision wrote. Give the folder, and choose with split=."
                )
            whole[file] = SourceFile(file.folder, MANIFEST_NAME)
    folders = {file.folder for file in whole}
    return [whole.get(file, file) for file in files if file in whole or file.folder not in folders]


def _written_shards(file: SourceFile, options: Mapping[str, Any]) -> set[str]:
    """Return the names of the shards that hfvision wrote into the file's folder."""
    with suppress(DataError, PermissionError):
        manifest = open_folder(file.folder, options if file.is_remote else None).manifest()
        return {shard.path for shard in manifest.shards() if shard.outside is None}
    return set()


def _expand_braces(place: str) -> Iterable[str]:
    from braceexpand import braceexpand

    path = local_path(place)
    return [place] if path and path.exists() else braceexpand(place, escape=False)


def _find_files(place: str, out: str, options: Mapping[str, Any]) -> list[SourceFile]:
    if place.startswith("pipe:"):
        raise DataError("A pipe cannot be read at any place, so it cannot be indexed. Give the URL that it reads.")
    if (path := local_path(place)) is None:
        return _find_remote_files(place, out, options)
    path = Path(os.path.abspath(path))  # noqa: PTH100 - a link into a cache must keep its name
    if path.is_file():
        return [_single_file(str(path.parent), path.name, "")]
    if path.is_dir():
        if (path / MANIFEST_NAME).exists() and str(path) != out:
            return [SourceFile(str(path), MANIFEST_NAME)]
        names = [os.path.relpath(found, path) for found in glob.glob(f"{glob.escape(str(path))}/**", recursive=True)]  # noqa: PTH207
        return _pick_shards(str(path), "", names)
    if matches := sorted(glob.glob(str(path), recursive=True), key=_natural_key):  # noqa: PTH207
        return [file for match in matches for file in _find_files(match, out, options)]
    raise DataError(f"{path} does not exist. Check the path, or the range in the braces.")


def _find_remote_files(place: str, out: str, options: Mapping[str, Any]) -> list[SourceFile]:
    address, query = split_query(place)
    folder, _, name = address.rstrip("/").rpartition("/")
    if "*" in name or "?" in name:
        names = Store.at(folder + query, options).names(depth=1)
        return _pick_shards(folder, query, [found for found in names if Path(found).match(name)])
    if Path(name).suffix.lower() in _CONTAINERS or _COMPRESSED_TAR.search(name) or is_tiff_name(name):
        return [_single_file(folder, name, query)]
    if address.rstrip("/") != out:
        with suppress(DataError, PermissionError):
            open_folder(place, options).manifest()
            return [SourceFile(place, MANIFEST_NAME)]
    return _pick_shards(address.rstrip("/"), query, Store.at(place, options).names())


def _pick_shards(root: str, query: str, names: Iterable[str]) -> list[SourceFile]:
    """Pick the shards, or else the TIFFs, from the files of a folder and its subfolders."""
    names = sorted((name for name in names if not re.search(r"(^|/)\.|(^|/)cache-\w+\.arrow$", name)), key=_natural_key)
    shown = root if local_path(root) else shown_url(root)
    tars = {name.removesuffix(".tar") for name in names if name.endswith(".tar")}
    for name in filter(_COMPRESSED_TAR.search, names):
        if _COMPRESSED_TAR.sub("", name) not in tars:
            raise refuse_compressed(f"{shown}/{name}")
    # img2dataset writes a table of the same fields beside each tar.
    beside_tars = {f"{stem}.parquet" for stem in tars}
    shards = [name for name in names if Path(name).suffix.lower() in _CONTAINERS and name not in beside_tars]
    names = shards or list(filter(is_tiff_name, names))
    kinds = sorted({Path(name).suffix.lower() for name in shards})
    if len(kinds) > 1:
        raise DataError(f"{shown} has both {' and '.join(kinds)} files. Choose, as in '{shown}/*{kinds[0]}'.")
    if not names:
        raise DataError(f"{shown} has no .tar, .parquet, .arrow or TIFF file. For other files, use hfvision.build.")
    files = []
    folders = defaultdict(set)
    for name in names:
        folder, _, file_name = f"{root}/{name}".rpartition("/")
        file = SourceFile(folder + query, file_name, _guess_split(name))
        files.append(file)
        if _HUB_NAME.match(file_name):
            folders[file.split].add(name.rpartition("/")[0])
    if several := next((sorted(places) for places in folders.values() if len(places) > 1), None):
        raise DataError(f"{shown} has one split in {' and '.join(several)}, as configs do. Index one, or list them.")
    return files


def _single_file(folder: str, name: str, query: str) -> SourceFile:
    file = SourceFile(folder + query, name, _guess_split(f"{folder.rpartition('/')[2]}/{name}"))
    if _COMPRESSED_TAR.search(name):
        raise refuse_compressed(file)
    return file


def _guess_split(path: str) -> str:
    """Guess a file's split from its name, or else from a folder that has exactly the name of a split."""
    *folders, name = path.split("/")
    if (hub := _HUB_NAME.match(name)) and hub[1] != "data":
        return parse_split(hub[1])
    words = [*re.findall("[a-z]+", name.lower()), *(_SPLIT_KEY.sub("", folder.lower()) for folder in folders[::-1])]
    return next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), "")


def _assign_splits(files: list[SourceFile], split: str | None) -> list[SourceFile]:
    """Give each file a split. If the names show several, `split` chooses one, and otherwise it is the name."""
    plain = [file for file in files if file.name != MANIFEST_NAME]
    told = list(dict.fromkeys(file.split for file in plain))
    if len(told) > 1 and "" in told:
        named = next(file for file in plain if file.split)
        nameless = next(file for file in plain if not file.split)
        raise DataError(
            f"{named} is named for a split, but {nameless} is not. Give the files of each: {{'train': FILES, ...}}."
        )
    if split is None:
        return [file if file.split or file.name == MANIFEST_NAME else file._replace(split="train") for file in files]
    if len(told) > 1:
        chosen = choose_split(split, told, "The source")
        files = [file for file in files if file.split in (chosen, "")]
    return [file._replace(split=parse_split(split)) for file in files]


def _natural_key(name: str) -> list[Any]:
    """Return a sort key by which shard-2 comes before shard-10."""
    return [int(part) if number % 2 else part for number, part in enumerate(re.split(r"(\d+)", name))]
