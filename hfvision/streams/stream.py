"""`Stream`: a description of samples that gives any of them on demand."""

import operator
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

import msgspec
import numpy as np
import pyarrow.compute as pc

from hfvision.data.item import ClipWithTargets
from hfvision.data.metainfo import Metainfo, with_classes
from hfvision.errors import at_least, explains, parse_size, share
from hfvision.streams.class_balance import balance_stage, warn_if_sorted
from hfvision.streams.filter import filter_stage, without_gone
from hfvision.streams.hold_out import hold_out_stage
from hfvision.streams.pixel_cache import cache_for
from hfvision.streams.ray_data import ray_dataset
from hfvision.streams.retarget import retarget_stage
from hfvision.streams.seeded_dataset import SeededDataset, dataloader_seed
from hfvision.streams.stages.base import Change, Part, Pinned, Stage, push_down, sources, with_store
from hfvision.streams.stages.clips import Clipped, ClipRules
from hfvision.streams.stages.combine import shuffle_stage
from hfvision.streams.stages.map import Bagged, Mapped, Relabeled, Rows, change_of
from hfvision.streams.stages.select import Repeated, RepeatedTogether, Selection
from hfvision.streams.stages.tiles_and_objects import CropRules, ObjectCrops, Tiled
from hfvision.streams.stages.weighted import Sampled
from hfvision.targets.base import GONE, Relabeling
from hfvision.targets.class_maps import keep_classes, rename_classes
from hfvision.targets.registry import ViewSet, for_user, sample_info, task_kind
from hfvision.tiling.rules import TileRules, Tiling, check_tileable
from hfvision.transforms import arguments
from hfvision.transforms.base import ItemPart, Transform
from hfvision.transforms.containers import MakeViews, TransformLike, ViewSteps, as_transform
from hfvision.utils import to_numpy

if TYPE_CHECKING:
    import ray.data
    from numpy.typing import ArrayLike
    from tensordict import TensorDict

Sample = TypeVar("Sample", covariant=True)


