"""`MappedDataset`: a `datasets.Dataset` over a table that makes its rows on demand."""

import inspect
import operator
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import datasets
import numpy as np
import pyarrow as pa
from datasets import Features
from datasets.features.features import _align_features, _check_if_features_can_be_aligned
from datasets.fingerprint import generate_random_fingerprint
from datasets.formatting import format_table, get_formatter
from datasets.table import InMemoryTable

from hfvision.integrations.datasets_features import (
    Pixels,
    columns_of,
    current_metainfo,
    declare,
    feature_of,
    from_arrow,
    match_classes,
    to_arrow,
    with_marked_pixels,
    with_metainfo,
)
from hfvision.integrations.datasets_table import (
    ROWS_AT_ONCE,
    Filtered,
    Joined,
    Redrawn,
    Rows,
    RowTable,
    Samples,
    Stored,
    beside,
    changed,
    each_row,
)
from hfvision.integrations.sample_pipeline import (
    ADD_COLUMNS_FIRST,
    FIRST_ROWS,
    Draw,
    Draws,
    HostPipeline,
    Skips,
    first_rows,
)
from hfvision.shards.schema import Row, describe
from hfvision.streams.seeded_dataset import dataloader_seed
from hfvision.streams.stream import Stream
from hfvision.utils import count_earlier_uses, to_numpy

_TABLE_FORMATS = ("arrow", "pandas", "polars")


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

    def for_later(self) -> Self:
        """Return the call with its function's outer variables fixed at the values that they have now."""
        return replace(self, options=self.options | {"function": _AsItIsNow(self.options["function"])})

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


class _AsItIsNow:
    """A function that keeps the values which its outer variables have now, as if it had run at once."""

    def __init__(self, function: Any) -> None:
        self._given = self._function = function
        if isinstance(function, types.FunctionType):
            cells = tuple(map(_copy_of_cell, function.__closure__ or ()))
            self._function = types.FunctionType(
                function.__code__, dict(function.__globals__), function.__name__, function.__defaults__, cells
            )
            self._function.__kwdefaults__ = function.__kwdefaults__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _AsItIsNow, (self._given,)


def _copy_of_cell(cell: types.CellType) -> types.CellType:
    try:
        return types.CellType(cell.cell_contents)
    except ValueError:  # the variable has no value yet
        return cell


def _are_alike(first: Any, second: Any) -> bool:
    """Tell whether two results of a function are equal, but for the rounding of floats."""
    if isinstance(first, Mapping):
        return first.keys() == second.keys() and all(_are_alike(first[name], second[name]) for name in first)
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_are_alike, first, second))
    first, second = to_numpy(first), to_numpy(second)
    if first.dtype.kind == "f" and first.shape == second.shape:
        return np.allclose(first, second, rtol=1e-2, atol=1e-4, equal_nan=True)
    return first.dtype.kind == "O" or np.array_equal(first, second)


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

    def current_draw(self) -> Draw:
        """Return the draw of this pass. Outside one it is always the same, unless a DataLoader is asking."""
        table = self.data
        is_pinned = table.draws.pinned_epoch is not None
        return table.draw or table.draws.draw(0 if is_pinned else dataloader_seed(__name__) or 0)

    def _with(self, description: str = "", **changes: Any) -> Self:
        draws = self.data.draws if "draw" in changes else Draws(self.data.draws)
        table = replace(self.data, draws=draws, **changes)
        result = self.of(table, description or self.info.description, self.split)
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
            return self._formatted(self.data.read(numbers[key], self.current_draw()), is_one=False)
        is_one = not np.iterable(key)
        chosen = [numbers[operator.index(number)] for number in ([key] if is_one else key)]
        return self._formatted(self.data.read(chosen, self.current_draw()), is_one)

    def __getitems__(self, keys: list[int]) -> list[Any]:
        if self._format_type == "custom":
            return super().__getitems__(keys)
        return [self._formatted([row], is_one=True) for row in self.data.read(keys, self.current_draw())]

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):  # reading a column is no pass, so that two columns fit each other
            return datasets.Dataset.__getitem__(self._with(draw=self.current_draw()), key)
        return self._getitem(key)

    def _next_pass(self) -> Self:
        table = self.data
        is_no_pass = table.draw or self._format_type == "arrow"  # as the writers read it
        return self._with(draw=self.current_draw() if is_no_pass else table.draws.draw(table.draws.count_pass()))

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
        rows = self.data.rows.take(numbers)
        repeats = count_earlier_uses(np.arange(len(self))[numbers])
        return self._with(rows=Redrawn(rows, repeats) if repeats.any() else rows)

    def train_test_split(self, *args: Any, **kwargs: Any) -> datasets.DatasetDict:
        """Split the rows, unless they are tiles."""
        if self.data.has_tiles:
            raise ValueError(
                "The tiles of one image would lie on both sides. Call train_test_split on the source, and give "
                "map_dataset the result."
            )
        return super().train_test_split(*args, **kwargs)

    def map(self, *args: Any, **kwargs: Any) -> Self:
        """Apply a function to each row when it is read, so that its results fit that pass's draws."""
        options = _arguments(datasets.Dataset.map, self, *args, **kwargs)
        if missing := {*_names(options["remove_columns"]), *_names(options["input_columns"])} - self.features.keys():
            raise ValueError(f"There is no column {min(missing)!r}. The columns are {', '.join(self.features)}.")
        if options["function"] is None or not len(self):
            kept = self.remove_columns(_names(options["remove_columns"]))
            return kept.cast(options["features"]) if options["features"] and len(self) else kept
        call = _Call(self._with(), options)
        first = list(range(min(len(self), FIRST_ROWS)))
        results = call.results(rows := self.data.read(first), first)
        if all(result is None for result in results):  # it is called for what it does
            for place in range(len(first), len(self)):
                call.results(self.data.read([place]), [place])
            return self
        if not _are_alike(results, call.results(self.data.read(first), first)):
            raise ValueError(
                "The function gives other values at each call, and a mapped Dataset calls it whenever a row is read. "
                "To keep its values, map the source before map_dataset. To augment, make it a step of the pipeline."
            )
        call = call.for_later()
        if features := options["features"]:
            cast = {name: feature for name, feature in features.items() if feature != self.features.get(name)}
            call = replace(call, features=Features(cast))
        else:
            columns = columns_of(call.merge(rows, results))
            features = Features({name: feature_of(columns[name], self.features.get(name)) for name in columns})
        return self._with(rows=changed(self.data.rows, call.map), features=features)._with_current_metainfo()

    def _with_current_metainfo(self) -> Self:
        """Mark all pixels with the metainfo, whose classes a map may have renamed or renumbered."""
        if (metainfo := current_metainfo(self.info)) is None:  # the user has replaced the description
            return self
        features = with_metainfo(self.data.features, metainfo)
        rows = changed(self.data.rows, partial(each_row, partial(with_marked_pixels, features)))
        return self._with(describe(metainfo), rows=rows, features=features)

    def filter(self, *args: Any, **kwargs: Any) -> Self:
        """Keep the rows that pass a condition now. They pass it in each later pass too."""
        options = _arguments(datasets.Dataset.filter, self, *args, **kwargs)
        if options["function"] is None:
            return self
        call = _Call(self._with(), options)
        seen = self.current_draw()
        kept = []
        for start in range(0, len(self), ROWS_AT_ONCE):
            places = list(range(len(self))[start : start + ROWS_AT_ONCE])
            passes = call.results(self.data.read(places, seen), places)
            kept += [place for place, keeps in zip(places, passes, strict=True) if keeps]
        call = call.for_later()
        rows = Filtered(self.data.rows, call.results, np.arange(len(self)), seen)
        return self._with(rows=rows).select(kept)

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
    table = RowTable(samples, Features(info.features), Draws(), run.tiles is not None, skips.is_allowed)
    return MappedDataset.of(table, info.description, source.split)


