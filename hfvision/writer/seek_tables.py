"""Adds seek tables to the shards of a folder that lack them."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from tqdm.auto import tqdm

from hfvision.errors import DataError, Tally
from hfvision.parallel import parallel_map
from hfvision.shards.manifest import Shard
from hfvision.shards.seek_file import make_seek_file, read_seek_file
from hfvision.writer.destinations import open_destination
from hfvision.writer.tasks import choose_workers
from hfvision.writer.transaction import Transaction, open_transaction


def add_seek_tables(
    folder: str | os.PathLike[str], workers: int | None, storage_options: Mapping[str, Any], progress: bool
) -> int:
    """Add the tables, and return the number of shards that got some. No shard, index or card changes."""
    workers, _ = choose_workers(workers, "local")
    destination = open_destination(folder, storage_options, has_shards=False)
    with open_transaction(destination) as transaction:
        if (manifest := transaction.earlier) is None:
            raise DataError(f"{destination} holds no finished build. Name a folder of shards.")
        transaction.start(resumable=None)
        shards = [shard for shard in manifest.shards() if not shard.is_own_index]
        remarks = Tally()
        results = parallel_map(partial(_with_tables, transaction, remarks), shards, workers)
        pairs = zip(shards, tqdm(results, total=len(shards), disable=not progress), strict=True)
        new = {shard: changed for shard, changed in pairs if changed is not shard}
        splits = {
            name: replace(split, shards=tuple(new.get(shard, shard) for shard in split.shards))
            for name, split in manifest.splits.items()
        }
        if staged := {shard.seek_tables.path for shard in new.values() if shard.seek_tables}:
            transaction.commit_manifest(replace(manifest, splits=splits), None, staged)
    remarks.warn(listed_by=None)
    return len(staged)


def _with_tables(transaction: Transaction, remarks: Tally, shard: Shard) -> Shard:
    """Stage the seek tables of a shard whose own are missing or damaged, and return its new entry."""
    locator = transaction.destination.locator()
    if read_seek_file(shard, locator.of_index(shard)):
        return shard
    data = make_seek_file(shard, locator, remarks)
    return replace(shard, seek_tables=transaction.staging.add_seek_file(Path(shard.index.path).stem, data))