class Stream(Generic[Sample]):
    """An immutable, map-style dataset of items. Make one with `hfvision.stream`.

    A stream supports `len()`, indexing and iteration, and its methods return new streams. The order and every random
    draw depend only on the seed, the epoch and the position. Indexing and iterating give epoch 0. `hfvision.Loader`
    advances through the epochs, and `at_epoch` gives any of them. Inside torch's DataLoader, which tells no epoch, the
    transforms draw afresh from torch's generator.

    Example:
        ```python
        stream = hfvision.stream("shards/coco", "train")
        image, target = stream[0]
        augmented = stream.shuffle(seed=0).map(T.RandomHorizontalFlip())
        ```
    """

    def __init__(self, dataset: SeededDataset, metainfo: Metainfo) -> None:
        self._dataset = dataset
        self._stage = dataset.stage
        self._metainfo = metainfo
        self._kind = task_kind(metainfo)
        self._length = dataset.stage.length

    @property
    def metainfo(self) -> Metainfo:
        """The task, classes and palette of the items that come out."""
        return self._metainfo

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Sample:
        position = self._position(index)
        if self._dataset.fixed is None and (seed := dataloader_seed(__name__)) is not None:
            return for_user(self._dataset.fresh_item(position, seed))
        return for_user(self._dataset.item(position, epoch=0))

    def __iter__(self) -> Iterator[Sample]:
        return (self[position] for position in range(len(self)))

    def __repr__(self) -> str:
        return f"<Stream of {len(self)} items, {len(self.metainfo.classes)} classes: {_describe(self._stage)}>"

    def info(self, index: int) -> dict[str, Any]:
        """Describe one sample as it is before any transform, without decoding it.

        Args:
            index: The sample's position. A negative one counts from the end.

        Returns:
            A dict of `key`, `image_id`, `height` and `width` in pixels, and the dataset's own fields. Where they apply,
            it also has `label`, `classes` (names), `captions`, `frames` (a count) and the objects' arrays, such as
            `boxes` (N, 4) and `labels` (N,).
        """
        return sample_info(self._dataset.raw_item(self._position(index), epoch=0))

    def filter(self, keep: Callable[[dict[str, Any]], Any] | pc.Expression) -> "Stream[Sample]":
        """Keep the images or tiles that meet a condition.

        The condition sees the stored samples. After a `map`, it may therefore read only the fields that the transforms
        leave as they are: `width` after a resize, or `labels` after a crop, is an error. A function of your own, or a
        transform that mixes images, leaves only the keys and `image_id`.

        Args:
            keep: A function of a sample's `info`, or a pyarrow expression over the same names. A function is called
                now, once for each sample. An expression works on whole columns and is much faster.

        Example:
            ```python
            import pyarrow.compute as pc

            stream = hfvision.stream("shards/coco", "train")
            people = stream.filter(lambda info: "person" in info["classes"])
            wide = stream.filter(pc.field("width") > 60)
            ```
        """
        return self._over(filter_stage(self._stage, keep, self.metainfo))

    def hold_out(
        self,
        size: float | int,
        *,
        seed: int = 0,
        stratify: bool = False,
        group: str | Callable[[dict[str, Any]], Any] | None = None,
        allow_leaks: bool = False,
    ) -> tuple["Stream[Sample]", "Stream[Sample]"]:
        """Set random images aside, for validation or as a subset. Call it before `mix`.

        Earlier images keep their sides when more are appended to the split, and with a share also when `concat` adds a
        stream. Any other change of the data, such as a new build with more images, moves a few.
        Images with the same bytes stay together. So do the tiles of an image, and Roboflow's augmented copies of it,
        which count as one. So do the frames of a video, unless `group` is a field or a function. Videos of one name in
        two datasets stay together too, since each may be a part of one video.

        After a `map`, both streams have its transforms, and the choice is the same as before it.

        Args:
            size: A share of the images, such as 0.1, or a number of them, such as 500. A number is taken from
                the first writes that had enough, so later appends go to the rest.
            seed: Chooses the images.
            stratify: Take that share of each class. An image counts for the rarest class that it has.
            group: Keeps related images on one side. Give the name of a field of `info` such as "patient", or a
                function of `info`. "content" chooses by the images' bytes in place of their keys. Whole groups are
                held out, so `size` is met less nearly.
            allow_leaks: Rank all images at once, although copies then land on both sides and added images move others
                across. A Loader state of 0.2.0 or earlier needs it if there are copies or joined streams.

        Returns:
            The remaining stream and the held-out stream, in that order.

        Example:
            ```python
            train, validation = hfvision.stream("shards/coco", "train").hold_out(0.25)
            ```
        """
        size = operator.index(size) if hasattr(size, "__index__") else share(size, "size")
        if not isinstance(stratify, bool) or not (group is None or isinstance(group, str) or callable(group)):
            raise TypeError("stratify is True or False, and group is 'content', the name of a field, or a function.")
        seed = operator.index(seed)
        rest, held = hold_out_stage(self._stage, self.metainfo, size, seed, stratify, group, allow_leaks)
        return self._over(rest), self._over(held)

    def balance(self, threshold: float | None = None) -> "Stream[Sample]":
        """Repeat the samples of rare classes, by the repeat-factor sampling of LVIS. Call it before `map` and `mix`.

        A class that appears in a share f of the samples gets the factor max(1, sqrt(`threshold` / f)). Each sample is
        repeated by the largest factor among its classes, rounded the same way in every epoch. Semantic masks are
        decoded now, to find their classes.

        Args:
            threshold: Classes in a smaller share of the samples than this are repeated. It is above 0 and up to 1. The
                default is the mean of the classes' shares. LVIS uses 0.001.
        """
        if not self.metainfo.classes or not self._kind.classifies:
            raise ValueError("balance needs a stream of images or tiles with named classes.")
        if threshold is not None and not 0 < threshold <= 1:
            raise ValueError(f"threshold is a share of the samples, above 0 and up to 1, not {threshold!r}.")
        return self._over(balance_stage(self._stage, len(self.metainfo.classes), threshold, self._kind))

    def sample(self, weights: "ArrayLike | Callable[[int], ArrayLike]", length: int | None = None) -> "Stream[Sample]":
        """Draw each epoch's samples by weight, with replacement and in random order. Call it after `filter` and `tile`.

        The seed is that of a `shuffle` before or after it. A state resumes exactly if the weights are the same.

        Args:
            weights: A number of 0 or more for each sample, on any scale: `weights[i]` is that of `stream[i]`. Or a
                function from the epoch to such numbers, which a Loader calls in the training process as each pass
                begins. It must give the same on all ranks. In a `mix`, it gets the number of the pass through this
                stream.
            length: The number of samples in an epoch. The default is the stream's.

        Example:
            ```python
            stream = hfvision.stream("shards/coco", "train")
            losses = np.ones(len(stream))  # update these as you train
            hard_first = stream.sample(lambda epoch: losses)
            ```
        """
        count = len(self) if length is None else at_least(1, length, "length")
        return self._over(Sampled(self._stage, self._dataset.actual(0), weights, count, self._dataset.seed))

    def select_classes(self, names: Iterable[str]) -> "Stream[Sample]":
        """Keep only some classes, and number them anew.

        Objects of other classes are dropped, and their pixels in a semantic mask get the ignore index. In
        classification, the images of other classes are dropped, so call it before `map` there.

        Args:
            names: The classes to keep. The first gets label 0.
        """
        return relabel_stream(self, keep_classes(self.metainfo, names))

    def map_classes(self, mapping: Mapping[str, str | None]) -> "Stream[Sample]":
        """Rename, merge or drop classes. The labels keep their order.

        Args:
            mapping: The new name for each old one, such as `{"car": "vehicle", "truck": "vehicle", "kite": None}`.
                Classes that get the same name are merged. None drops a class, as `select_classes` does. Classes that
                are not listed stay.
        """
        return relabel_stream(self, rename_classes(self.metainfo, mapping), renamed=dict(mapping))

    def with_targets(
        self, targets: Mapping[str, Any], *, classes: Sequence[str] | None = None, first_label: int | None = None
    ) -> "Stream[Sample]":
        """Replace the targets of some images, with corrections or pseudo-labels for example. Call it before `tile`.

        No file is changed. To make the new targets last, pass the result to `hfvision.write`.

        It takes what `to_original` gives. So where `max_size` has shrunk an image, a dict of boxes is in the pixels of
        the source. A target or a mask may have the source's size or the stored one. Boxes are clipped to the image, and
        empty ones are dropped. NaN, an inverted box, a box outside the image and a key of several images are refused.

        Args:
            targets: The new target for each image's key. Besides a target of the items' own kind, it may be the name of
                a class, an (H, W) mask, (C, H, W) logits, or a dict. That has `semantic`, or `boxes` ((N, 4) xyxy or
                (N, 5) xyxyr) with `labels` (N,) from 0, and maybe `scores`, `iscrowd`, `masks` and `keypoints`. If
                every image gets one, they may be for another task.
            classes: The name of each label, if these differ from the stream's. Where some images keep their targets,
                the list must begin with the stream's classes.
            first_label: The objects' label for the first class: 1 for torchvision's detectors, and by default 0. It is
                needed if no label is 0 and the predictions seem to count from 1.

        Example:
            ```python
            stream = hfvision.stream("shards/coco", "train")
            targets = {}
            for item in stream:
                targets[item.key] = {"boxes": np.array([[2, 2, 20, 20]]), "labels": [0], "scores": [0.9]}
            pseudo_labelled = stream.with_targets(targets)
            ```
        """
        return self._over(*retarget_stage(self._stage, self.metainfo, targets, classes, first_label))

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
        resolution: float | None = None,
        keep: float = 0.0,
        jitter: bool = False,
    ) -> "Stream[Sample]":
        """Make one sample of each tile of each image.

        Only colour transforms, blur and noise may come before it. They then run on each tile, with its own draws.

        The windows are SAHI's: they run row by row, and the last of each row and column is moved back to end with the
        image. They are found from the stored sizes, so `len()` is exact and no image is decoded.

        A tile has its own `key`, the image's key as `source_key`, and its `window`. `to_original` maps predictions back
        to the whole image. Masks are cropped, boxes are clipped, a rotated box keeps its angle, and keypoints outside
        the tile get visibility 0.

        Args:
            size: The side of a tile, or (height, width), in pixels. None or "auto" takes SAHI's size and overlap for
                each image.
            overlap: The share of a tile that its neighbour covers, from 0 to below 1, as for `prepare_sahi_split`.
            min_area_ratio: An object stays in a tile that holds this share of its box's area, and some of its mask. A
                warning counts the objects that stay in no tile.
            keep_empty: The chance that a tile without objects stays. Their boxes decide, and not their masks, so a tile
                may stay that has a part of a box and no object. `filter(lambda info: len(info["boxes"]))` drops those.
                Below 1, all boxes are read now, and semantic masks without instances are decoded now. A tile of such a
                mask is empty if it has only ignored pixels and background. The background is class 0, if that has no
                name or one such as "background", "void" or "other".
            include_whole: Add each image that has several tiles as one more sample.
            pad: Pad an image that is smaller than a tile to the tile's size, on the right and at the bottom.
            seed: Chooses the empty tiles that stay, and the moves of `jitter`.
            level: Cut the tiles from this level of a pyramidal TIFF. `size` and the annotations are in the pixels of
                that level, while `window` and `to_original` use those of level 0.
            resolution: In the place of `level`, scale each image so that a pixel is this many metres on a georeferenced
                scene, or microns on a slide.
            keep: Leave out glass and no-data. It is the least share of a tile's pixels that are neither white, black
                nor no-data. It is estimated now, from a pyramid's coarse level or else from all pixels.
            jitter: In each epoch, move each window by up to half a step, and choose the empty tiles afresh. Their
                number stays. A window does not move where it would lose all its labels. It is for training only.

        Example:
            ```python
            tiles = hfvision.stream("shards/coco", "train").tile(32, overlap=0.25, keep_empty=0.5)
            print(tiles[0].source_key, tiles[0].window)
            ```
        """
        level = at_least(0, level, "level")
        tiling = Tiling.from_arguments(size, overlap)
        rules = TileRules(tiling, min_area_ratio, keep_empty, include_whole, pad, seed, level, resolution, keep, jitter)
        return tile_stream(self, rules)

    def objects(self, size: int | Sequence[int], padding: float = 1.25, *, as_label: bool = False) -> "Stream[Sample]":
        """Make one sample of each object, for top-down pose estimation or to classify crops.

        A sample shows the image around the object's box, scaled to `size` without distortion, and its target has that
        one object. Crowds are left out. Call it before any transform. An image is decoded once for all its objects.

        Args:
            size: The side of a crop, or (height, width), in pixels.
            padding: The crop is at least this many times as high and as wide as the box. Beyond the image it is black.
                Later transforms see only the crop, so if they zoom out or rotate, pad more and end with `CenterCrop`.
            as_label: Make the object's class the target, for classification.

        Example:
            ```python
            crops = hfvision.stream("shards/coco", "train").objects((256, 192), as_label=True)
            ```
        """
        (padding,) = arguments.numbers(padding, "padding", (1,))
        if padding < 1:
            raise ValueError(f"padding is a factor on the sides of a box, of 1 or more, not {padding!r}.")
        if not self._kind.has_geometry:
            raise ValueError(f"A dataset for {self.metainfo.task} has no objects.")
        rules = CropRules(arguments.size(size), padding, as_label)
        crops = push_down(self._stage, lambda part: ObjectCrops(_check_whole_images(part.stage, "objects"), rules))
        return self._over(crops, rules.metainfo(self.metainfo))

    def clips(self, length: int, stride: int | None = None, *, every: int = 1) -> "Stream[ClipWithTargets]":
        """Make clips of the frames of videos, with a target for each frame. Call it before `map` and `tile`.

        A clip never crosses the end of a video, or a gap in its annotated frames. Frames after the last whole clip are
        left out. Its extras are `video`, `frame` and `frame_numbers`.

        In a batch, `images` is (B, T, C, H, W), `labels` is (B, T) and `semantic` is (B, T, H, W). Each of `targets`
        has the objects of all frames, with their `frame_index` from 0.

        Args:
            length: The number of frames in a clip.
            stride: How many frames later the next clip starts. The default makes clips that do not overlap.
            every: The step between the frames of a clip. It and `stride` count stored frames.

        Example:
            ```python
            clips = hfvision.stream("shards/mot", "train").clips(2, stride=1)
            print(clips[0].image.shape, clips[0].target[1].extras["track_id"])
            ```
        """
        length = at_least(1, length, "length")
        every = at_least(1, every, "every")
        rules = ClipRules(length, length * every if stride is None else at_least(1, stride, "stride"), every)
        if self._kind.classifies in (None, "tags") or self.metainfo.rasters:
            raise ValueError("clips takes frames with objects, masks or one label, and without further rasters.")
        metainfo = msgspec.structs.replace(self.metainfo, task="clips")

        def clip_part(part: Part) -> Stage:
            return Clipped(_check_whole_images(part.stage, "clips"), rules, metainfo)

        return self._over(push_down(self._stage, clip_part), metainfo)

    def views(self, views: ViewSteps) -> "Stream[ViewSet]":
        """Make several differently transformed views of each sample, from one decoding. Call it after all other maps.

        Args:
            views: A transform, or a list of transforms, for each name.

        Returns:
            A stream whose samples are dicts, with an item or a list of items for each name. `batch.views` then has a
            tensor or a list of tensors for each name.

        Example:
            ```python
            views = {"global": T.RandomResizedCrop(224), "local": [T.RandomResizedCrop(96)] * 8}
            loader = hfvision.Loader(hfvision.stream("shards/coco", "train").views(views), batch_size=4)
            assert next(iter(loader)).views["local"][0].shape == (4, 3, 96, 96)
            ```
        """
        return self.map(MakeViews(views))  # type: ignore[return-value]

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
    ) -> "Stream[TensorDict]":
        """Turn each image into a bag of its tiles, for multiple-instance learning.

        A `map` before this transforms the whole image, and a function that is mapped after it gets the bag. A bag holds
        all its tiles in memory, at 12 bytes for an RGB pixel, so very large images need `max_instances`.

        Args:
            size: The side of a tile, or (height, width), in pixels. A smaller image is padded.
            max_instances: Keep at most this many tiles, drawn afresh in each epoch.
            keep: Leaves out background tiles. It is a function of a tile's (h, w, C) pixels, or the least share of its
                pixels that are neither white, black nor no-data. With a share, a pyramid's coarse level first rules out
                the tiles that have less than half of it, so these are never decoded. If no tile is left, the first one
                stays.
            overlap: The share of a tile that its neighbour covers, from 0 to below 1.
            min_area_ratio: An object counts for a tile that holds this share of its box's area. If no tile does, it
                counts for those that hold this share of the largest part that any holds.
            transform: A transform for each tile.
            dist_thr: Add the adjacency matrix `adj`, which joins tiles up to this distance, measured in rows and
                columns. 1 joins four neighbours, and 1.5 joins eight.
            level: Cut the tiles from this level of a pyramidal TIFF, as in `tile`.

        Returns:
            A stream of TensorDicts in torchmil's layout. `X` is (N, C, h, w) float32, from 0 to 1 for uint8 images.
            No-data is 0, and stays 0 under `normalize`. Crowds are not counted as objects.
            `coords` is (N, 2), each tile's row and column. With annotations, `y_inst` is (N,): the largest class in a
            tile's mask, or the largest label of its objects plus 1, with 0 for none and -1 where the mask is all
            ignored. `Y` is the image's label (-1 if it has none), or else the largest of `y_inst`. `adj` is (N, N), and
            sparse above 1,024 tiles.

        Example:
            ```python
            bags = hfvision.stream("shards/coco", "train").bags(16, max_instances=4)
            assert bags[0]["X"].shape == (4, 3, 16, 16)
            ```
        """
        from hfvision.tiling.bags import BagRules, bag_classes

        check_tileable(self.metainfo, "bags")
        if not (keep is None or callable(keep) or 0 <= keep <= 1):
            raise ValueError(f"keep is a function of a tile's pixels, or a share from 0 to 1, not {keep!r}.")
        most = None if max_instances is None else at_least(1, max_instances, "max_instances")
        each_tile = None if transform is None else as_transform(transform)
        rules = BagRules(
            Tiling.from_arguments(size, overlap),
            most,
            keep,
            share(min_area_ratio, "min_area_ratio"),
            each_tile,
            dist_thr,
            at_least(0, level, "level"),
        )
        # A bag scales all uint8 tiles to 0..1, even native ones. Only other dtypes keep their own units.
        is_native = self.metainfo.pixels == "native" and len(self) > 0
        keeps_units = is_native and self._dataset.raw_item(0, 0).lazy_image.dtype != np.uint8
        metainfo = with_classes("bags", bag_classes(self.metainfo), pixels="native" if keeps_units else "rgb")
        return self._over(Bagged(self._stage, rules), metainfo)

    @overload
    def map(self, transform: TransformLike) -> "Stream[Sample]": ...
    @overload
    def map(self, transform: ViewSteps) -> "Stream[ViewSet]": ...
    def map(self, transform: TransformLike | ViewSteps) -> "Stream[Any]":
        """Transform each sample when it is read. The transforms of consecutive maps share one resampling.

        Args:
            transform: A transform, or any function from item to item. If the function has a parameter named `rng`, it
                gets the sample's NumPy generator, and one named `epoch` gets the epoch, whatever their defaults. A
                dict of transforms is the same as `views`.

        Example:
            ```python
            def sometimes_invert(item, rng):
                return item.replace(image=255 - item.image) if rng.random() < 0.5 else item


            stream = hfvision.stream("shards/coco", "train").map(T.Resize(64)).map(sometimes_invert)
            ```
        """
        if self.metainfo.task == "views":
            raise ValueError("views comes after all other maps. Put the step before it, or into each view.")
        return map_stream(self, MakeViews(transform) if isinstance(transform, Mapping) else as_transform(transform))

    @explains(buffer_size="It needs none, as it shuffles positions. Leave it out.")
    def shuffle(self, seed: int = 0, *, lanes: int | None = None) -> "Stream[Sample]":
        """Give each epoch its own order.

        The shards are shuffled and dealt into lanes, which are sequences of shards that the epoch reads side by side.
        Each lane has two shards open at a time.

        Args:
            seed: Decides the order. It also seeds the transforms before and after the shuffle, whose seed is otherwise
                0.
            lanes: The number of lanes. More lanes mix better, and a machine reads only its share of remote shards if it
                has lanes of its own. The default is 16, or 32 from 512 shards and 64 from 1,024. For tiles, each lane
                holds one decoded image, so the default is reduced, to 2 at least, to stay under 600 MB.
        """
        seed = operator.index(seed)
        lanes = None if lanes is None else at_least(1, lanes, "lanes")
        stage = shuffle_stage(self._stage, seed, lanes)
        if lanes is None and self._kind.classifies == "image":
            warn_if_sorted(stage, len(self.metainfo.classes))
        return Stream(replace(self._dataset, stage=stage, seed=seed), self.metainfo)

    def repeat(self, n: int, *, together: bool = False) -> "Stream[Sample]":
        """Repeat the stream. Each copy of a sample gets its own random draws.

        A `shuffle` after this mixes the copies. After a `shuffle`, each copy is a pass of its own.

        Args:
            n: The number of copies.
            together: Put the copies of each sample next to one another, also after a shuffle, so that they share one
                decoding and fall into one step or two. This is repeated augmentation. The Loader's `group_by`, or a
                shuffle after a later `select` or `concat`, separates the copies again.
        """
        return self._over((RepeatedTogether if together else Repeated)(self._stage, at_least(1, n, "n")))

    def cache(self, limit: int | str = "4GB", *, folder: str | os.PathLike[str] | None = None) -> "Stream[Sample]":
        """Keep images and masks once they are decoded, so that later epochs do not decode them again.

        Transforms still draw afresh, wherever `cache` stands among the other methods. Batches and saved states are the
        same with it and without. Remote shards are still downloaded, into a cache of their own.

        The workers of a Loader share the cache. On Linux, so do one user's ranks that have the same shards, `limit` and
        `folder`, unless they run in separate containers. The system frees it when the last of these processes ends or
        is killed, so it does not last from one run to the next.

        Args:
            limit: The most that it takes, in bytes or as text such as "16GB". An RGB image takes 3 bytes a pixel, and
                space is taken only as the cache fills. Nothing is evicted: if a third of the images fit, a third of the
                decoding is saved.
            folder: Keep it on the local disk of this folder, and not in memory.
        """
        place = None if folder is None else Path(folder).absolute()
        if place:
            place.mkdir(parents=True, exist_ok=True)
        lengths = {str(source.identity): source.length for source in sources(self._stage)}
        return self._over(with_store(self._stage, cache_for(lengths, parse_size(limit, "limit"), place)))

    def at_epoch(self, epoch: int) -> "Stream[Sample]":
        """Fix the stream at the order and the random draws of one epoch.

        `stream.at_epoch(3)[i]` is the sample that a Loader has at position `i` of epoch 3. Streams made
        from the result stay at that epoch, and a Loader or a stock DataLoader repeats it in every pass.

        Args:
            epoch: The epoch, counted from 0.
        """
        return Stream(replace(self._dataset, fixed=at_least(0, epoch, "epoch")), self.metainfo)

    def select(self, indices: Iterable[int]) -> "Stream[Sample]":
        """Keep the samples at some positions, so that `stream.select(indices)[i]` is `stream[indices[i]]`.

        They are the same samples in every epoch, also after a shuffle, and their transforms draw afresh in each. A
        transform that mixes images, such as `Mosaic`, takes the other images from the selection, so its results differ.

        Args:
            indices: The positions, in the order wanted. A position that is given twice has the same draws both times,
                unless a `shuffle` follows.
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
        return self._over(Selection.of(self._stage, positions, self._dataset.actual(0)))

    def to_ray(self) -> "ray.data.Dataset":
        """Make a lazy `ray.data.Dataset`, whose tasks read, tile and transform their own parts of the stream.

        It has the samples of epoch 0, or of `at_epoch`. Every node must reach the source.

        Returns:
            A dataset whose rows have the columns of a shard, with `image` as an (H, W, C) array and `bbox` as xywh in
            pixels. A tile also has `source_key` and `window`. `metainfo` is text, by which `hfvision.write` knows the
            classes.
        """
        return ray_dataset(self._dataset, self.metainfo)

    def _over(self, stage: Stage, metainfo: Metainfo | None = None) -> "Stream[Any]":
        return Stream(replace(self._dataset, stage=stage), metainfo or self.metainfo)

    def _position(self, index: int) -> int:
        if isinstance(index, slice):
            raise TypeError("A stream takes one position, no slice. For a part of it, use select, hold_out or filter.")
        position = operator.index(index)
        if not -len(self) <= position < len(self):
            raise IndexError(f"There is no item {position} in a stream of {len(self)}.")
        return position % len(self)


def _describe(stage: Stage) -> str:
    """Tell in one line what a stage and those beneath it do, from the source on."""
    if isinstance(stage, Rows):
        return stage.split or "rows"
    label = repr(stage.transform) if isinstance(stage, Mapped) else type(stage).__name__.strip("_").lower()
    below = list(map(_describe, stage.parents))
    return f"{label}({', '.join(below)})" if len(below) > 1 else " > ".join((*below, label))


def dataset_of(stream: Stream[Any]) -> SeededDataset:
    """Give other modules the stream's internals. This is a function because a method would look public."""
    return stream._dataset


