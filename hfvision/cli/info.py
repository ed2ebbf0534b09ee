"""`hfvision info`."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import numpy as np
import typer
from tqdm import tqdm

from hfvision.cli.bands import BandStatistics
from hfvision.cli.common import FolderOrName, Progress, SourceDir, StorageOptions, open_splits, plain_messages
from hfvision.errors import printable
from hfvision.items.metainfo import Metainfo
from hfvision.shards.schema import Row
from hfvision.targets.table import task_kind

_BAR_WIDTH = 24


def info(
    context: typer.Context,
    source: FolderOrName = "auto",
    data_dir: SourceDir = None,
    split: Annotated[list[str] | None, typer.Option(help="Only this split. May be repeated.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    storage_option: StorageOptions = None,
    progress: Progress = True,
) -> None:
    """Print the splits, their sizes, and the distribution of classes and of object sizes.

    Give a shard folder, or NAME --data-dir DIR with the dataset's own options as for `build`.
    """
    with plain_messages():
        splits, facts = open_splits(source, data_dir, context.args, split or [], storage_option or []), {}
        for name, own in splits.items():
            positions = tqdm(range(own.length), name, unit="sample", leave=False, delay=0.5, disable=not progress)
            counted = _statistics(map(own.row, positions), own.metainfo)
            facts[name] = {"samples": own.length, "bytes": own.nbytes} | counted
    task = next(iter(splits.values())).metainfo.task
    if as_json:
        typer.echo(json.dumps({"task": task, "splits": facts}, indent=2))
        return
    typer.echo(f"Task: {task}")
    for name, counted in facts.items():
        typer.echo("\n" + "\n".join(map(printable, _lines(name, counted))))


def _statistics(rows: Iterable[Row], metainfo: Metainfo) -> dict[str, Any]:
    """The figures in docs/reference/commands.md. Only semantic masks and native images are decoded."""
    kind, totals, sides = task_kind(metainfo), Counter[str](), defaultdict[str, list[int]](list)
    by_label = defaultdict[str, Counter[int]](Counter, samples=Counter())
    bands = BandStatistics()
    for row in rows:
        if metainfo.pixels == "native":
            bands.add(kind.read_image(row, metainfo), row["key"])
        if "image" in row:
            sides["width"].append(row["width"])
            sides["height"].append(row["height"])
        counts = kind.count(row, metainfo)
        totals.update(counts.totals)
        for measure, own in {"samples": counts.labels, **counts.by_label}.items():
            by_label[measure].update(own)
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
            yield f"  {number:<16}" + "".join(f"{'-':>14}" if own is None else f"{own:>14.7g}" for own in band.values())
    if used := [own for own in facts["classes"] if own["samples"]]:
        yield from _class_table(used)
    if unused := [own["name"] for own in facts["classes"] if not own["samples"]]:
        shown = unused if len(unused) <= 10 else [*unused[:10], "..."]
        yield f"  {len(unused)} class(es) do not occur: {', '.join(shown)}"


def _class_table(classes: list[dict[str, Any]]) -> Iterator[str]:
    """The most frequent first, with a bar for the last column."""
    measures = [name for name in ("samples", "objects", "pixels") if name in classes[0]]
    ordered = sorted(classes, key=lambda own: -own[measures[-1]])
    names, most = [printable(own["name"]) for own in ordered], max(ordered[0][measures[-1]], 1)
    width = max(len(name) for name in ["class", *names])
    yield f"  {'class':{width}}" + "".join(f"{measure:>15}" for measure in measures)
    for name, own in zip(names, ordered, strict=True):
        bar = "#" * round(_BAR_WIDTH * own[measures[-1]] / most)
        yield (f"  {name:{width}}" + "".join(f"{own[measure]:>15,}" for measure in measures) + f"  {bar}").rstrip()
