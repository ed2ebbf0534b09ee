"""`hfvision show`: a contact sheet of random samples with their annotations."""

import re
import runpy
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import PIL.Image
import typer
from tqdm import tqdm

from hfvision import recipes
from hfvision import transforms as T
from hfvision.cli.common import (
    FolderOrName,
    ProgressOption,
    SourceDir,
    SplitRows,
    StorageOptions,
    open_splits,
    plain_messages,
)
from hfvision.data.item import Clip, ClipWithTargets, Item
from hfvision.draw.sheets import contact_sheet
from hfvision.errors import one_of, printable
from hfvision.streams.stages.base import Partition
from hfvision.targets.registry import ViewSet, sample_kind, task_kind
from hfvision.tiling.rules import Tiling, check_tileable, slice_item
from hfvision.transforms.base import Context, run_transform
from hfvision.transforms.containers import as_transform
from hfvision.transforms.history import stored_item

_CELL = 400
_FRAMES = 4
# As in Stream.tile.
_OVERLAP = 0.2
_MIN_AREA_RATIO = 0.1


def show(
    context: typer.Context,
    source: FolderOrName = "auto",
    data_dir: SourceDir = None,
    out: Annotated[Path, typer.Option(help="The picture to write: .png, .jpg or .webp.")] = Path("sheet.png"),
    split: Annotated[str | None, typer.Option(help="The split.  [default: the first]")] = None,
    count: Annotated[int, typer.Option(min=1, max=400, help="How many samples.")] = 16,
    seed: Annotated[int, typer.Option(min=0, help="Chooses the samples and their augmentation.")] = 0,
    tile: Annotated[int | None, typer.Option(min=1, metavar="PIXELS", help="Show tiles of this side.")] = None,
    augment: Annotated[bool, typer.Option(help="Flip, turn, scale, shift and recolour at random.")] = False,
    transform: Annotated[
        str | None, typer.Option(metavar="NAME", help="A recipe such as yolo, or your own pipeline as FILE.py:NAME.")
    ] = None,
    bands: Annotated[str | None, typer.Option(metavar="3,2,1", help="One or three bands, counted from 0.")] = None,
    storage_option: StorageOptions = None,
    progress: ProgressOption = True,
) -> None:
    """Write a contact sheet of random samples with their annotations. Only their images are read.

    Native pixels are stretched, each band from its 2nd to its 98th percentile.

    Give a folder of shards or of annotated images, or NAME --data-dir DIR with the dataset's options as for `build`.
    """
    with plain_messages():
        if out.suffix.lower() not in (".png", ".jpg", ".jpeg", ".webp"):
            raise ValueError(f"--out is a picture that ends in .png, .jpg or .webp, not {str(out)!r}.")
        if bands is not None and not re.fullmatch(r"\d+(, ?\d+, ?\d+)?", bands):
            raise ValueError(f"--bands is one or three numbers that count from 0, such as 3,2,1, not {bands!r}.")
        splits = open_splits(source, data_dir, context.args, [split] if split else [], storage_option)
        name, rows = next(iter(splits.items()))
        rng = np.random.default_rng(seed)
        items = _choose_items(rows, count, tile, [int(band) for band in bands.split(",")] if bands else None, rng)
        if transform:
            items = _transformed(items, _find_transform(transform), rng)
        shown = tqdm(items, "Drawing", unit="sample", leave=False, delay=0.5, disable=not progress)
        sheet = contact_sheet((_fit_to_cell(item, augment, rng) for item in shown), _CELL)
        out.parent.mkdir(parents=True, exist_ok=True)
        PIL.Image.fromarray(sheet).save(out)
    typer.echo(printable(f"Wrote {out}: {len(items)} {'tile' if tile else 'sample'}(s) of {name}"))


def _choose_items(
    rows: SplitRows, count: int, tile: int | None, bands: list[int] | None, rng: np.random.Generator
) -> list[Item[Any]]:
    if not task_kind(rows.metainfo).gives_items:
        raise ValueError("Bags of features have no pictures. Show the dataset that they were made from.")
    if tile:
        check_tileable(rows.metainfo)
    positions = _choose_positions(rows.length, count, rng)
    items = [stored_item(rows.row(position), rows.metainfo) for position in positions]
    if bands:
        items = [item.replace(image=item.lazy_image.with_bands(bands)) for item in items]
    if not tile:
        return [_as_clip(rows, *place) for place in zip(items, positions, strict=True)] if not bands else items
    grids = [Tiling.from_arguments(tile, _OVERLAP).windows(item.size) for item in items]
    places = map(Partition(np.array(list(map(len, grids)))).find, _choose_positions(sum(map(len, grids)), count, rng))
    return [slice_item(items[image], grids[image][number], _MIN_AREA_RATIO) for image, number in places]


def _find_transform(name: str) -> T.Transform:
    file, _, variable = name.rpartition(":")
    if not file:
        return as_transform(getattr(recipes, one_of(name, "recipe", recipes.__all__))())
    if variable not in (found := runpy.run_path(file)):
        raise ValueError(f"{file} has nothing named {variable!r}. Give the name of a transform or a function in it.")
    return as_transform(found[variable])


def _transformed(items: list[Item[Any]], transform: T.Transform, rng: np.random.Generator) -> list[Item[Any]]:
    """Run a pipeline as in the first epoch. It draws its partners from the items, and each view counts as an item."""
    context = Context(rng, 0, lambda: items[rng.integers(len(items))], step=0)
    try:
        results = [run_transform(transform, item, context) for item in items]
    except TypeError as error:  # the pipeline is not for this task
        raise ValueError(str(error)) from None
    views: list[Item[Any]] = []
    for result in results:
        views += result.by_place().values() if isinstance(result, ViewSet) else [result]
    return views


def _as_clip(rows: SplitRows, item: Item[Any], position: int) -> Item[Any]:
    """Make a clip of a frame that has tracks and of those after it. Return any other item as it is."""
    if not {"video", "frame"} <= item.extras.keys() or not sample_kind(item).has_geometry:
        return item
    positions = range(position, min(position + _FRAMES, rows.length))
    following = (stored_item(row, rows.metainfo) for row in map(rows.row, positions))
    frames = [frame for frame in following if frame.extras.get("video") == item.extras["video"]]
    return ClipWithTargets([frame.lazy_image for frame in frames], [frame.target for frame in frames], **item.details())


def _choose_positions(length: int, count: int, rng: np.random.Generator) -> list[int]:
    return sorted(rng.choice(length, min(count, length), replace=False).tolist())


def _fit_to_cell(item: Item[Any], augment: bool, rng: np.random.Generator) -> Item[Any]:
    """Augment an item and resize it to a cell. Drawing comes after, so that lines and text have one size."""
    steps: list[T.Transform] = []
    if augment:
        turn = T.RandomAffine(15, translate=(0.1, 0.1), scale=(0.8, 1.3))
        steps += [T.RandomHorizontalFlip(), turn]
        steps += [T.ColorJitter(0.3, 0.3, 0.3)] if item.lazy_image.kind == "photo" else []
    if type(item) is not Clip:
        height, width = (max(round(side * _CELL / max(item.size)), 1) for side in item.size)
        steps.append(T.Resize((height, width)))
    return T.Compose(steps)(item, rng)