def map_stream(stream: Stream[Any], transform: Transform, part: ItemPart = "item") -> Stream[Any]:
    """Map a transform that is given only `part` of each item."""
    # A function of the image cannot reach the target, and must keep the size that boxes or masks have.
    of_image = Change.PIXELS if stream._kind.has_geometry else Change.COORDINATES
    change = change_of(transform, of_image if part == "image" else Change.ANYTHING)
    return stream._over(Mapped(stream._stage, transform, change), transform._metainfo(stream.metainfo))


def tile_stream(stream: Stream[Sample], rules: TileRules) -> Stream[Sample]:
    """Do `Stream.tile` with rules that have been made."""
    check_tileable(stream.metainfo)
    if stream._stage.traits.change > Change.COLORS:
        raise ValueError(
            "tile finds its windows in the stored images, so only colour transforms may come before it. Call tile "
            "before map, and give a hook's transform to that map. To tile resized images, write them first."
        )

    def tile_part(part: Part) -> Stage:
        return Tiled(_check_whole_images(part.stage, "tile"), rules)

    # Which tiles are empty depends on the classes, so a change of those must come before the tiles too.
    return stream._over(push_down(_relabel_first(stream._stage), tile_part, beneath_maps=True))


def _relabel_first(stage: Stage) -> Stage:
    """Move each change of classes beneath the colour transforms before it, which leaves the samples as they are."""
    if not stage.traits.change or isinstance(stage, Pinned):
        return stage
    stage = stage.with_parents([_relabel_first(parent) for parent in stage.parents])
    if not isinstance(stage, Relabeled):
        return stage
    return push_down(stage.parent, lambda part: stage.with_parents([part.stage]), beneath_maps=True)


