"""A `datasets.Dataset` over a table that makes its rows on demand."""

import copy
import functools
import inspect
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol, Self

import datasets
import numpy as np
import pyarrow as pa
from datasets import Features
from datasets.features.features import _align_features, _check_if_features_can_be_aligned
from datasets.fingerprint import generate_random_fingerprint
from datasets.formatting import format_table, get_formatter
from datasets.table import InMemoryTable, Table

from hfvision.data.item import Item
from hfvision.integrations.datasets_features import (
    Pixels,
    columns_of,
    declare,
    feature_of,
    from_arrow,
    match_classes,
    to_arrow,
)
from hfvision.integrations.sample_pipeline import FIRST_ROWS, Draw, Draws, HostPipeline, Skips, first_rows, mapped_row
from hfvision.shards.schema import Row
from hfvision.streams.seeded_dataset import dataloader_seed
from hfvision.streams.stream import Stream
from hfvision.transforms.base import Context, sample_rng

_ROWS_AT_ONCE = 32
_TABLE_FORMATS = ("arrow", "pandas", "polars")

Change = Callable[[list[Row], list[int]], list[Row]]
"""Makes rows of rows, given the places that they had when the change was asked for."""


class Rows(Protocol):
    def __len__(self) -> int: ...

    def read(self, numbers: np.ndarray, draw: Draw) -> list[Row]: ...

    def take(self, numbers: np.ndarray) -> "Rows": ...


@dataclass(frozen=True)
class Samples:
    """The transformed samples at some positions of a stream. Partners and stand-ins come from these alone."""

    items: Stream
    run: HostPipeline
    skips: Skips
    positions: np.ndarray
    columns: frozenset[str] | None = None

    def __len__(self) -> int:
        return len(self.positions)

    @functools.cached_property
    def _sorted(self) -> np.ndarray:
        return np.unique(self.positions)

    def read(self, numbers: np.ndarray, draw: Draw) -> list[Row]:
        return [self.make(position, draw, self._row) for position in self.positions[numbers].tolist()]

    def take(self, numbers: np.ndarray) -> Self:
        return replace(self, positions=self.positions[numbers])

    def make(self, position: int, draw: Draw, finish: Callable[[Item[Any]], Any]) -> Any:
        """Transform and finish a sample. If it is bad and may be skipped, another one stands in."""
        rng = sample_rng(self.run.seed, draw.seed, position)
        while True:
            with self.skips.catching():
                context = Context(rng, draw.epoch)
                if self.run.mixes:
                    context = context._with_partners(partial(self._partner, position, rng))
                return finish(self.run.apply(self.items[position], context))
            position = self._another(position, rng)

    def checked(self, item: Item[Any]) -> Item[Any]:
        """Return the item, after decoding it if a bad one is to be skipped."""
        if self.skips.is_allowed:
            mapped_row(item)
        return item

    def _row(self, item: Item[Any]) -> Row:
        row = mapped_row(item)
        if self.columns is not None and (new := row.keys() - self.columns):
            raise ValueError(
                f"The sample {item.key!r} has {min(new)!r}, which is no column of the mapped dataset, since its first "
                "rows lack it. Have the pipeline give it to every sample."
            )
        return row

    def _partner(self, position: int, rng: np.random.Generator) -> Item[Any]:
        return self.items[self._another(position, rng)]

    def _another(self, position: int, rng: np.random.Generator) -> int:
        place = int(self._sorted.searchsorted(position)) + int(rng.integers(1, max(len(self._sorted), 2)))
        return int(self._sorted[place % len(self._sorted)])


@dataclass(frozen=True)
class _Stored:
    """The rows of a plain dataset, decoded by the features of the dataset that it has joined."""

    dataset: datasets.Dataset
    features: Features

    def __len__(self) -> int:
        return len(self.dataset)

    def read(self, numbers: np.ndarray, draw: Draw) -> list[Row]:
        return from_arrow(self.dataset[numbers.tolist()], self.features)

    def take(self, numbers: np.ndarray) -> Self:
        return replace(self, dataset=self.dataset.select(numbers))


