"""The one way in which a shard folder changes: claim splits, run tasks, join their shards, and commit."""

import itertools
import re
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace as copy_with
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
from datasets import Features
from msgspec.structs import replace
from tqdm.auto import tqdm

from hfvision.data.metainfo import Metainfo
from hfvision.errors import DataError, Tally
from hfvision.formats.common.splits import in_order
from hfvision.parallel import Backend, parallel_map
from hfvision.shards.card import (
    CardFeatures,
    card_columns,
    indexed_columns,
    merge_columns,
    render_card,
    with_class_labels,
)
from hfvision.shards.index import Index, target_parts
from hfvision.shards.manifest import (
    Format,
    ImageCodec,
    Manifest,
    Origin,
    Shard,
    Skipped,
    Source,
    Split,
    StoredCodec,
    lowest_format_version,
    with_origins,
)
from hfvision.shards.schema import SOURCE_SIZE
from hfvision.targets.class_maps import with_more_ids
from hfvision.writer import reconcile
from hfvision.writer.destinations import REQUESTS_AT_ONCE, Destination
from hfvision.writer.reconcile import Amendment, amend
from hfvision.writer.tasks import Job, NewShard, Staging, Task, TaskRunner

Mode = Literal["overwrite", "append"]

WRITTEN = Origin("written")
"""The origin of rows that no build can make again."""


@contextmanager
def open_transaction(destination: Destination, seek_tables: bool = True) -> Iterator["Transaction"]:
    """Lock a folder and finish any commit that was cut short. Without `Transaction.commit` it stays as it was."""
    transaction = None
    with destination.staging(keeps_files=lambda: transaction is None or transaction.can_resume) as store:
        staging = Staging(store, seek_tables)
        transaction = Transaction(destination, staging)
        try:
            yield transaction
        finally:
            staging.stop()