def _check_whole_images(stage: Stage, method: str) -> Stage:
    if not stage.traits.has_columns or stage.traits.change or stage.traits.shared_decoding:
        raise ValueError(f"{method} finds its windows in the index, so it comes once, and before map or any hook.")
    return stage


def relabel_stream(
    stream: Stream[Sample], metainfo: Metainfo, without: Collection[str] = (), renamed: Mapping[str, str | None] = {}
) -> Stream[Sample]:
    """Give the stream the classes of `metainfo`, and drop the parts of its targets that `without` names."""
    kind = stream._kind
    if not kind.gives_items:
        task = stream.metainfo.task
        raise ValueError(f"The classes of {task} cannot be changed. Select or join before the {task} are made.")
    relabeling = Relabeling(stream.metainfo, metainfo, without, renamed)
    if stream.metainfo.task == "soft_labels" and GONE in relabeling.labels:
        raise ValueError("Mixed images cannot lose a class. Choose the classes before the step that mixes.")

    def relabel(part: Part) -> Stage:
        stage = Relabeled(part.stage, relabeling)
        drops_images = (kind.classifies == "image" or stage.traits.gives_single_objects) and GONE in relabeling.labels
        return without_gone(stage, kind) if drops_images else stage

    return stream._over(push_down(stream._stage, relabel), metainfo)