@dataclass(frozen=True)
class _Changed:
    rows: Rows
    change: Change
    places: np.ndarray

    def __len__(self) -> int:
        return len(self.places)

    def read(self, numbers: np.ndarray, draw: Draw) -> list[Row]:
        return self.change(self.rows.read(numbers, draw), self.places[numbers].tolist())

    def take(self, numbers: np.ndarray) -> Self:
        return replace(self, rows=self.rows.take(numbers), places=self.places[numbers])


@dataclass(frozen=True)
class _Joined:
    """Row i is row `places[i]` of part `owners[i]`. `repeats` tells how often each part has come before."""

    parts: list[Rows]
    repeats: list[int]
    owners: np.ndarray
    places: np.ndarray

    def __len__(self) -> int:
        return len(self.owners)

    def read(self, numbers: np.ndarray, draw: Draw) -> list[Row]:
        pairs = zip(self.owners[numbers].tolist(), self.places[numbers], strict=True)
        return [self.parts[part].read(place[None], draw.again(self.repeats[part]))[0] for part, place in pairs]

    def take(self, numbers: np.ndarray) -> Self:
        owners, places, parts = self.owners[numbers], self.places[numbers], []
        for number, part in enumerate(self.parts):
            is_own = owners == number
            parts.append(part.take(places[is_own]))
            places[is_own] = np.arange(is_own.sum())
        return replace(self, parts=parts, owners=owners, places=places)


def _pick(names: Mapping[str, str], rows: list[Row], places: list[int]) -> list[Row]:
    return [{new: row.get(old) for old, new in names.items()} for row in rows]


def _each(function: Callable[[Row], Row], rows: list[Row], places: list[int]) -> list[Row]:
    return list(map(function, rows))


def _beside(other: Rows, draw: Draw, rows: list[Row], places: list[int]) -> list[Row]:
    return [row | more for row, more in zip(rows, other.read(np.array(places), draw), strict=True)]


def _changed(rows: Rows, change: Change) -> Rows:
    return _Changed(rows, change, np.arange(len(rows)))


@dataclass(eq=False, repr=False)
class RowTable(Table):
    """A table that makes the rows that are asked for. What `datasets` does with a table, it does with these."""

    rows: Rows
    features: Features
    draws: Draws
    draw: Draw | None = None  # of the pass that reads it

    def __deepcopy__(self, memo: Any) -> Self:
        return copy.copy(self)

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"RowTable({len(self)} rows of {', '.join(self.features)})"

    def current_draw(self) -> Draw:
        return self.draw or self.draws.draw(0 if self.draws.is_pinned else dataloader_seed(__name__) or 0)

    def read(self, numbers: Any) -> list[Row]:
        return self.rows.read(np.asarray(numbers, np.int64), self.current_draw())

    def fast_gather(self, indices: Any) -> pa.Table:
        starts = range(0, len(indices), _ROWS_AT_ONCE)
        tables = [to_arrow(self.read(indices[start : start + _ROWS_AT_ONCE]), self.features) for start in starts]
        return pa.concat_tables(tables) if tables else self.schema.empty_table()

    def fast_slice(self, offset: int = 0, length: int | None = None) -> pa.Table:
        return self.fast_gather(range(len(self))[offset:][:length])

    def to_reader(self, max_chunksize: int | None = None) -> Iterator[pa.RecordBatch]:
        size = max_chunksize or _ROWS_AT_ONCE
        for start in range(0, len(self), size):
            yield from self.fast_slice(start, size).to_batches()

    @property
    def table(self) -> pa.Table:
        return self.fast_slice()

    @property
    def schema(self) -> pa.Schema:
        return self.features.arrow_schema

    @property
    def column_names(self) -> list[str]:
        return list(self.features)

    @property
    def num_columns(self) -> int:
        return len(self.features)

    @property
    def num_rows(self) -> int:
        return len(self)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.num_columns

    @property
    def nbytes(self) -> int:
        first = self.fast_slice(0, FIRST_ROWS)
        return first.nbytes * len(self) // max(len(first), 1)

    def column(self, name: Any) -> pa.ChunkedArray:
        return self.select([name if isinstance(name, str) else self.column_names[name]]).table.column(0)

    def replace_schema_metadata(self, metadata: Any) -> Self:
        return self

    def _picked(self, names: dict[str, str]) -> Self:
        features = Features({new: self.features[old] for old, new in names.items()})
        return replace(self, rows=_changed(self.rows, partial(_pick, names)), features=features)

    def select(self, names: Sequence[str]) -> Self:
        return self._picked({name: name for name in names})

    def drop(self, names: Sequence[str]) -> Self:
        return self.select([name for name in self.features if name not in names])

    def rename_columns(self, names: Sequence[str]) -> Self:
        return self._picked(dict(zip(self.features, names, strict=True)))

    def flatten(self) -> Self:
        nested = [name for name, feature in self.features.items() if isinstance(feature, dict)]
        features = self.features.flatten(max_depth=2)
        return replace(self, rows=_changed(self.rows, partial(_each, partial(_flatten, nested))), features=features)


