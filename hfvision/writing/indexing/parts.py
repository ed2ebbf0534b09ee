"""Shards that stay where they are, each with an index that has its own numbering of the classes."""

import hashlib
import os
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import xxhash

from hfvision.errors import ShardError, Tally
from hfvision.items.metainfo import Metainfo
from hfvision.shards.folders import LocalFolder, open_folder
from hfvision.shards.manifest import Format, Outside, Shard, Skipped, StoredFile
from hfvision.shards.outside import Folder, Holders
from hfvision.shards.split_names import choose_split
from hfvision.storage.store import Store
from hfvision.writing.attempts import Attempt
from hfvision.writing.indexing.listing import SourceFile
from hfvision.writing.indexing.scanning import Scan, Scanner
from hfvision.writing.parallel import Executor, in_order
from hfvision.writing.software import software

SCANS = "scans"
"""The folder in the store where the indexes wait, with their receipts."""

_STAMPS_AT_ONCE = 16


class Part(NamedTuple):
    """`shard.index` is the index that `read_index` gives. `name` is for messages."""

    name: str
    split: str
    container: Format
    shard: Shard
    metainfo: Metainfo
    read_index: Callable[[], bytes]
    names_unordered: bool = False


class Receipt(msgspec.Struct, frozen=True):
    scan: Scan
    index_bytes: int
    index_sha256: str


class Parts:
    """Collects the shards to index. `out` is the folder of the new manifest, if that is local."""

    def __init__(self, out: Path | None, storage_options: Mapping[str, Any]) -> None:
        self._out, self._options = out, storage_options
        self.found: list[Part] = []
        self.skipped: list[Skipped] = []
        self.remarks = Tally()

    def add_folder(self, source: SourceFile) -> None:
        """Add the shards of a folder that hfvision wrote. If it has one split, that can be renamed."""
        folder = open_folder(source.folder, self._options if source.is_remote else None)
        manifest, holders = folder.manifest(), Holders(folder)
        names = {name: name for name in manifest.splits}
        if source.split:
            names = {choose_split(None if len(names) == 1 else source.split, list(names), str(folder)): source.split}
        self.skipped += manifest.skipped
        for name, new_name in names.items():
            metainfo = manifest.split_metainfo(name)
            for shard in manifest.splits[name].shards:
                holder = holders.of(shard)
                place = self._place(str(holder), _changed(holder, shard))
                outside = shard.outside or Outside("", tiled=manifest.image_codec == "tiled")
                moved = msgspec.structs.replace(shard, outside=msgspec.structs.replace(outside, **place))
                read = partial(_checked, holders.of_index(shard), shard.index)
                self.found.append(Part(f"{holder}/{shard.path}", new_name, manifest.format, moved, metainfo, read))

    def add_scan(self, source: SourceFile, receipt: Receipt, read_index: Callable[[], bytes]) -> None:
        scan = receipt.scan
        self.skipped += scan.skipped
        self.remarks.update(scan.remarks)
        if scan.metainfo is None:
            self.remarks.add("empty", f"{source} has no samples.")
            return
        place = self._place(str(source).removesuffix(f"/{source.name}"), scan.changed)
        outside = Outside(**place, is_foreign=True, unpacked=scan.unpacked, columns=scan.columns)
        index = StoredFile("index/waiting-0.idx", receipt.index_bytes, receipt.index_sha256)
        shard = Shard(source.name, scan.file.bytes, scan.file.sha256, scan.rows, index, scan.arrays, outside)
        part = Part(str(source), source.split, source.container, shard, scan.metainfo, read_index, scan.names_unordered)
        self.found.append(part)

    def _place(self, folder: str, changed: int) -> dict[str, Any]:
        out = None if "://" in folder else self._out
        relative = os.path.relpath(Path(folder).resolve(), out.resolve()) if out else None
        return {"folder": folder, "relative": relative, "changed": changed}


def _changed(holder: Folder, shard: Shard) -> int:
    if not isinstance(holder, LocalFolder):
        return 0
    holder.map(shard)  # which checks its size
    return shard.outside.changed if shard.outside else (holder.path / shard.path).stat().st_mtime_ns


def _checked(folder: Folder, file: StoredFile) -> bytes:
    if hashlib.sha256(data := folder.map(file)).hexdigest() != file.sha256:
        raise ShardError(f"{folder}/{file.path} does not match its checksum. Copy or write the folder again.")
    return data.to_pybytes()


def scanned(
    files: Sequence[SourceFile], scanner: Scanner, attempt: Attempt, executor: Executor, workers: int | None
) -> Iterator[tuple[SourceFile, Receipt, Callable[[], bytes]]]:
    """Scan the files, in any order. An earlier attempt's result is reused if its file is unchanged."""
    store, settings = attempt.store, repr((scanner.layout, scanner.skips, software()))
    names, waiting = {}, []
    with closing(in_order(partial(_stamp, scanner.storage_options), files, "threads", _STAMPS_AT_ONCE)) as stamps:
        for file, stamp in zip(files, stamps, strict=True):
            names[file] = name = f"{SCANS}/{xxhash.xxh3_128_hexdigest(f'{file} {stamp} {settings}'.encode())}"
            if receipt := _receipt(store, name):
                yield file, receipt, partial(_stored_index, store, name)
            else:
                waiting.append(file)
    if not waiting:
        return
    if workers is None and executor == "local" and not any(file.is_remote for file in waiting):
        workers = 1  # with no download to wait for, threads only contend for the interpreter
    with closing(in_order(scanner, waiting, "ray" if executor == "ray" else "threads", workers)) as results:
        for file, (scan, index) in zip(waiting, results, strict=True):
            attempt.check_turn()
            receipt = Receipt(scan, len(index), hashlib.sha256(index).hexdigest())
            store.write(f"{names[file]}.idx", index)
            store.write(f"{names[file]}.receipt", msgspec.json.encode(receipt))
            yield file, receipt, partial(_stored_index, store, names[file])


def _stamp(options: Mapping[str, Any], file: SourceFile) -> object:
    """A value that changes with the file. It is new on each call if the server reports no modification time."""
    if not file.is_remote:
        status = Path(file.folder, file.name).stat()
        return status.st_size, status.st_mtime_ns
    with suppress(OSError):  # the download reports the error
        if (info := Store.at(file.folder, options).info(file.name)).marks:
            return info.size, info.marks
    return uuid.uuid4()


def _receipt(store: Store, name: str) -> Receipt | None:
    with suppress(msgspec.DecodeError):  # there is none, or a kill cut it off
        receipt = msgspec.json.decode(store.read(f"{name}.receipt") or b"", type=Receipt)
        return receipt if hashlib.sha256(_stored_index(store, name)).hexdigest() == receipt.index_sha256 else None
    return None


def _stored_index(store: Store, name: str) -> bytes:
    return store.read(f"{name}.idx") or b""