def _concatenate(parts: list[Any], info: Any = None, split: Any = None, axis: int = 0) -> Any:
    """Join datasets of which some are mapped, and keep those lazy."""
    mapped = [part for part in parts if isinstance(part, MappedDataset)]
    if not mapped:
        return _concatenate_stored(parts, info=info, split=split, axis=axis)
    first = mapped[0]
    listed = [part.features for part in parts]
    pictures = {name: feature for name, feature in first.features.items() if isinstance(feature, Pixels)}
    for number, part_features in enumerate(listed):
        listed[number] = Features(
            part_features
            | {name: pictures[name] for name in pictures if type(part_features.get(name)) is datasets.Image}
        )
    rows: list[Rows] = [
        part.data.rows if isinstance(part, MappedDataset) else Stored(part.with_format("arrow"), features)
        for part, features in zip(parts, listed, strict=True)
    ]
    if axis == 1:
        features = Features({name: feature for part_features in listed for name, feature in part_features.items()})
        if len(mapped) > 1 or len(features) < sum(map(len, listed)) or len(set(map(len, parts))) > 1:
            raise ValueError(
                "Columns can be added to one mapped Dataset, with new names and as many rows. Use its map for others."
            )
        if first.data.has_stand_ins:
            raise ValueError(ADD_COLUMNS_FIRST)
        joined: Rows = first.data.rows
        for other in rows:
            joined = changed(joined, partial(beside, other, Draw())) if isinstance(other, Stored) else joined
        return first._with(rows=joined, features=features)
    rows = [Redrawn(part, np.full(len(part), number)) for number, part in enumerate(rows)]
    description = first.info.description
    infos = [
        datasets.DatasetInfo(part.info.description, features=part_features)
        for part, part_features in zip(parts, listed, strict=True)
    ]
    if matched := match_classes(infos):
        description, steps = matched
        rows = [changed(part, partial(each_row, step)) for part, step in zip(rows, steps, strict=True)]
        listed = [step.features for step in steps]
    _check_if_features_can_be_aligned(listed)
    features = Features(
        {name: feature for part_features in _align_features(listed) for name, feature in part_features.items()}
    )
    lengths = list(map(len, rows))
    owners = np.repeat(np.arange(len(rows)), lengths)
    places = np.concatenate(list(map(np.arange, lengths)))
    has_tiles = any(part.data.has_tiles for part in mapped)
    has_stand_ins = any(part.data.has_stand_ins for part in mapped)
    table = RowTable(Joined(rows, owners, places), features, Draws(first.data.draws), has_tiles, has_stand_ins)
    result = MappedDataset.of(table, info.description if info else description, split)
    if all(part.format == first.format for part in mapped):
        result._format_type, result._format_kwargs = first._format_type, first._format_kwargs
        result._format_columns, result._output_all_columns = first._format_columns, first._output_all_columns
    return result


# `repeat` and `interleave_datasets` call it too. It would render all rows into one table.
_concatenate_stored = datasets.arrow_dataset._concatenate_map_style_datasets
datasets.arrow_dataset._concatenate_map_style_datasets = datasets.combine._concatenate_map_style_datasets = _concatenate
