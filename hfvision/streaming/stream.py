"""`Stream`: a description of samples that gives any of them on demand."""

import operator
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from hfvision.items.metainfo import Metainfo, with_classes
from hfvision.items.tensors import to_numpy
from hfvision.pipeline import arguments
from hfvision.pipeline.functions import TransformLike, as_transform
from hfvision.pipeline.views import MakeViews, ViewSteps
from hfvision.streaming.epochs import Epochs
from hfvision.streaming.filtering import filtered
from hfvision.streaming.holding_out import held_out
from hfvision.streaming.pixel_cache import cache_for
from hfvision.streaming.retargeting import retargeted
from hfvision.streaming.sampling import balanced, warn_if_sorted, without_gone
from hfvision.streaming.stages.base import Stage
from hfvision.streaming.stages.objects import CropRules, ObjectCrops
from hfvision.streaming.stages.ordering import Repeated, RepeatedTogether, shuffled
from hfvision.streaming.stages.samples import Bagged, Mapped, Relabeled
from hfvision.streaming.stages.subsets import Selection
from hfvision.streaming.stages.tiles import Tiled
from hfvision.targets.base import GONE, Relabeling
from hfvision.targets.classes import mapped, selected
from hfvision.targets.table import sample_info, task_kind
from hfvision.tiling.rules import TileRules, Tiling, check_tileable
from hfvision.validation import at_least, explains, parse_size, share