def _flatten(nested: list[str], row: Row) -> Row:
    inner = {f"{name}.{part}": value for name in nested for part, value in (row.get(name) or {}).items()}
    return {name: value for name, value in row.items() if name not in nested} | inner


@dataclass(frozen=True)
class _Call:
    """A function that was given to `map` or `filter`, with the arguments that say how it is called."""

    dataset: "MappedDataset"
    options: dict[str, Any]
    features: Features = field(default_factory=Features)  # those that the results are cast to

    def results(self, rows: list[Row], places: list[int]) -> list[Any]:
        """Call the function, and return its result for each row."""
        if not self.options["batched"]:
            return [self._call([row], place) for row, place in zip(rows, places, strict=True)]
        result = self._call(rows, places)
        if result is None:
            return [None] * len(rows)
        columns = result.values() if isinstance(result, Mapping) else [result]
        if any(len(column) != len(rows) for column in columns):
            raise ValueError(
                "A mapped Dataset makes each row anew when it is read, so a function cannot change the number of rows. "
                "Call to_iterable_dataset() first."
            )
        if isinstance(result, Mapping):
            return [{name: column[number] for name, column in result.items()} for number in range(len(rows))]
        return result.to_pylist() if hasattr(result, "to_pylist") else list(result)

    def _call(self, rows: list[Row], places: int | list[int]) -> Any:
        options = self.options
        given, names = self.dataset._formatted(rows, isinstance(places, int)), _names(options["input_columns"])
        arguments = [given[name] for name in names] if names else [given]
        arguments += [places] * options["with_indices"] + [None] * options["with_rank"]
        result = options["function"](*arguments, **options["fn_kwargs"] or {})
        if inspect.iscoroutine(result):
            result.close()
            raise TypeError("A mapped Dataset takes no async function. Call to_iterable_dataset() first.")
        if hasattr(result, "columns"):  # a table, which replaces the rows
            table = result if isinstance(result, pa.Table) else pa.table(result)
            features = (
                Features.from_arrow_schema(table.schema) | self.dataset.features | (options.get("features") or {})
            )
            made = from_arrow(table, Features(features))
            return made[0] if isinstance(places, int) else columns_of(made)
        return result

    def map(self, rows: list[Row], places: list[int]) -> list[Row]:
        return self.merge(rows, self.results(rows, places))

    def merge(self, rows: list[Row], results: list[Any]) -> list[Row]:
        removed = _names(self.options["remove_columns"])
        replaces = self.dataset._format_type in _TABLE_FORMATS and not self.options["input_columns"]
        kept = [{name: row[name] for name in row if name not in removed and not replaces} for row in rows]
        rows = [row | dict(result or {}) for row, result in zip(kept, results, strict=True)]
        if self.features:
            cast = from_arrow(to_arrow(rows, self.features), self.features)
            rows = [row | values for row, values in zip(rows, cast, strict=True)]
        return rows

    def filter(self, seen: Draw, rows: list[Row], places: list[int]) -> list[Row]:
        """Keep the condition true in each pass: a draw that fails it gives way to the draw that passed it."""
        found = zip(rows, places, self.results(rows, places), strict=True)
        before = self.dataset.data.rows
        return [row if passes else before.read(np.array([place]), seen)[0] for row, place, passes in found]


