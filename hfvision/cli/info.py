"""`hfvision info`: a dataset's counts, and the range, mean and deviation of its bands."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import numpy as np
import typer
from tqdm import tqdm

from hfvision.cli.common import (
    FolderOrName,
    ProgressOption,
    SourceDir,
    SplitsOption,
    StorageOptions,
    open_splits,
    plain_messages,
)
from hfvision.data.metainfo import Metainfo
from hfvision.data.raster import Raster
from hfvision.errors import DataError, printable
from hfvision.shards.schema import Row
from hfvision.targets.registry import task_kind

_MOST_PIXELS = 2**28
_BAR_WIDTH = 24


class _BandStatistics:
    """Statistics of each band's valid values. A pyramid counts by its largest level of up to 2**28 pixels."""

    def __init__(self) -> None:
        self._layout: tuple[int, np.dtype] | None = None
        self._bands: list[_Band] = []

    def add(self, image: Raster, key: str) -> None:
        if self._layout is None:
            self._layout = (image.channels, image.dtype)
            self._bands = [_Band() for _ in range(image.channels)]
        if (image.channels, image.dtype) != self._layout:
            raise DataError(
                f"{key!r} has {image.channels} band(s) of {image.dtype}, but the images before it have "
                f"{self._layout[0]} of {self._layout[1]}. A batch needs them alike: keep them apart."
            )
        levels = [image, *image.levels]
        level = next((level for level in levels if math.prod(level.size) <= _MOST_PIXELS), levels[-1])
        for strip in level.strips():
            for band, values in zip(self._bands, strip.reshape(-1, image.channels).T, strict=True):
                band.add(values[np.isfinite(values) & (values != image.nodata)], len(values))

    def facts(self) -> dict[str, Any]:
        return {"dtype": str(self._layout[1]), "bands": [band.facts() for band in self._bands]} if self._layout else {}


class _Band:
    def __init__(self) -> None:
        self._count = 0
        self._missing = 0
        self._mean = 0.0
        self._squares = 0.0
        self._low = math.inf
        self._high = -math.inf

    def add(self, valid: np.ndarray, total: int) -> None:
        self._missing += total - len(valid)
        if not len(valid):
            return
        # Means and sums of squared deviations are joined, since plain sums of squares lose digits.
        count = self._count + len(valid)
        step = float(valid.mean(dtype=np.float64)) - self._mean
        self._squares += float(valid.var(dtype=np.float64)) * len(valid) + step**2 * self._count * len(valid) / count
        self._mean += step * len(valid) / count
        self._count = count
        self._low = min(self._low, valid.min().item())
        self._high = max(self._high, valid.max().item())

    def facts(self) -> dict[str, Any]:
        values = self._low, self._high, self._mean, math.sqrt(self._squares / max(self._count, 1))
        named = dict(zip(("min", "max", "mean", "std"), values if self._count else [None] * 4, strict=True))
        return named | {"nodata_pixels": self._missing}


def info(
    context: typer.Context,
    source: FolderOrName = "auto",
    data_dir: SourceDir = None,
    split: SplitsOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    storage_option: StorageOptions = None,
    progress: ProgressOption = True,
) -> None:
    """Print the splits, their sizes, and the distribution of classes and of object sizes.

    Give a shard folder, or NAME --data-dir DIR with the dataset's own options as for `build`.
    """
    with plain_messages():
        splits = open_splits(source, data_dir, context.args, split, storage_option)
        facts = {}
        for name, rows in splits.items():
            positions = tqdm(range(rows.length), name, unit="sample", leave=False, delay=0.5, disable=not progress)
            counted = _statistics(map(rows.row, positions), rows.metainfo)
            facts[name] = {"samples": rows.length, "bytes": rows.nbytes} | counted
    task = next(iter(splits.values())).metainfo.task
    if as_json:
        typer.echo(json.dumps({"task": task, "splits": facts}, indent=2))
        return
    typer.echo(f"Task: {task}")
    for name, counted in facts.items():
        typer.echo("\n" + "\n".join(map(printable, _lines(name, counted))))


def _statistics(rows: Iterable[Row], metainfo: Metainfo) -> dict[str, Any]:
    """Count the figures that docs/reference/commands.md lists. Only semantic masks and native images are decoded."""
    kind = task_kind(metainfo)
    totals = Counter[str]()
    sides = defaultdict[str, list[int]](list)
    by_label = defaultdict[str, Counter[int]](Counter, samples=Counter())
    bands = _BandStatistics()
    for row in rows:
        if metainfo.pixels == "native":
            bands.add(kind.read_image(row, metainfo), row["key"])
        if "image" in row:
            sides["width"].append(row["width"])
            sides["height"].append(row["height"])
        counts = kind.count(row, metainfo)
        totals.update(counts.totals)
        for measure, amounts in {"samples": counts.labels, **counts.by_label}.items():
            by_label[measure].update(amounts)
    facts: dict[str, Any] = {
        side: {"min": min(values), "median": int(np.median(values)), "max": max(values)}
        for side, values in sides.items()
    }
    for name, total in totals.items():
        group, dot, part = name.partition(".")
        facts[group] = facts.get(group, {}) | {part: total} if dot else total
    names = dict(enumerate(metainfo.classes))
    facts["classes"] = [
        {"label": label, "name": names.get(label, str(label))}
        | {measure: counts[label] for measure, counts in by_label.items()}
        for label in sorted({*names, *by_label["samples"]})
    ]
    return facts | bands.facts()


def _lines(split: str, facts: dict[str, Any]) -> Iterator[str]:
    yield f"{split}: {facts['samples']:,} samples, {tqdm.format_sizeof(facts['bytes'], 'B')}"
    for name, value in facts.items():
        if name not in ("samples", "bytes", "classes", "dtype", "bands"):
            text = ", ".join(f"{k} {n:,}" for k, n in value.items()) if isinstance(value, dict) else f"{value:,}"
            yield f"  {name.replace('_', ' '):16} {text}"
    if "bands" in facts:
        yield f"  {facts['dtype'] + ' band':16}" + "".join(f"{name:>14}" for name in facts["bands"][0])
        for number, band in enumerate(facts["bands"]):
            cells = ("-" if value is None else f"{value:.7g}" for value in band.values())
            yield f"  {number:<16}" + "".join(f"{cell:>14}" for cell in cells)
    if used := [entry for entry in facts["classes"] if entry["samples"]]:
        yield from _class_table(used)
    if unused := [entry["name"] for entry in facts["classes"] if not entry["samples"]]:
        shown = unused if len(unused) <= 10 else [*unused[:10], "..."]
        yield f"  {len(unused)} class(es) do not occur: {', '.join(shown)}"


def _class_table(classes: list[dict[str, Any]]) -> Iterator[str]:
    """Yield the lines of a table of classes, the most frequent first, with a bar for the last column."""
    measures = [name for name in ("samples", "objects", "pixels") if name in classes[0]]
    ordered = sorted(classes, key=lambda entry: -entry[measures[-1]])
    names = [printable(entry["name"]) for entry in ordered]
    most = max(ordered[0][measures[-1]], 1)
    width = max(len(name) for name in ["class", *names])
    yield f"  {'class':{width}}" + "".join(f"{measure:>15}" for measure in measures)
    for name, entry in zip(names, ordered, strict=True):
        bar = "#" * round(_BAR_WIDTH * entry[measures[-1]] / most)
        yield (f"  {name:{width}}" + "".join(f"{entry[measure]:>15,}" for measure in measures) + f"  {bar}").rstrip()
