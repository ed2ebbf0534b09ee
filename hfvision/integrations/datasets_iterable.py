"""Tiles and transforms inside a `datasets.IterableDataset`."""

import copy
import functools
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Self

import datasets
from datasets.iterable_dataset import CyclingMultiSourcesExamplesIterable, RepeatExamplesIterable, _BaseExamplesIterable

from hfvision.codecs.encoded import Encoded, checksum
from hfvision.errors import DataError
from hfvision.integrations.datasets_features import columns_of, declare, feature_of, from_arrow, match_classes, to_arrow
from hfvision.integrations.sample_pipeline import (
    ADD_COLUMNS_FIRST,
    FIRST_ROWS,
    Draw,
    Draws,
    HostPipeline,
    Skips,
    first_rows,
    mapped_row,
    worker_info,
)
from hfvision.shards.schema import Row
from hfvision.shards.seek_file import SeekFiles
from hfvision.storage.urls import local_path
from hfvision.streams.sources.dataset_reader import HostRows
from hfvision.transforms.history import stored_item
from hfvision.utils import key_of

_KEYS_KEPT = 100_000
_REPEATING = (RepeatExamplesIterable, CyclingMultiSourcesExamplesIterable)


def map_iterable(
    dataset: datasets.IterableDataset, rows: HostRows, pipeline: HostPipeline, skips: Skips
) -> datasets.IterableDataset:
    """Apply the pipeline lazily. The first rows are made at once, to declare the features."""
    source = (dataset.decode(False) if dataset.features else dataset).with_format(None)
    files = _local_files(dataset._ex_iterable)
    expand = _Expand(rows, pipeline, Skips(False), SeekFiles(files) if files else None)
    first = first_rows(partial(expand, values, _Reading(Draw())) for values in _source_rows(source))
    info = declare(first, pipeline.metainfo(rows.metainfo), dataset.features or {})
    return expand_iterable(source, replace(expand, skips=skips), info, Draws())


def expand_iterable(
    source: datasets.IterableDataset, expand: "Callable[[Row, _Reading], list[Row]]", info: Any, draws: Draws
) -> datasets.IterableDataset:
    """Make the dataset of the rows that `expand` gives for each row of the source."""
    # A map brings any source to Python values.
    rows = _Expanded(source.map()._ex_iterable, expand, info.features, draws)
    return datasets.IterableDataset(
        rows, info, source.split, distributed=source._distributed, token_per_repo_id=source._token_per_repo_id
    )


def _source_rows(source: Any) -> Iterator[Any]:
    """Yield a source's rows. An image that one of its own steps fails to decode ends it, and so cannot be skipped."""
    try:
        yield from source
    except OSError as error:
        if not any("decode_example" in frame.name for frame in traceback.extract_tb(error.__traceback__)):
            raise
        raise DataError(
            f"A step of the source could not decode an image: {error}. Call decode(False) on the source before its "
            "other steps, so that map_dataset decodes the images, and can name or skip a bad one."
        ) from error


class _Reading:
    """The seeds of one pass. Rows have no positions here, so a seed comes from the key and its recent repeats.

    Where the source itself repeats its rows, the row's number in the pass takes the place of that count.
    """

    def __init__(self, draw: Draw, source_repeats: bool = False) -> None:
        self.draw = draw
        self.number = 0
        self._source_repeats = source_repeats
        self._seen = Counter[int]()

    def sample_seed(self, key: str) -> int:
        number = checksum(key.encode())
        if self._source_repeats:
            return key_of(self.draw.seed, number, self.number)
        if len(self._seen) == _KEYS_KEPT:
            self._seen.clear()
        self._seen[number] += 1
        return key_of(self.draw.seed, number, self._seen[number])


@dataclass(frozen=True)
class _Expand:
    """Turns one source row into its tiled and transformed rows."""

    rows: HostRows
    pipeline: HostPipeline
    skips: Skips
    seek_tables: SeekFiles | None

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __call__(self, values: Row, reading: _Reading) -> list[Row]:
        with self.skips.catching():
            row = self.rows.row(values, f"row {reading.number} of this pass")
            if self.seek_tables is not None and isinstance(image := row["image"], Encoded):
                xxh3 = checksum(image.data.data)
                row["image"] = replace(image, xxh3=xxh3, is_checked=True, seek_tables=self.seek_tables)
            item = stored_item(row, self.rows.metainfo)
            return list(map(mapped_row, self.pipeline.items(item, reading.sample_seed(item.key), reading.draw.epoch)))
        return []


