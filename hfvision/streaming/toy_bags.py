"""Bags that are drawn from the images of a classification stream."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from hfvision.hashing import key_of
from hfvision.items.metainfo import with_classes
from hfvision.pipeline import arguments
from hfvision.streaming.stages import Draws, Stage
from hfvision.streaming.stream import Stream
from hfvision.tiling.bags import stacked_images
from hfvision.validation import at_least, share


def toy_bags(
    stream: Stream,
    obj_labels: Iterable[int | str],
    num_bags: int,
    bag_size: int | Sequence[int],
    pos_class_prob: float = 0.5,
    seed: int = 0,
) -> Stream:
    """Bags of the images of a classification stream. A bag is positive if it holds an image of one of `obj_labels`.

    Args:
        obj_labels: Labels, or names of classes.
        bag_size: One number, or (min, max) with the max left out.
        pos_class_prob: The exact share of positive bags. Fewer than half of such a bag's images are positive, or one.
    """
    if stream.metainfo.task != "classification":
        raise ValueError(f"Toy bags are made of a classification stream, not of one for {stream.metainfo.task}.")
    classes, sizes = stream.metainfo.classes, arguments.sides(bag_size, "bag_size")
    wanted = [classes.index(label) if label in classes else label for label in obj_labels]
    if not wanted or not all(label in range(len(classes)) for label in wanted) or sizes[0] >= (*sizes, np.inf)[1]:
        raise ValueError(
            f"obj_labels must be among the {len(classes)} classes, and bag_size one number or a rising pair."
        )
    labels = _labels(stream._stage, len(stream))
    pools = np.flatnonzero(~np.isin(labels, wanted) & (labels >= 0)), np.flatnonzero(np.isin(labels, wanted))
    if not all(map(len, pools)):
        raise ValueError("The stream needs images of obj_labels, and images of other classes.")
    positive = int(at_least(1, num_bags, "num_bags") * share(pos_class_prob, "pos_class_prob"))
    stage = ToyBags(stream._stage, pools, num_bags, positive, (sizes[0], (*sizes, sizes[0] + 1)[1]), seed)
    return Stream(stage, with_classes("bags", ("negative", "positive")), seed)


def _labels(stage: Any, count: int) -> np.ndarray:
    """Of each position in epoch 0, and below 0 where there is none."""
    if hasattr(stage, "column"):
        return np.concatenate([stage.column(block, "label") for block in range(len(stage.block_sizes))])
    return np.array([-1 if (label := stage.item(i, 0, None).target) is None else label for i in range(count)])


class ToyBags:
    """A bag has the same members in every epoch. Their transforms draw afresh."""

    runs = None
    lane_count = 1

    def __init__(
        self, before: Stage, pools: Sequence[np.ndarray], count: int, positive: int, sizes: tuple[int, int], seed: int
    ) -> None:
        """`pools` are the positions of the negative and of the positive instances; `sizes` leaves out its top."""
        self._before, self._pools, self._sizes, self._seed = before, pools, sizes, seed
        self._is_positive = np.random.default_rng(key_of(seed)).permutation(count) < positive
        self.block_sizes = np.array([count], np.int64)
        self._facts = [count, positive, [int(size) for size in sizes], str(seed), [len(pool) for pool in pools]]

    @property
    def identity(self) -> list[Any]:
        return ["toy bags", *self._facts, self._before.identity]

    def item(self, position: int, epoch: int, rng: Draws) -> Any:
        choice = np.random.default_rng(key_of(self._seed, position))
        size = int(choice.integers(*self._sizes))
        positives = int(choice.integers(1, max(size // 2, 2))) if self._is_positive[position] else 0
        if rng is None:
            return {"key": f"bag/{position:05d}", "instances": size, "Y": int(positives > 0)}
        counts, order = (size - positives, positives), choice.permutation(size)
        members = np.concatenate(
            [choice.choice(p, n, n > len(p)) for p, n in zip(self._pools, counts, strict=True) if n]
        )
        labels = torch.tensor(order >= counts[0]).long()
        images = stacked_images(self._before.item(member, 0, rng) for member in members[order].tolist())
        return TensorDict({"X": images, "Y": labels.max(), "y_inst": labels})
