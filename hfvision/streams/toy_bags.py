"""Bags that are drawn from the images of a classification stream."""

import copy
import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from hfvision.codecs.encoded import PixelStore
from hfvision.data.metainfo import with_classes
from hfvision.errors import at_least, share
from hfvision.streams.seeded_dataset import SeededDataset
from hfvision.streams.stages.base import Source, Stage, Traits, identity_details, number_column, with_store
from hfvision.streams.stream import Stream, dataset_of
from hfvision.targets.bags import Bag
from hfvision.targets.registry import task_kind
from hfvision.targets.whole_image import NO_LABEL
from hfvision.tiling.bags import stack_images
from hfvision.transforms import arguments
from hfvision.transforms.base import Context
from hfvision.utils import key_of


def toy_bags(
    stream: Stream[Any],
    obj_labels: Iterable[int | str],
    num_bags: int,
    bag_size: int | Sequence[int],
    pos_class_prob: float = 0.5,
    seed: int = 0,
) -> Stream[TensorDict]:
    """Draw bags from the images of a classification stream, to try multiple-instance learning.

    A bag is positive if it holds an image of one of `obj_labels`. It has the same members in every epoch.

    Args:
        stream: A classification stream whose images have one size.
        obj_labels: The positive classes, as labels or names.
        num_bags: The number of bags.
        bag_size: The number of images in a bag, or a range (min, max) that excludes max.
        pos_class_prob: The exact share of positive bags. In such a bag, at least one image is positive, and otherwise
            fewer than half are.
        seed: Chooses the members.

    Returns:
        A stream of bags, each with `X` (N, C, H, W) float32, `y_inst` (N,) and the label `Y`, which is 0 or 1.
    """
    if task_kind(stream.metainfo).classifies != "image":
        raise ValueError(f"Toy bags are made of a classification stream, not of one for {stream.metainfo.task}.")
    classes = stream.metainfo.classes
    sizes = arguments.sides(bag_size, "bag_size")
    least, beyond = sizes if len(sizes) == 2 else (sizes[0], sizes[0] + 1)
    wanted = [classes.index(label) if label in classes else label for label in obj_labels]
    if not wanted or not all(label in range(len(classes)) for label in wanted) or least >= beyond:
        raise ValueError(
            f"obj_labels must be among the {len(classes)} classes, and bag_size one number or a rising pair."
        )
    dataset = dataset_of(stream)
    labels = _labels(dataset.stage)
    is_wanted = np.isin(labels, wanted)
    pools = np.flatnonzero(~is_wanted & (labels >= 0)), np.flatnonzero(is_wanted)
    if not all(map(len, pools)):
        raise ValueError("The stream needs images of obj_labels, and images of other classes.")
    positive = int(at_least(1, num_bags, "num_bags") * share(pos_class_prob, "pos_class_prob"))
    stage = _ToyBags(dataset.stage, pools, num_bags, positive, (least, beyond), seed)
    return Stream(SeededDataset(stage, seed, dataset.fixed), with_classes("bags", ("negative", "positive")))


def _labels(stage: Stage) -> np.ndarray:
    """Read the label of each position in cycle 0. It is below 0 where there is none."""
    if stage.traits.has_columns:
        labels = (number_column(stage, block, "label") for block in range(len(stage.block_sizes)))
        return np.concatenate([np.zeros(0, np.int64), *labels])
    targets = (stage.raw_item(position, 0).target for position in range(stage.length))
    return np.array([NO_LABEL if label is None else label for label in targets])


class _ToyBags(Source):
    """Bags that have the same members in every cycle. Their transforms draw afresh.

    The members come from anywhere in `instances`, so that is no parent: it has no bearing on blocks, lanes or spans.
    `pools` are the positions of the negative and of the positive instances, and `sizes` leaves out its top.
    """

    traits = Traits(has_columns=False)

    def __init__(
        self,
        instances: Stage,
        pools: Sequence[np.ndarray],
        count: int,
        positive: int,
        sizes: tuple[int, int],
        seed: int,
    ) -> None:
        self._instances = instances
        self._pools = pools
        self._sizes = sizes
        self._seed = seed
        self._is_positive = np.random.default_rng(key_of(seed)).permutation(count) < positive
        self.block_sizes = np.array([count], np.int64)
        self._settings = [count, positive, [int(size) for size in sizes], str(seed), [len(pool) for pool in pools]]
        self.details = [hashlib.sha256(pools[1].astype("<i8").tobytes()).hexdigest(), *identity_details(instances)]

    @property
    def identity(self) -> list[Any]:
        return ["toy bags", *self._settings, self._instances.identity]

    def with_store(self, store: PixelStore) -> Source:
        stage = copy.copy(self)
        stage._instances = with_store(self._instances, store)
        return stage

    def raw_item(self, position: int, cycle: int) -> Bag:
        """Describe a bag without reading its members. Only the length of `X` counts."""
        _, negatives, positives = self._counts(position)
        return Bag(f"bag/{position:05d}", {"X": range(negatives + positives), "Y": int(positives > 0)})

    def item(self, position: int, cycle: int, context: Context) -> Bag:
        rng, *counts = self._counts(position)
        order = rng.permutation(sum(counts))
        members = [rng.choice(pool, n, n > len(pool)) for pool, n in zip(self._pools, counts, strict=True) if n]
        items = (self._instances.item(member, 0, context) for member in np.concatenate(members)[order].tolist())
        labels = torch.tensor(order >= counts[0]).long()
        fields = TensorDict({"X": stack_images(items), "Y": labels.max(), "y_inst": labels})
        return Bag(self.raw_item(position, cycle).key, fields)

    def _counts(self, position: int) -> tuple[np.random.Generator, int, int]:
        """Draw how many members are negative and how many positive. Return the bag's generator, then those counts."""
        rng = np.random.default_rng(key_of(self._seed, position))
        size = int(rng.integers(*self._sizes))
        positives = int(rng.integers(1, max(size // 2, 2))) if self._is_positive[position] else 0
        return rng, size - positives, positives