class _Expanded(_BaseExamplesIterable):
    """Gives any number of rows for each row of its source, and can resume between them.

    Its rows already have their features' types, so `datasets` does not encode them again.
    """

    def __init__(self, ex_iterable: _BaseExamplesIterable, expand: Any, features: Any, draws: Draws) -> None:
        super().__init__()
        self.ex_iterable = ex_iterable
        self.draws = draws
        self.rounds = Counter[tuple[Any, ...]]()  # how often each share of the shards has been begun
        self.twin = 0  # how often the same dataset comes before it in a join
        self._expand = expand
        self._features = features
        self._share: tuple[Any, ...] = ()
        self._state_dict: Any = None

    is_typed = True

    @property
    def features(self) -> Any:
        return self._features

    @property
    def num_shards(self) -> int:
        return self.ex_iterable.num_shards

    def _init_state_dict(self) -> dict[str, Any]:
        self.ex_iterable._init_state_dict()
        self._state_dict = {"source": None, "taken": 0, "given": 0, "round": None, "draw": None}
        return self._state_dict

    def __iter__(self) -> Iterator[tuple[Any, Row]]:
        state = self._state_dict or self._init_state_dict()
        if state["source"] is None:
            worker = worker_info()
            # A new worker has not counted the earlier passes, but the DataLoader gives each pass another seed.
            draw = self.draws.draw(worker.seed - worker.id if worker else 0)
            state["round"] = self.rounds[self._share]
            state["draw"] = tuple(draw.again(state["round"]).again(self.twin << 32))
            state["source"] = self.ex_iterable.state_dict()
        else:
            self.ex_iterable.load_state_dict(state["source"])
        self.rounds[self._share] = state["round"] + 1
        reading = _Reading(Draw(*state["draw"]), any(isinstance(step, _REPEATING) for step in _steps(self.ex_iterable)))
        missing = dict.fromkeys(self._features)
        for reading.number, (key, values) in enumerate(_source_rows(self.ex_iterable), state["taken"]):
            for row in self._expand(values, reading)[state["given"] :]:
                state["given"] += 1
                yield key, missing | row
            state |= {"source": self.ex_iterable.state_dict(), "taken": reading.number + 1, "given": 0}

    def _over(self, ex_iterable: _BaseExamplesIterable, *share: Any) -> Self:
        result = copy.copy(self)
        result.ex_iterable, result._share, result._state_dict = ex_iterable, self._share + share, None
        return result

    def shuffle_data_sources(self, *args: Any, **kwargs: Any) -> Self:
        return self._over(self.ex_iterable.shuffle_data_sources(*args, **kwargs))

    def shard_data_sources(self, num_shards: int, index: int, contiguous: bool = True) -> Self:
        return self._over(self.ex_iterable.shard_data_sources(num_shards, index, contiguous), num_shards, index)

    def reshard_data_sources(self) -> Self:
        return self._over(self.ex_iterable.reshard_data_sources())


class _InArrow(_Expanded):
    """Gives rows as tables with their features' types. `datasets` would guess the types anew for each row."""

    is_typed = False

    @property
    def features(self) -> None:
        return None

    def iter_arrow(self) -> Iterator[tuple[Any, Any]]:
        return ((key, to_arrow([row], self._features)) for key, row in self)

    _iter_arrow = iter_arrow