class Stream:
    """An immutable, map-style dataset of items. Make one with `hfvision.stream`; its methods return new ones.

    The order and every random draw depend only on seed, epoch and position. Indexing and iterating give epoch 0.
    `hfvision.Loader` moves on through the epochs, and `at_epoch` gives any of them.
    """

    def __init__(self, epochs: Epochs, metainfo: Metainfo) -> None:
        self._epochs, self._stage, self._metainfo, self._kind = epochs, epochs.stage, metainfo, task_kind(metainfo)
        self._length = epochs.stage.length

    @property
    def metainfo(self) -> Metainfo:
        """The task, classes and palette of the items that come out."""
        return self._metainfo

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        return self._epochs.item(self._position(index), epoch=0)

    def __iter__(self) -> Iterator[Any]:
        return (self[position] for position in range(len(self)))

    def __repr__(self) -> str:
        return f"<Stream of {len(self)} items, {len(self.metainfo.classes)} classes>"

    def info(self, index: int) -> dict[str, Any]:
        """Facts about sample `index` as it is before any transform, with nothing decoded.

        They are `key`, `image_id`, `height`, `width`, the dataset's own fields and, where they apply, `label`,
        `classes` (names), `captions`, `frames` (a count) and the objects' arrays such as `boxes` and `labels`.
        """
        return sample_info(self._epochs.raw_item(self._position(index), epoch=0))

    def filter(self, keep: Callable[[dict[str, Any]], Any] | pc.Expression) -> "Stream":
        """The samples, images or tiles, for whose `info` the function or the pyarrow expression is true.

        A function is asked now, once for each. An expression, such as `pyarrow.compute.field("width") > 400`, works on
        whole columns and is much faster.
        """
        return self._over(filtered(self._stage, keep, self.metainfo))

    def hold_out(
        self,
        size: float | int,
        *,
        seed: int = 0,
        stratify: bool = False,
        group: str | Callable[[dict[str, Any]], Any] | None = None,
    ) -> tuple["Stream", "Stream"]:
        """`rest, held`: sets a random share of the images aside, such as 0.1, or a number of them.

        The same keys and `seed` give the same choice, in any order. An image's tiles and copies stay together.

        Args:
            stratify: Take that share of each class. An image counts for the rarest class that it has.
            group: Keeps more images together, so the size is then met as nearly as whole groups allow. It is "content"
                for images with the same bytes, the name of a field of `info`, or a function of `info`.
        """
        size = operator.index(size) if hasattr(size, "__index__") else share(size, "size")
        if not isinstance(stratify, bool) or not (group is None or isinstance(group, str) or callable(group)):
            raise TypeError("stratify is True or False, and group is 'content', the name of a field, or a function.")
        rest, held = held_out(self._stage, self.metainfo, size, operator.index(seed), stratify, group)
        return self._over(rest), self._over(held)

    def balance(self, threshold: float | None = None) -> "Stream":
        """Repeat the samples of rare classes, as LVIS does. Semantic masks are decoded now, to find their classes.

        A class that a share f of the samples have gets the factor sqrt(`threshold` / f), or 1 if that is less, and a
        sample gets that of its rarest class. `threshold` is the mean of the classes' shares by default.
        """
        if not self.metainfo.classes or not self._kind.classifies:
            raise ValueError("balance needs a stream of images or tiles with named classes.")
        if threshold is not None and not 0 < threshold <= 1:
            raise ValueError(f"threshold is a share of the samples, above 0 and up to 1, not {threshold!r}.")
        return self._over(balanced(self._stage, len(self.metainfo.classes), threshold, self._kind))

    def select_classes(self, names: Iterable[str]) -> "Stream":
        """Keep these classes, numbered in this order.

        Other objects go, other pixels get the ignore index, and in classification other images go.
        """
        return relabeled(self, selected(self.metainfo, names))

    def map_classes(self, mapping: Mapping[str, str | None]) -> "Stream":
        """Rename classes. Those that get one name are merged, and None leaves one out, as `select_classes` does.

        Classes that `mapping` does not name stay. The labels keep their order.
        """
        return relabeled(self, mapped(self.metainfo, mapping), renamed=dict(mapping))

    def with_targets(self, targets: Mapping[str, Any], *, classes: Sequence[str] | None = None) -> "Stream":
        """Give the images with these keys other targets, such as corrections or pseudo-labels. It comes before `tile`.

        Args:
            targets: By key. Beside the items' own kind of target, one may be the name of a class, an (H, W) mask, or
                a dict with `boxes`, `labels` from 0 and `scores`. If all images get one, they may be for another task.
            classes: The name of each label, if they are not the stream's.
        """
        return self._over(*retargeted(self._stage, self.metainfo, targets, classes))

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
        level: int = 0,
    ) -> "Stream":
        """One sample for each of SAHI's tiles of each image. It comes before any transform, and decodes nothing.

        Args:
            size, overlap: As for `prepare_sahi_split`.
            min_area_ratio: An object stays in a tile that has this share of its box's area.
            keep_empty: The share of the tiles without objects that stay, chosen by `seed`, the same in all epochs. A
                semantic mask without instances is decoded now, to find the tiles that have only background.
            include_whole: Add each image that has several tiles as one more sample.
            pad: Pad the tiles of an image that is smaller than a tile, right and bottom.
            level: Cut the tiles from this level of a pyramidal TIFF. `size` is in its pixels, and a tile's `window` in
                those of level 0.
        """
        level = at_least(0, level, "level")
        rules = TileRules(Tiling.checked(size, overlap), min_area_ratio, keep_empty, include_whole, pad, seed, level)
        return tiled(self, rules)

    def objects(self, size: int | Sequence[int], padding: float = 1.25, *, as_label: bool = False) -> "Stream":
        """One sample for each object but crowds: the image around its box, scaled to `size` without distortion.

        It comes before any transform, and decodes nothing. A sample's target has that one object.

        Args:
            size: One side, or (height, width).
            padding: The crop is at least so many times as high and as wide as the box. Beyond the image it is black.
                Later steps see only the crop, so give more where they zoom out or turn, and end with a CenterCrop.
            as_label: The target is the object's class, for classification.
        """
        (padding,) = arguments.numbers(padding, "padding", (1,))
        if padding < 1:
            raise ValueError(f"padding is a factor on the sides of a box, of 1 or more, not {padding!r}.")
        if not self._kind.has_geometry:
            raise ValueError(f"A dataset for {self.metainfo.task} has no objects.")
        rules = CropRules(arguments.size(size), padding, as_label)
        crops = self._stage.push_down(lambda stage: ObjectCrops(_whole_images(stage, "objects"), rules))
        return self._over(crops, rules.metainfo(self.metainfo))

    def views(self, views: ViewSteps) -> "Stream":
        """Several differently transformed views of each sample, from one decoding. It comes after all other maps.

        `views` has a transform, or a list of transforms, for each name. A sample is then a dict with an item or a list
        of items for each name, and `batch.views` has a tensor or a list of tensors.
        """
        return self.map(MakeViews(views))

    def bags(
        self,
        size: int | Sequence[int],
        max_instances: int | None = None,
        keep: Callable[[np.ndarray], bool] | float | None = None,
        *,
        overlap: float | Sequence[float] = 0,
        min_area_ratio: float = 0.1,
        transform: TransformLike | None = None,
        dist_thr: float | None = None,
        level: int = 0,
    ) -> "Stream":
        """Each image as a bag of its tiles: a TensorDict of `X`, `Y`, `coords` and, from annotations, `y_inst`.

        Args:
            size, overlap, min_area_ratio, level: As for `tile`.
            max_instances: Draw at most so many tiles, afresh in each epoch.
            keep: Leaves out background: a function of a tile's (h, w, C) pixels, or the least share of its
                pixels that are neither white, black nor no-data. With a share, a pyramid's coarse level is tried first.
            transform: For each tile.
            dist_thr: Add `adj`, which joins the tiles that are at most so many rows and columns apart.
        """
        from hfvision.tiling.bags import BagRules, bag_classes

        check_tileable(self.metainfo, "bags")
        if not (keep is None or callable(keep) or 0 <= keep <= 1):
            raise ValueError(f"keep is a function of a tile's pixels, or a share from 0 to 1, not {keep!r}.")
        most = None if max_instances is None else at_least(1, max_instances, "max_instances")
        each_tile = None if transform is None else as_transform(transform)
        rules = BagRules(
            Tiling.checked(size, overlap),
            most,
            keep,
            share(min_area_ratio, "min_area_ratio"),
            each_tile,
            dist_thr,
            at_least(0, level, "level"),
        )
        # Tiles of uint8 run from 0 to 1 in a bag, as those of a photo do.
        is_native = self.metainfo.pixels == "native" and len(self) > 0
        has_own_units = is_native and self._epochs.raw_item(0, 0).lazy_image.dtype != np.uint8
        metainfo = with_classes("bags", bag_classes(self.metainfo), pixels="native" if has_own_units else "rgb")
        return self._over(Bagged(self._stage, rules), metainfo)

    def map(self, transform: TransformLike | ViewSteps) -> "Stream":
        """Apply a transform, or any function from item to item. Transforms of consecutive maps fuse.

        A function that has a parameter named `rng` gets the sample's NumPy generator, and one named `epoch` the epoch.
        A dict of transforms makes `views`.
        """
        if self.metainfo.task == "views":
            raise ValueError("views comes after all other maps. Put the step before it, or into each view.")
        checked = MakeViews(transform) if isinstance(transform, Mapping) else as_transform(transform)
        return self._over(Mapped(self._stage, checked), checked._metainfo(self.metainfo))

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
        if lanes is None and self._kind.classifies == "image":
            warn_if_sorted(stage, len(self.metainfo.classes))
        return Stream(replace(self._epochs, stage=stage, seed=seed), self.metainfo)

    def repeat(self, n: int, *, together: bool = False) -> "Stream":
        """`n` copies of the stream in a row. Each copy of a sample draws afresh.

        With `together`, the copies of each sample follow one another, also after a shuffle, and share one decoding.
        That is repeated augmentation.
        """
        return self._over((RepeatedTogether if together else Repeated)(self._stage, at_least(1, n, "n")))

    def cache(self, limit: int | str = "4GB", *, folder: str | os.PathLike[str] | None = None) -> "Stream":
        """Keep images and masks once they are decoded. The samples stay the same, and transforms still draw afresh.

        The workers and ranks of a machine share the cache. It goes when the last of them ends, also if that is killed.

        Args:
            limit: The most that it takes, in bytes or as text such as "16GB". Further images are decoded each time.
            folder: Keep it on the local disk of this folder, and not in memory.
        """
        place = None if folder is None else Path(folder).absolute()
        if place:
            place.mkdir(parents=True, exist_ok=True)
        return self._over(self._stage.with_store(cache_for(self._stage, parse_size(limit, "limit"), place)))

    def at_epoch(self, epoch: int) -> "Stream":
        """The stream with the order and the draws of that epoch: `stream.at_epoch(3)[i]` is what a Loader gives there.

        Make one for each epoch of a stock DataLoader. A Loader over the result gives that one epoch in every pass.
        """
        return Stream(replace(self._epochs, fixed=at_least(0, epoch, "epoch")), self.metainfo)

    def select(self, indices: Iterable[int]) -> "Stream":
        """The samples at these positions, in this order: `stream.select(indices)[i]` is `stream[indices[i]]`.

        They are the same samples in every epoch, also after a shuffle, and their transforms draw afresh in each. A
        step that mixes takes its partners from the selection, so its results differ.
        """
        given = to_numpy(indices) if hasattr(indices, "ndim") else np.array(list(indices))
        if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
            raise TypeError(
                f"select takes a list of whole numbers, not {given.dtype} of shape {given.shape}. "
                "For a mask, give np.flatnonzero(mask)."
            )
        if len(beyond := given[(given < -len(self)) | (given >= len(self))]):
            raise IndexError(f"There is no item {beyond[0]} in a stream of {len(self)}.")
        positions = given.astype(np.int64) % max(len(self), 1)
        return self._over(Selection.of(self._stage, positions, self._epochs.actual(0)))

    def _over(self, stage: Stage, metainfo: Metainfo | None = None) -> "Stream":
        return Stream(replace(self._epochs, stage=stage), metainfo or self.metainfo)

    def _position(self, index: int) -> int:
        if isinstance(index, slice):
            raise TypeError("A stream takes one position, no slice. For a part of it, use select, hold_out or filter.")
        position = operator.index(index)
        if not -len(self) <= position < len(self):
            raise IndexError(f"There is no item {position} in a stream of {len(self)}.")
        return position % len(self)


