"""Tiles and transforms inside a `datasets.IterableDataset`."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import datasets
from datasets.iterable_dataset import _BaseExamplesIterable

from hfvision.codecs.encoded import checksum
from hfvision.integrations.sample_pipeline import HostPipeline, worker_info
from hfvision.shards.schema import describe
from hfvision.streams.sources.dataset_reader import HostRows
from hfvision.targets.registry import to_row
from hfvision.transforms.history import stored_item
from hfvision.utils import key_of

_SAMPLE = "hfvision_sample"
_KEYS_KEPT = 100_000


def map_iterable(dataset: datasets.IterableDataset, rows: HostRows, pipeline: HostPipeline) -> datasets.IterableDataset:
    """Apply the pipeline lazily. The result declares no features, or `datasets` would encode each image again."""
    source = (dataset.decode(False) if dataset.features else dataset).with_format(None)
    with_passes = datasets.IterableDataset(
        _WithPass(source.map()._ex_iterable),  # a map brings any source to Python values
        datasets.DatasetInfo(description=describe(pipeline.metainfo(rows.metainfo))),
        dataset.split,
        distributed=source._distributed,
        token_per_repo_id=source._token_per_repo_id,
    )
    # A batched map may give several rows for one, and can resume between them.
    return with_passes.map(_Expand(rows, pipeline), batched=True, batch_size=1, remove_columns=_SAMPLE)


class _Pass:
    """The seeds of one pass. Rows have no positions here, so a seed comes from the key and its recent repeats."""

    def __init__(self, epoch: int) -> None:
        self.epoch = epoch
        self._seen = Counter[int]()

    def sample_seed(self, key: str) -> int:
        if len(self._seen) == _KEYS_KEPT:
            self._seen.clear()
        number = checksum(key.encode())
        self._seen[number] += 1
        return key_of(self.epoch, number, self._seen[number])


@dataclass(frozen=True)
class _Expand:
    """The batched function that turns one source row into its tiled and transformed rows."""

    rows: HostRows
    pipeline: HostPipeline

    def __call__(self, batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
        ((values, number, this_pass),) = batch[_SAMPLE]
        item = stored_item(self.rows.row(values, f"row {number} of this pass"), self.rows.metainfo)
        parts = self.pipeline.items(item, this_pass.sample_seed(item.key), this_pass.epoch)
        rows = list(map(to_row, parts))
        return {name: [row[name] for row in rows] for name in rows[0]} if rows else {"key": []}


class _WithPass(_BaseExamplesIterable):
    """An iterable that hands each row on with its `_Pass`, since `datasets` tells a mapped function no epoch.

    It does shift the generators of all its steps: by the epoch, and in a worker again by that worker's id.
    """

    def __init__(self, ex_iterable: _BaseExamplesIterable, shift: int = 0) -> None:
        super().__init__()
        self.ex_iterable = ex_iterable
        self._shift = shift

    def __iter__(self) -> Iterator[tuple[Any, dict[str, Any]]]:
        worker = worker_info()
        this_pass = _Pass(self._shift - (worker.id if worker else 0))
        for number, (key, values) in enumerate(self.ex_iterable):
            yield key, {_SAMPLE: (values, number, this_pass)}

    def shift_rngs(self, value: int) -> "_WithPass":
        return _WithPass(self.ex_iterable, self._shift + value)

    def shuffle_data_sources(self, *args: Any, **kwargs: Any) -> "_WithPass":
        return _WithPass(self.ex_iterable.shuffle_data_sources(*args, **kwargs), self._shift)

    def shard_data_sources(self, *args: Any, **kwargs: Any) -> "_WithPass":
        return _WithPass(self.ex_iterable.shard_data_sources(*args, **kwargs), self._shift)

    def reshard_data_sources(self) -> "_WithPass":
        return _WithPass(self.ex_iterable.reshard_data_sources(), self._shift)

    @property
    def num_shards(self) -> int:
        return self.ex_iterable.num_shards

    def _init_state_dict(self) -> Any:
        self._state_dict = self.ex_iterable._init_state_dict()
        return self._state_dict