def _steps(step: Any) -> Iterator[Any]:
    """Yield a step of an IterableDataset, and all those that it reads from."""
    yield step
    for inner in [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", []):
        yield from _steps(inner)


def _mapped_steps(last: Any) -> list[_Expanded]:
    return [step for step in _steps(last) if isinstance(step, _Expanded)]


def _local_files(last: Any) -> list[Path]:
    """Return the files on this machine that the steps read, as far as they tell."""
    arguments = (getattr(step, "kwargs", {}) for step in _steps(last))
    listed = (given.get(name) for given in arguments for name in ("files", "tar_paths"))
    names = (name for names in listed if isinstance(names, list) for name in names if isinstance(name, str))
    return [path for path in map(local_path, names) if path]


def _has_mapped_step(dataset: Any) -> bool:
    return isinstance(dataset, datasets.IterableDataset) and bool(_mapped_steps(dataset._ex_iterable))


def _with_derived_draws(step: Any) -> Any:
    """Copy the steps down to the mapped ones, which get draws that can be pinned apart."""
    if not _mapped_steps(step):
        return step
    step = copy.copy(step)
    if hasattr(step, "ex_iterable"):
        step.ex_iterable = _with_derived_draws(step.ex_iterable)
    else:
        step.ex_iterables = list(map(_with_derived_draws, step.ex_iterables))
    if isinstance(step, _Expanded):
        step.draws = Draws(step.draws)
    return step


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Have a function of `datasets` called through a wrapper, which gets it as its first argument."""
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))


def _set_epoch(original: Any, dataset: datasets.IterableDataset, epoch: int) -> None:
    """Pin the draws. `datasets` does not tell its steps of epoch 0."""
    original(dataset, epoch)
    for step in _mapped_steps(dataset._ex_iterable):
        step.draws.pin(epoch)


def _begin_pass(original: Any, dataset: datasets.IterableDataset, *args: Any, **kwargs: Any) -> Any:
    """Count the repeats of a pinned dataset from 0 again, and have a dataset that is joined twice draw apart."""
    if not hasattr(dataset, "_state_dict"):  # its constructor is calling
        dataset._ex_iterable = _with_derived_draws(dataset._ex_iterable)
    twins = Counter[Draws]()
    for step in _mapped_steps(dataset._ex_iterable):
        step.twin = twins[step.draws.root]
        twins[step.draws.root] += 1
        if step.draws.pinned_epoch is not None:
            step.rounds = Counter()
    return original(dataset, *args, **kwargs)


def _first_pass(dataset: datasets.IterableDataset) -> datasets.IterableDataset:
    """Return a copy that draws as the first pass does, and that counts as no pass of the dataset."""
    dataset = copy.deepcopy(dataset)
    for step in _mapped_steps(dataset._ex_iterable):
        step.rounds.clear()
    return dataset


def _read_column(original: Any, column: Any) -> Any:
    """Read a column with the draws of every other column."""
    return original(
        type(column)(_first_pass(column.source), column.column_name) if _has_mapped_step(column.source) else column
    )


def _resolve_features(original: Any, dataset: datasets.IterableDataset) -> datasets.IterableDataset:
    """Find the features after a further `map`. `datasets` would fail on the pixels, and lose the class names."""
    if dataset.features is not None or not (steps := _mapped_steps(dataset._ex_iterable)):
        return original(dataset)
    columns = columns_of(list(islice(_first_pass(dataset).with_format(None), FIRST_ROWS)))
    result = copy.copy(dataset)
    result._info = dataset.info.copy()
    result._info.features = datasets.Features(
        {name: feature_of(values, steps[0]._features.get(name)) for name, values in columns.items()}
    )
    return result


def _cast(original: Any, dataset: datasets.IterableDataset, *args: Any, **kwargs: Any) -> datasets.IterableDataset:
    """Convert the values too. `datasets` only declares the new features for rows that have types."""
    result = original(dataset, *args, **kwargs)
    if not _has_mapped_step(dataset):
        return result
    cast = dataset.with_format(None).map(partial(_converted, result.features), features=result.features)
    return cast.with_format(dataset._formatting and dataset._formatting.format_type)


def _with_format(
    original: Any, dataset: datasets.IterableDataset, *args: Any, **kwargs: Any
) -> datasets.IterableDataset:
    """Have the formats of tables, through which the writers read, keep the features."""
    result = original(dataset, *args, **kwargs)
    if _has_mapped_step(result) and result._formatting.is_table and not result._ex_iterable.iter_arrow:
        result._info = dataset._resolve_features().info.copy()
        result._ex_iterable = _InArrow(result._ex_iterable, partial(_one_row, dict), result.features, Draws())
    return result


def _converted(features: datasets.Features, row: Row) -> Row:
    return from_arrow(to_arrow([row], features), features)[0]


def _join(original: Any, parts: list[Any], *args: Any, **kwargs: Any) -> Any:
    """Join datasets with their classes matched by name."""
    mapped = list(filter(_has_mapped_step, parts))
    if kwargs.get("axis") and mapped:
        if len(mapped) > 1:
            raise ValueError("Two mapped datasets draw apart, so their columns would not fit. Keep them in one.")
        _refuse_added_columns(mapped[0])
    if kwargs.get("axis") or not mapped:
        return original(parts, *args, **kwargs)
    parts = [part._resolve_features() for part in parts]
    if not (matched := match_classes([part.info for part in parts])):
        return original(parts, *args, **kwargs)
    description, steps = matched
    relabelled = []
    for part, step in zip(parts, steps, strict=True):
        info = datasets.DatasetInfo(description, features=step.features)
        rows = expand_iterable(part.with_format(None), partial(_one_row, step), info, Draws())
        relabelled.append(rows.with_format(part._formatting and part._formatting.format_type))
    return original(relabelled, *args, **kwargs)


def _refuse_added_columns(dataset: datasets.IterableDataset) -> None:
    """Refuse values that go by the rows' numbers, where those are not the source's."""
    for step in _mapped_steps(dataset._ex_iterable):
        if isinstance(expand := step._expand, _Expand) and (expand.skips.is_allowed or expand.pipeline.tiles):
            raise ValueError(ADD_COLUMNS_FIRST)


def _add_column(original: Any, dataset: datasets.IterableDataset, *args: Any, **kwargs: Any) -> Any:
    _refuse_added_columns(dataset)
    return original(dataset, *args, **kwargs)


def _one_row(change: Callable[[Row], Row], row: Row, reading: _Reading) -> list[Row]:
    return [change(row)]


# Derived datasets are plain ones, so a subclass would not do. Other datasets pass through these unchanged.
_wrap(datasets.IterableDataset, "set_epoch", _set_epoch)
_wrap(datasets.IterableDataset, "_prepare_ex_iterable_for_iteration", _begin_pass)
_wrap(datasets.IterableDataset, "_resolve_features", _resolve_features)
_wrap(datasets.IterableDataset, "with_format", _with_format)
_wrap(datasets.IterableDataset, "add_column", _add_column)
_wrap(datasets.IterableDataset, "cast", _cast)
_wrap(datasets.IterableDataset, "cast_column", _cast)
_wrap(datasets.iterable_dataset.IterableColumn, "__iter__", _read_column)
_wrap(datasets.combine, "_interleave_iterable_datasets", _join)
_wrap(datasets.combine, "_concatenate_iterable_datasets", _join)