def _names(columns: str | Sequence[str] | None) -> list[str]:
    return [columns] if isinstance(columns, str) else list(columns or ())


def _arguments(method: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    bound = inspect.signature(method).bind(*args, **kwargs)
    bound.apply_defaults()
    return {name: value for name, value in bound.arguments.items() if name != "self"}


class MappedDataset(datasets.Dataset):
    """A Dataset over a `RowTable`. It overrides only the methods that would store one draw, and the reading of rows."""

    @classmethod
    def of(cls, table: RowTable, description: str, split: Any = None) -> Self:
        info = datasets.DatasetInfo(description=description, features=table.features)
        return cls(table, info, split, fingerprint=generate_random_fingerprint())

    def set_epoch(self, epoch: int) -> None:
        """Pin the draws of the transforms to those of an epoch."""
        self.data.draws.pin(epoch)

    def _with(self, **changes: Any) -> Self:
        result = self.of(replace(self.data, **changes), self.info.description, self.split)
        result._format_type, result._format_kwargs = self._format_type, self._format_kwargs
        if self._format_columns is not None:
            hidden = set(self.column_names) - set(self._format_columns)
            result._format_columns = [name for name in result.column_names if name not in hidden]
        result._output_all_columns = self._output_all_columns
        return result

    def _formatted(self, rows: list[Row], is_one: bool) -> Any:
        """Format rows. Only tables, and a choice of columns, go through Arrow."""
        features = self.data.features  # `self.features` is a deep copy, which takes longer than a sample
        formatter = get_formatter(self._format_type, features=features, **self._format_kwargs)
        if self._format_type in _TABLE_FORMATS or self._format_columns is not None:
            table, key = to_arrow(rows, features), 0 if is_one else range(len(rows))
            return format_table(table, key, formatter, self._format_columns, self._output_all_columns)
        if self._format_type == "custom":
            batch = formatter.transform(columns_of(rows, features))
            return {name: values[0] for name, values in batch.items()} if is_one else batch
        values = {name: rows[0].get(name) for name in features} if is_one else columns_of(rows, features)
        if self._format_type is None:
            return values
        tensors = formatter.recursive_tensorize(values)
        return tensors if is_one else {name: formatter._consolidate(column) for name, column in tensors.items()}

    def _getitem(self, key: Any, **options: Any) -> Any:
        if options or isinstance(key, str | bool):
            return super()._getitem(key, **options)
        numbers = range(len(self))
        if isinstance(key, slice):
            return self._formatted(self.data.read(numbers[key]), is_one=False)
        is_one = not np.iterable(key)
        chosen = [numbers[operator.index(number)] for number in ([key] if is_one else key)]
        return self._formatted(self.data.read(chosen), is_one)

    def __getitems__(self, keys: list[int]) -> list[Any]:
        if self._format_type == "custom":
            return super().__getitems__(keys)
        return [self._formatted([row], is_one=True) for row in self.data.read(keys)]

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):  # reading a column is no pass, so that two columns fit each other
            return datasets.Dataset.__getitem__(self._with(draw=self.data.current_draw()), key)
        return self._getitem(key)

    def _next_pass(self) -> Self:
        table = self.data
        is_no_pass = table.draw or self._format_type == "arrow"  # as the writers read it
        return self._with(draw=table.current_draw() if is_no_pass else table.draws.draw(table.draws.count_pass()))

    def __iter__(self) -> Iterator[Any]:
        yield from map(self._next_pass()._getitem, range(len(self)))

    def iter(self, batch_size: int, drop_last_batch: bool = False) -> Iterator[Any]:
        """Make one pass in batches."""
        rows = self._next_pass()
        for start in range(0, len(self) - (batch_size - 1 if drop_last_batch else 0), batch_size):
            yield rows[start : start + batch_size]

    def select(self, indices: Any, *args: Any, **kwargs: Any) -> Self:
        """Choose rows by their numbers."""
        numbers = np.asarray(indices if hasattr(indices, "__len__") else list(indices), np.int64)
        return self._with(rows=self.data.rows.take(numbers))

    def map(self, *args: Any, **kwargs: Any) -> Self:
        """Apply a function to each row when it is read, so that its results fit that pass's draws."""
        options = _arguments(datasets.Dataset.map, self, *args, **kwargs)
        if missing := {*_names(options["remove_columns"]), *_names(options["input_columns"])} - self.features.keys():
            raise ValueError(f"There is no column {min(missing)!r}. The columns are {', '.join(self.features)}.")
        if options["function"] is None or not len(self):
            kept = self.remove_columns(_names(options["remove_columns"]))
            return kept.cast(options["features"]) if options["features"] and len(self) else kept
        call, first = _Call(self._with(), options), list(range(min(len(self), FIRST_ROWS)))
        results = call.results(rows := self.data.read(first), first)
        if all(result is None for result in results):  # it is called for what it does
            for place in range(len(first), len(self)):
                call.results(self.data.read([place]), [place])
            return self
        if features := options["features"]:
            cast = {name: feature for name, feature in features.items() if feature != self.features.get(name)}
            call = replace(call, features=Features(cast))
        else:
            columns = columns_of(call.merge(rows, results))
            features = Features({name: feature_of(columns[name], self.features.get(name)) for name in columns})
        return self._with(rows=_changed(self.data.rows, call.map), features=features)

    def filter(self, *args: Any, **kwargs: Any) -> Self:
        """Keep the rows that pass a condition now. They pass it in each later pass too."""
        options = _arguments(datasets.Dataset.filter, self, *args, **kwargs)
        if options["function"] is None:
            return self
        call, seen, kept = _Call(self._with(), options), self.data.current_draw(), []
        for start in range(0, len(self), _ROWS_AT_ONCE):
            places = list(range(len(self))[start : start + _ROWS_AT_ONCE])
            passes = call.results(self.data.read(places), places)
            kept += [place for place, keeps in zip(places, passes, strict=True) if keeps]
        return self._with(rows=_changed(self.data.rows, partial(call.filter, seen))).select(kept)

    def batch(self, *args: Any, **kwargs: Any) -> Any:
        """Refuse, since batches as rows would hold one draw."""
        raise ValueError("A mapped Dataset cannot store batches. Use iter(batch_size), or to_iterable_dataset() first.")

    def cast_column(self, column: str, feature: Any, new_fingerprint: str | None = None) -> Self:
        """Give a column another feature."""
        return self.cast(Features(self.features | {column: feature}))

    def add_column(self, name: str, column: Any, new_fingerprint: str | None = None, feature: Any = None) -> Self:
        """Add a column of stored values."""
        added = datasets.Dataset.from_dict({name: column}, feature and Features({name: feature}))
        return _concatenate([self, added], axis=1)

    def add_item(self, item: Row, new_fingerprint: str | None = None) -> Self:
        """Add a stored row, which is not transformed."""
        return _concatenate([self, datasets.Dataset(InMemoryTable(to_arrow([item], self.features)))])

    def to_iterable_dataset(self, num_shards: int = 1) -> datasets.IterableDataset:
        """Make an IterableDataset that draws afresh in each pass."""
        from hfvision.integrations.datasets_iterable import expand_iterable

        if self._format_type == "custom" or self._format_columns is not None:
            raise ValueError("An IterableDataset has no transform or choice of columns. Call with_format(None) first.")
        numbers = datasets.Dataset.from_dict({"number": np.arange(len(self))}).to_iterable_dataset(num_shards)
        rows = expand_iterable(numbers, partial(_numbered_row, self.with_format(None)), self.info, self.data.draws)
        return rows.with_format(self._format_type) if self._format_type else rows


