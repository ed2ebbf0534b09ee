"""`Stream`: a description of samples that gives any of them on demand."""

import operator
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import datasets
import numpy as np

from hfvision.items.metainfo import Metainfo, with_classes
from hfvision.pipeline.context import sample_draws
from hfvision.pipeline.functions import Step, checked_step
from hfvision.shards.folders import DEFAULT_TIMEOUT
from hfvision.sources.hf_datasets.layout import Layout
from hfvision.sources.opening import open_source
from hfvision.streaming.classes import GONE, Relabeling, selected
from hfvision.streaming.hooks import hook_steps
from hfvision.streaming.info import describe
from hfvision.streaming.rearranging import beneath_order, has_index, shuffled
from hfvision.streaming.sampling import balanced, filtered, parted, warn_if_sorted, without_gone
from hfvision.streaming.stages import Mapped, Relabeled, Repeated, Rows, Stage
from hfvision.streaming.tiles import Tiled
from hfvision.tiling.rules import TileRules, check_tileable
from hfvision.tiling.windows import Tiling
from hfvision.validation import at_least, explains, share


class Stream:
    """An immutable, map-style dataset of items. Make one with `hfvision.stream`; its methods return new ones.

    The order and every random draw depend only on seed, epoch and position. Indexing and iterating give epoch 0;
    `hfvision.Loader` moves on through the epochs.
    """

    def __init__(self, stage: Stage, metainfo: Metainfo, seed: int = 0) -> None:
        self._stage, self._metainfo, self._seed = stage, metainfo, seed
        self._length = int(stage.block_sizes.sum())

    @property
    def metainfo(self) -> Metainfo:
        """The task, classes and palette of the items that come out."""
        return self._metainfo

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        return item_at(self, self._position(index), epoch=0)

    def __iter__(self) -> Iterator[Any]:
        return (self[position] for position in range(len(self)))

    def __repr__(self) -> str:
        return f"<Stream of {len(self)} items, {len(self.metainfo.classes)} classes>"

    def info(self, index: int) -> dict[str, Any]:
        """Facts about sample `index` as it is before any transform, with nothing decoded.

        They are `key`, `image_id`, `height`, `width`, the dataset's own fields and, where they apply, `label`,
        `classes` (names), `captions`, `frames` (a count) and the objects' arrays such as `boxes` and `labels`.
        """
        return describe(untouched_at(self, self._position(index), epoch=0))

    def filter(self, keep: Callable[[dict[str, Any]], Any]) -> "Stream":
        """The samples, images or tiles, for whose `info` the function is true. It is asked now, once for each."""
        return Stream(filtered(self._stage, keep), self.metainfo, self._seed)

    def hold_out(self, size: float | int, *, seed: int = 0) -> tuple["Stream", "Stream"]:
        """`rest, held`: sets a random share of the images aside, such as 0.1, or a number of them.

        The same keys and `seed` give the same choice, in any order. An image's tiles and copies stay together.
        """
        size = operator.index(size) if hasattr(size, "__index__") else share(size, "size")
        rest, held = parted(self._stage, size, operator.index(seed))
        return Stream(rest, self.metainfo, self._seed), Stream(held, self.metainfo, self._seed)

    def balance(self, threshold: float | None = None) -> "Stream":
        """Repeat the samples of rare classes, as LVIS does. Semantic masks are decoded now, to find their classes.

        A class that a share f of the samples have gets the factor sqrt(`threshold` / f), or 1 if that is less, and a
        sample gets that of its rarest class. `threshold` is the mean of the classes' shares by default.
        """
        if not self.metainfo.classes or self.metainfo.task == "bags":
            raise ValueError("balance needs a stream of images or tiles with named classes.")
        if threshold is not None and not 0 < threshold <= 1:
            raise ValueError(f"threshold is a share of the samples, above 0 and up to 1, not {threshold!r}.")
        stage = balanced(self._stage, len(self.metainfo.classes), threshold, self.metainfo.task == "classification")
        return Stream(stage, self.metainfo, self._seed)

    def select_classes(self, names: Iterable[str]) -> "Stream":
        """Keep these classes, numbered in this order.

        Other objects go, other pixels get the ignore index, and in classification other images go.
        """
        return self._with_classes(selected(self.metainfo, names))

    def tile(
        self,
        size: int | Sequence[int] | str | None,
        overlap: float | Sequence[float] = 0.2,
        min_area_ratio: float = 0.1,
        keep_empty: float = 1.0,
        *,
        include_whole: bool = False,
        pad: bool = False,
        seed: int = 0,
    ) -> "Stream":
        """One sample for each of SAHI's tiles of each image. It comes before any transform, and decodes nothing.

        Args:
            size, overlap: As for `prepare_sahi_split`.
            min_area_ratio: An object stays in a tile that has this share of its box's area.
            keep_empty: The share of the tiles without objects that stay, chosen by `seed`, the same in all epochs.
            include_whole: Add each image that has several tiles as one more sample.
            pad: Pad the tiles of an image that is smaller than a tile, right and bottom.
        """
        check_tileable(self.metainfo)
        rules = TileRules.checked(size, overlap, min_area_ratio, keep_empty, include_whole, pad, seed)

        def tiled(stage: Stage) -> Stage:
            if not has_index(stage) or stage.runs:
                raise ValueError("tile finds its windows in the index, so it comes once, and before map or any hook.")
            return Tiled(stage, rules)

        return Stream(beneath_order(self._stage, tiled), self.metainfo, self._seed)

    def bags(
        self,
        size: int | Sequence[int],
        max_instances: int | None = None,
        keep: Callable[[np.ndarray], bool] | float | None = None,
        *,
        overlap: float | Sequence[float] = 0,
        min_area_ratio: float = 0.1,
        transform: Step | None = None,
        dist_thr: float | None = None,
    ) -> "Stream":
        """Each image as a bag of its tiles: a TensorDict of `X`, `Y`, `coords` and, from annotations, `y_inst`.

        Args:
            size, overlap, min_area_ratio: As for `tile`.
            max_instances: Draw at most so many tiles, afresh in each epoch.
            keep: Leaves out background: a function of a tile's (h, w, C) uint8 pixels, or the least share of its
                pixels that are neither white nor black.
            transform: For each tile.
            dist_thr: Add `adj`, which joins the tiles that are at most so many rows and columns apart.
        """
        from hfvision.streaming.bag_stages import Bagged
        from hfvision.tiling.bags import BagRules

        check_tileable(self.metainfo, "bags")
        if not (keep is None or callable(keep) or 0 <= keep <= 1):
            raise ValueError(f"keep is a function of a tile's pixels, or a share from 0 to 1, not {keep!r}.")
        most = None if max_instances is None else at_least(1, max_instances, "max_instances")
        step = None if transform is None else checked_step(transform)
        rules = BagRules(
            Tiling.checked(size, overlap), most, keep, share(min_area_ratio, "min_area_ratio"), step, dist_thr
        )
        counts_from_one = self.metainfo.task.endswith("detection")
        classes = ("background", *self.metainfo.classes) if counts_from_one else self.metainfo.classes
        return Stream(Bagged(self._stage, rules), with_classes("bags", classes), self._seed)

    def map(self, transform: Step) -> "Stream":
        """Apply a transform, or any function from item to item. Transforms of consecutive maps fuse."""
        step = checked_step(transform)
        return Stream(Mapped(self._stage, step), step._metainfo(self.metainfo), self._seed)

    @explains(buffer_size="It needs none, as it shuffles positions. Leave it out.")
    def shuffle(self, seed: int = 0, *, lanes: int | None = None) -> "Stream":
        """Give each epoch its own order. `seed` also seeds the transforms, before and after the shuffle.

        The epoch takes from `lanes` places in the data in turn, with two shards open in each. More lanes mix better,
        and a machine reads only its share of the shards if it has lanes of its own. There are 16 by default, 32
        from 512 shards and 64 from 1,024. A lane of tiles keeps one image decoded, so very large images get fewer.
        """
        seed = operator.index(seed)
        lanes = None if lanes is None else at_least(1, lanes, "lanes")
        stage = shuffled(self._stage, seed, lanes)
        if lanes is None and self.metainfo.task == "classification":
            warn_if_sorted(stage, len(self.metainfo.classes))
        return Stream(stage, self.metainfo, seed)

    def repeat(self, n: int) -> "Stream":
        """`n` copies in a row. Each copy draws afresh."""
        return Stream(Repeated(self._stage, at_least(1, n, "n")), self.metainfo, self._seed)

    def _position(self, index: int) -> int:
        if isinstance(index, slice):
            raise TypeError("A stream takes one position, no slice. For a part of it, use hold_out or filter.")
        position = operator.index(index)
        if not -len(self) <= position < len(self):
            raise IndexError(f"There is no item {position} in a stream of {len(self)}.")
        return position % len(self)

    def _with_classes(self, metainfo: Metainfo, without: Collection[str] = ()) -> "Stream":
        if metainfo.task == "bags":
            raise ValueError("The classes of bags cannot be changed. Select or join before the bags are made.")
        relabeling = Relabeling(self.metainfo, metainfo, without)
        drops_images = metainfo.task == "classification" and GONE in relabeling.labels

        def relabel(stage: Stage) -> Stage:
            return without_gone(Relabeled(stage, relabeling)) if drops_images else Relabeled(stage, relabeling)

        return Stream(beneath_order(self._stage, relabel), metainfo, self._seed)