def epochs_of(stream: Stream) -> Epochs:
    """The one way into a stream for other modules. It is no method, since those are public."""
    return stream._epochs


def tiled(stream: Stream, rules: TileRules) -> Stream:
    check_tileable(stream.metainfo)
    return stream._over(stream._stage.push_down(lambda stage: Tiled(_whole_images(stage, "tile"), rules)))


def _whole_images(stage: Stage, method: str) -> Stage:
    if not stage.has_table or stage.is_transformed or stage.shared_decoding:
        raise ValueError(f"{method} finds its windows in the index, so it comes once, and before map or any hook.")
    return stage


def relabeled(
    stream: Stream, metainfo: Metainfo, without: Collection[str] = (), renamed: Mapping[str, str | None] = {}
) -> Stream:
    """With the classes of `metainfo`, and without the named parts of its targets."""
    if not stream._kind.gives_items:
        task = stream.metainfo.task
        raise ValueError(f"The classes of {task} cannot be changed. Select or join before the {task} are made.")
    relabeling = Relabeling(stream.metainfo, metainfo, without, renamed)
    if stream.metainfo.task == "soft_labels" and GONE in relabeling.labels:
        raise ValueError("Mixed images cannot lose a class. Choose the classes before the step that mixes.")

    def relabel(stage: Stage) -> Stage:
        drops_images = (stream._kind.classifies == "image" or stage.gives_single_objects) and GONE in relabeling.labels
        return without_gone(Relabeled(stage, relabeling)) if drops_images else Relabeled(stage, relabeling)

    return stream._over(stream._stage.push_down(relabel), metainfo)