class Transaction:
    """One change of a folder. Call `claim`, then `start`, `run` any number of times, and `commit`.

    Attributes:
        earlier: The folder's manifest.
        kept: That manifest with only the rows that stay, or None if none do.
        container, codec: How new shards are stored.
        skipped, remarks: What the tasks have left out and noticed so far.
    """

    def __init__(self, destination: Destination, staging: Staging) -> None:
        self.destination = destination
        self.staging = staging
        self._found = destination.manifest()
        self.earlier = self._found and with_origins(self._found)
        self.kept = self.earlier
        self.container: Format = "arrow"
        self.codec: StoredCodec = "original"
        self.can_resume = True
        self.skipped = list[Skipped]()
        self.remarks = Tally()
        self._is_on_ray = False

    @property
    def stored_splits(self) -> dict[str, Split]:
        return self.earlier.splits if self.earlier else {}

    def claim(
        self, splits: Collection[str], mode: Mode | None, can_make_again: Callable[[Split], bool], remedy: str
    ) -> None:
        """Decide which stored splits are replaced. Without a mode, refuse to drop rows that cannot be made again."""
        replaced = [name for name in self.stored_splits if name in splits and mode != "append"]
        if mode is None and (lost := [name for name in replaced if not can_make_again(self.stored_splits[name])]):
            listed = " and ".join(f"{name} ({self.stored_splits[name].rows} rows)" for name in lost)
            raise DataError(f"{self.destination} has {listed}, which this would delete and cannot make again. {remedy}")
        staying = {name: split for name, split in self.stored_splits.items() if name not in replaced}
        self.kept = replace(self.earlier, splits=staying) if self.earlier and staying else None
        files = self.kept.files() if self.kept else []
        for file, is_held in zip(files, parallel_map(self.destination.holds, files, REQUESTS_AT_ONCE), strict=True):
            if not is_held:
                fix = "Run hfvision seek-tables" if file.path.endswith(".seek") else "Put it back, or replace its split"
                raise DataError(f"{self.destination}/{file.path} is missing or cut, so nothing is added. {fix}.")

    def store_as(self, container: Format | None, codec: ImageCodec | None, like: Manifest | None) -> None:
        """Choose how new shards are stored. What is not given is as in `like`."""
        self.container = container or (like.format if like else "arrow")
        self.codec = "tiled" if (codec or (like and like.image_codec)) == "tiled" else "original"
        if self.kept and (self.container, self.codec) != (self.kept.format, self.kept.image_codec):
            raise DataError(
                f"{self.destination} has {self.kept.format} shards with the image codec {self.kept.image_codec!r}, "
                "and new ones must be alike. Leave out format and image_codec, or choose another folder."
            )

    def first_number(self, split: str) -> int:
        """Return the number that follows those of the split's shards that stay."""
        paths = (file.path for shard in self._kept_shards(split) for file in shard.own_files)
        return 1 + max((int(re.findall(r"-(\d+)\.", path)[-1]) for path in paths), default=-1)

    def start(self, resumable: Sequence[Task] | None) -> None:
        """Take the staging store over. The results of `resumable` tasks stay from and for other attempts."""
        self.destination.card()  # fails before the work if the user's edits cannot be kept
        self.can_resume = resumable is not None
        self.staging.start({task.name for task in resumable or ()})

    def run(self, job: Job, tasks: Sequence[Task], workers: int | None, backend: Backend, bar: tqdm) -> list[NewShard]:
        """Run tasks, and return the shards that they have staged."""
        counting = threading.Lock()
        new_shards = list[NewShard]()
        self._is_on_ray = backend == "ray"

        def count(rows: int) -> None:
            with counting:
                bar.update(rows)

        is_here = backend == "threads" or (backend == "processes" and workers == 1)
        runner = TaskRunner(job, copy_with(self.staging, on_rows=count if is_here else None), self._is_on_ray)
        results = parallel_map(runner, tasks, workers, backend, self.staging.stop)
        for task, result in zip(tasks, results, strict=True):
            bar.update(0 if is_here else len(task.rows))
            self.skipped += result.skipped
            self.remarks.update(result.remarks)
            for new in result.new_shards:
                is_alike = new_shards and new_shards[-1].schema == new.schema  # then one copy will do
                new_shards.append(replace(new, schema=new_shards[-1].schema) if is_alike else new)
        return new_shards

    def commit(
        self, new_shards: Sequence[NewShard], source: Source, origin: Origin, given: Mapping[str, Metainfo]
    ) -> None:
        """Put `new_shards` into the folder. `given` has each split's metainfo at its source, for the category ids."""
        kept = self.kept
        metainfo = reconcile.joint_metainfo(kept.metainfo if kept else None, new_shards)
        new_shards = self._reconcile(new_shards, metainfo)
        splits = dict(kept.splits) if kept else {}
        for name, members in _group_by_split(new_shards).items():
            shards = tuple(
                replace(new.shard, key_range=new.summary.key_range, id_range=new.summary.id_range) for new in members
            )
            if before := splits.get(name):
                shards = (replace(shards[0], begins_append=True), *shards[1:])
                splits[name] = Split((*before.shards, *shards), before.category_ids, WRITTEN)
            else:
                splits[name] = Split(shards, reconcile.split_category_ids(given[name], metainfo), origin)
        staying = [*(kept.shards() if kept else ()), *(new.shard for new in new_shards if new.is_in_place)]
        version = self.earlier.format_version if self.earlier and staying else 1
        for new in new_shards:
            is_shrunk = SOURCE_SIZE in (new.schema.features or ())
            version = max(version, lowest_format_version(metainfo, new.shard, is_shrunk))
        manifest = Manifest(
            version,
            kept.format if kept else self.container,
            kept.source if kept else source,
            metainfo,
            {name: _with_all_ids(splits[name], metainfo) for name in in_order(splits)},
            kept.image_codec if kept else self.codec,
            tuple(dict.fromkeys((*kept.skipped, *self.skipped))) if kept else tuple(self.skipped),
        )
        card = None
        if not any(shard.outside for shard in manifest.shards()):  # or stock readers would see only some
            card = render_card(manifest, self._columns(staying, new_shards, metainfo), self.destination.card())
        staged = {file.path for new in new_shards if not new.is_in_place for file in new.shard.own_files}
        self.commit_manifest(manifest, card, staged)

    def commit_manifest(self, manifest: Manifest, card: str | None, staged: set[str]) -> None:
        if self.destination.manifest() != self._found:
            raise DataError(f"Another build has changed {self.destination} meanwhile. Run this one again.")
        self.destination.commit(manifest, card, staged, self.staging.check_turn)

    def _kept_shards(self, split: str) -> tuple[Shard, ...]:
        return self.kept.splits[split].shards if self.kept and split in self.kept.splits else ()

    def _reconcile(self, new_shards: Sequence[NewShard], metainfo: Metainfo) -> list[NewShard]:
        """Amend the new shards' labels, keys and ids, so that they fit each other and the rows that stay."""
        amendments = list(self._amendments(new_shards, metainfo))
        copies_images = any(change.changes_rows and change.new.shard.outside is None for change in amendments)
        work = partial(amend, self.staging, self.container, metainfo)
        return list(parallel_map(work, amendments, None, "ray" if copies_images and self._is_on_ray else "threads"))

    def _amendments(self, new_shards: Sequence[NewShard], metainfo: Metainfo) -> Iterator[Amendment]:
        reference_name, reference = self._reference_schema(new_shards)
        for split, members in _group_by_split(new_shards).items():
            stored = reconcile.StoredRows(self._kept_shards(split), members, self.destination.index)
            all_keys = reconcile.distinct_keys(members, stored, self._index)
            numbers = itertools.count(self.first_number(split))
            for new, keys, ids in zip(members, all_keys, reconcile.distinct_ids(members, stored), strict=True):
                takes_objects = new.shard.outside and new.summary.has_no_object and "objects" in reference.names
                if not takes_objects:
                    reconcile.check_target_parts(target_parts(reference), reference_name, new.summary.target_parts, new)
                yield Amendment(
                    new,
                    f"{split}-{next(numbers):05d}" if new.shard.outside else Path(new.shard.path).stem,
                    reconcile.new_labels(new.schema.metainfo, metainfo, new),
                    keys,
                    None if np.array_equal(ids, new.summary.ids) else ids,
                    reference.field("objects").type if takes_objects else None,
                )

    def _reference_schema(self, new_shards: Sequence[NewShard]) -> tuple[object, pa.Schema]:
        """Return the name and the schema of the shard that the others must match, if possible one with objects."""
        if self.kept:
            return self.destination, self.destination.index(self.kept.shards()[0]).schema
        new = next((new for new in new_shards if not new.summary.has_no_object), new_shards[0])
        return new, self._index(new).schema

    def _index(self, new: NewShard) -> Index:
        if new.is_in_place or not new.shard.own_files:
            return self.destination.index(new.shard)
        return Index(pa.py_buffer(self.staging.store.read(new.shard.index.path)))

    def _columns(self, staying: Sequence[Shard], new_shards: Sequence[NewShard], metainfo: Metainfo) -> CardFeatures:
        """Merge the columns of the shards that stay and of the new ones, for the dataset card."""
        columns: CardFeatures = []
        if self.earlier and staying:
            indexes = map(self.destination.index, staying)
            columns = self.destination.card().columns or indexed_columns(indexes, self.earlier)
            columns = with_class_labels(columns, self.earlier.metainfo.classes, metainfo.classes)
        for new in {id(new.schema): new for new in new_shards}.values():
            if new.schema.features:
                added = card_columns(Features.from_dict(new.schema.features), self.container, new.schema.frames)
                added = with_class_labels(added, new.schema.metainfo.classes, metainfo.classes)
                try:
                    columns = merge_columns(columns, added)
                except ValueError as error:
                    raise DataError(f"The column {error}, as in {new}. Give it one type throughout.") from None
        return columns


def _group_by_split(new_shards: Sequence[NewShard]) -> dict[str, list[NewShard]]:
    splits: dict[str, list[NewShard]] = {}
    for new in new_shards:
        splits.setdefault(new.split, []).append(new)
    return splits


def _with_all_ids(split: Split, metainfo: Metainfo) -> Split:
    """Give a split that has its own category ids one for each class that has been added since."""
    return replace(split, category_ids=split.category_ids and with_more_ids(split.category_ids, len(metainfo.classes)))