def _numbered_row(dataset: MappedDataset, values: Row, reading: Any) -> list[Row]:
    return [dataset._formatted(dataset.data.rows.read(np.array([values["number"]]), reading.draw), is_one=True)]


def map_stream(items: Stream, run: HostPipeline, skips: Skips, source: datasets.Dataset) -> MappedDataset:
    """Make the Dataset of a stream's transformed samples."""
    samples = Samples(items, run, Skips(False), np.arange(len(items)))
    readers = (partial(samples.read, np.array([number]), Draw()) for number in range(len(items)))
    info = declare(first_rows(readers), run.metainfo(items.metainfo), source.features)
    for name, feature in source.features.items():  # which the first rows may all lack
        if name not in info.features and not hasattr(feature, "decode_example") and source.data[name].null_count:
            info.features[name] = feature
    if run.mixes:
        info.features["mixed_with"] = datasets.List(datasets.Value("string"))
    samples = replace(samples, skips=skips, columns=frozenset(info.features))
    return MappedDataset.of(RowTable(samples, Features(info.features), Draws()), info.description, source.split)


def _concatenate(parts: list[Any], info: Any = None, split: Any = None, axis: int = 0) -> Any:
    """Join datasets of which some are mapped, and keep those lazy."""
    mapped = [part for part in parts if isinstance(part, MappedDataset)]
    if not mapped:
        return _concatenate_stored(parts, info=info, split=split, axis=axis)
    first, listed = mapped[0], [part.features for part in parts]
    pictures = {name: feature for name, feature in first.features.items() if isinstance(feature, Pixels)}
    for number, part_features in enumerate(listed):
        listed[number] = Features(
            part_features
            | {name: pictures[name] for name in pictures if type(part_features.get(name)) is datasets.Image}
        )
    rows: list[Rows] = [
        part.data.rows if isinstance(part, MappedDataset) else _Stored(part.with_format("arrow"), features)
        for part, features in zip(parts, listed, strict=True)
    ]
    if axis == 1:
        features = Features({name: feature for part_features in listed for name, feature in part_features.items()})
        if len(mapped) > 1 or len(features) < sum(map(len, listed)) or len(set(map(len, parts))) > 1:
            raise ValueError(
                "Columns can be added to one mapped Dataset, with new names and as many rows. Use its map for others."
            )
        joined: Rows = first.data.rows
        for other in rows:
            joined = _changed(joined, partial(_beside, other, Draw())) if isinstance(other, _Stored) else joined
        return first._with(rows=joined, features=features)
    seen, repeats = Counter[int](), []
    for part in rows:
        repeats.append(seen[id(part)])
        seen[id(part)] += 1
    description = first.info.description
    infos = [
        datasets.DatasetInfo(part.info.description, features=part_features)
        for part, part_features in zip(parts, listed, strict=True)
    ]
    if matched := match_classes(infos):
        description, steps = matched
        rows = [_changed(part, partial(_each, step)) for part, step in zip(rows, steps, strict=True)]
        listed = [step.features for step in steps]
    _check_if_features_can_be_aligned(listed)
    features = Features(
        {name: feature for part_features in _align_features(listed) for name, feature in part_features.items()}
    )
    lengths = list(map(len, rows))
    owners, places = np.repeat(np.arange(len(rows)), lengths), np.concatenate(list(map(np.arange, lengths)))
    table = RowTable(_Joined(rows, repeats, owners, places), features, first.data.draws)
    result = MappedDataset.of(table, info.description if info else description, split)
    if all(part.format == first.format for part in mapped):
        result._format_type, result._format_kwargs = first._format_type, first._format_kwargs
        result._format_columns, result._output_all_columns = first._format_columns, first._output_all_columns
    return result


# `repeat` and `interleave_datasets` call it too. It would render all rows into one table.
_concatenate_stored = datasets.arrow_dataset._concatenate_map_style_datasets
datasets.arrow_dataset._concatenate_map_style_datasets = datasets.combine._concatenate_map_style_datasets = _concatenate
