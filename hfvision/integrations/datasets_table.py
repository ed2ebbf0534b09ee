"""The table of a mapped Dataset, whose rows are made when they are read."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, Protocol, Self

import datasets
import numpy as np
import pyarrow as pa
from datasets import Features
from datasets.table import Table

from hfvision.data.item import Item
from hfvision.integrations.datasets_features import (
    from_arrow,
    to_arrow,
)
from hfvision.integrations.sample_pipeline import FIRST_ROWS, Draw, Draws, HostPipeline, Skips, mapped_row
from hfvision.shards.schema import Row
from hfvision.streams.stream import Stream
from hfvision.transforms.base import Context, sample_rng

ROWS_AT_ONCE = 32
_MOST_DRAWS_FOR_FILTER = 1000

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
class Stored:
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
class Redrawn:
    """Rows that may be there several times. Those with different `repeats` get different draws."""

    rows: Rows
    repeats: np.ndarray

    def __len__(self) -> int:
        return len(self.repeats)

    def read(self, numbers: np.ndarray, draw: Draw) -> list[Row]:
        pairs = zip(numbers, self.repeats[numbers].tolist(), strict=True)
        return [self.rows.read(number[None], draw.again(repeat + 1))[0] for number, repeat in pairs]

    def take(self, numbers: np.ndarray) -> Self:
        return replace(self, rows=self.rows.take(numbers), repeats=self.repeats[numbers])


@dataclass(frozen=True)
class Filtered:
    """Rows that passed a condition with the draw `seen`. One that fails it in a later pass is drawn again."""

    rows: Rows
    condition: Callable[[list[Row], list[int]], list[Any]]
    places: np.ndarray
    seen: Draw

    def __len__(self) -> int:
        return len(self.places)

    def read(self, numbers: np.ndarray, draw: Draw) -> list[Row]:
        return [self._passing(number[None], draw) for number in numbers]

    def take(self, numbers: np.ndarray) -> Self:
        return replace(self, rows=self.rows.take(numbers), places=self.places[numbers])

    def _passing(self, number: np.ndarray, draw: Draw) -> Row:
        # Even `seen` may fail now, if the row is mixed with others and some of those have gone.
        for tried in chain((draw, self.seen), map(draw.again, range(1, _MOST_DRAWS_FOR_FILTER))):
            rows = self.rows.read(number, tried)
            if self.condition(rows, self.places[number].tolist())[0]:
                return rows[0]
        raise ValueError(
            f"Row {self.places[number].item()} passed a filter, and no longer does with any draw. Filter the source, "
            "before map_dataset."
        )


@dataclass(frozen=True)
class Joined:
    """Row i is row `places[i]` of part `owners[i]`."""

    parts: list[Rows]
    owners: np.ndarray
    places: np.ndarray

    def __len__(self) -> int:
        return len(self.owners)

    def read(self, numbers: np.ndarray, draw: Draw) -> list[Row]:
        pairs = zip(self.owners[numbers].tolist(), self.places[numbers], strict=True)
        return [self.parts[part].read(place[None], draw)[0] for part, place in pairs]

    def take(self, numbers: np.ndarray) -> Self:
        owners = self.owners[numbers]
        places = self.places[numbers]
        parts = []
        for number, part in enumerate(self.parts):
            in_part = owners == number
            parts.append(part.take(places[in_part]))
            places[in_part] = np.arange(in_part.sum())
        return replace(self, parts=parts, owners=owners, places=places)


def _pick(names: Mapping[str, str], rows: list[Row], places: list[int]) -> list[Row]:
    return [{new: row.get(old) for old, new in names.items()} for row in rows]


def each_row(function: Callable[[Row], Row], rows: list[Row], places: list[int]) -> list[Row]:
    return list(map(function, rows))


def beside(other: Rows, draw: Draw, rows: list[Row], places: list[int]) -> list[Row]:
    return [row | more for row, more in zip(rows, other.read(np.array(places), draw), strict=True)]


def changed(rows: Rows, change: Change) -> Rows:
    return _Changed(rows, change, np.arange(len(rows)))


@dataclass(eq=False, repr=False)
class RowTable(Table):
    """A table that makes the rows that are asked for. What `datasets` does with a table, it does with these."""

    rows: Rows
    features: Features
    draws: Draws
    has_tiles: bool
    has_stand_ins: bool
    draw: Draw | None = None  # of the pass that reads it

    def __deepcopy__(self, memo: Any) -> Self:
        return replace(self, draws=Draws(self.draws))

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"RowTable({len(self)} rows of {', '.join(self.features)})"

    def read(self, numbers: Any, draw: Draw | None = None) -> list[Row]:
        return self.rows.read(np.asarray(numbers, np.int64), draw or self.draw or self.draws.draw(0))

    def fast_gather(self, indices: Any) -> pa.Table:
        starts = range(0, len(indices), ROWS_AT_ONCE)
        tables = [to_arrow(self.read(indices[start : start + ROWS_AT_ONCE]), self.features) for start in starts]
        return pa.concat_tables(tables) if tables else self.schema.empty_table()

    def fast_slice(self, offset: int = 0, length: int | None = None) -> pa.Table:
        return self.fast_gather(range(len(self))[offset:][:length])

    def to_reader(self, max_chunksize: int | None = None) -> Iterator[pa.RecordBatch]:
        size = max_chunksize or ROWS_AT_ONCE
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
        return replace(self, rows=changed(self.rows, partial(_pick, names)), features=features)

    def select(self, names: Sequence[str]) -> Self:
        return self._picked({name: name for name in names})

    def drop(self, names: Sequence[str]) -> Self:
        return self.select([name for name in self.features if name not in names])

    def rename_columns(self, names: Sequence[str]) -> Self:
        return self._picked(dict(zip(self.features, names, strict=True)))

    def flatten(self) -> Self:
        nested = [name for name, feature in self.features.items() if isinstance(feature, dict)]
        features = self.features.flatten(max_depth=2)
        return replace(self, rows=changed(self.rows, partial(each_row, partial(_flatten, nested))), features=features)


def _flatten(nested: list[str], row: Row) -> Row:
    inner = {f"{name}.{part}": value for name in nested for part, value in (row.get(name) or {}).items()}
    return {name: value for name, value in row.items() if name not in nested} | inner