def stream(
    source: str | os.PathLike[str] | datasets.Dataset | datasets.DatasetDict,
    split: str | None = None,
    *,
    transform: Step | None = None,
    target_transform: Step | None = None,
    item_transform: Step | None = None,
    storage_options: dict[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_bytes: int | str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    box_format: str | None = None,
    normalized_boxes: bool = False,
    columns: Mapping[str, str | None] | None = None,
    classes: Sequence[str] | None = None,
) -> Stream:
    """The items of a shard folder, its URL, or a dataset from `load_dataset`. `split` is needed if there are several.

    The three hooks run in this order. A function in them gets the (H, W, C) uint8 image, the target, or the whole item,
    and returns the same kind. Steps that move pixels belong in `item_transform` wherever the target has geometry.

    Args:
        storage_options: For the fsspec filesystem of a URL.
        cache_dir: Where remote shards are kept, for all processes that name it. In the cache of `datasets` by default.
        cache_bytes: Its limit, in bytes or such as "50GB". By default half the free disk, up to 100 GB.
        timeout: The seconds after which a server that sends nothing is an error.
        box_format, normalized_boxes, columns, classes: Describe a dataset that others made, as for `map_dataset`.
    """
    layout = Layout(box_format=box_format, normalized_boxes=normalized_boxes, columns=columns, classes=classes)
    access = {"storage_options": storage_options, "cache_dir": cache_dir, "cache_bytes": cache_bytes}
    rows = open_source(source, split, layout, timeout=timeout, **access)
    stage = Rows(rows)
    if rows.metainfo.task == "bags":
        from hfvision.streaming.bag_stages import StoredBags

        stage = StoredBags(rows)
    items = Stream(stage, rows.metainfo)
    for step in hook_steps(rows.metainfo, transform, target_transform, item_transform):
        items = items.map(step)
    return items


def item_at(stream: Stream, position: int, epoch: int) -> Any:
    return stream._stage.item(position, epoch, draws(stream, position, epoch))


def draws(stream: Stream, position: int, epoch: int) -> np.random.Generator:
    return sample_draws(stream._seed, epoch, position)


def untouched_at(stream: Stream, position: int, epoch: int) -> Any:
    """The sample as it is before any transform."""
    return stream._stage.item(position, epoch, None)
