"""A new kind of target needs its own classes and one entry in the table. This one has points, as for counting."""

from dataclasses import dataclass

import numpy as np
import pytest

import hfvision
from hfvision import transforms as T
from hfvision.targets.base import BatchFields, TargetKind
from hfvision.targets.registry import KINDS, to_row
from hfvision.transforms.history import stored_item
from tests.support.batches import build_classes


@dataclass
class Points:
    xy: np.ndarray
    canvas_size: tuple


class ImageWithPoints(hfvision.Item):
    target_type = Points


class Counting(TargetKind):
    item_class = ImageWithPoints
    column = "points"
    classifies = "objects"

    def read_target(self, row, metainfo):
        return Points(np.reshape(row["points"], (-1, 2)), (row["height"], row["width"]))

    def columns(self, item):
        return {"points": item.target.xy.tolist()}

    def warp(self, target, chain):
        xy = chain.forward(target.xy)
        return Points(xy[((xy >= 0) & (xy < chain.size[::-1])).all(axis=1)], chain.size)

    def batch_fields(self, items, canvas):
        points = [item.target.xy for item in items]
        return BatchFields(objects={"points": np.concatenate(points)}, counts=list(map(len, points)))


@pytest.fixture(autouse=True)
def in_the_table(monkeypatch):
    monkeypatch.setitem(KINDS, "counting", Counting())


def with_points(item):
    return ImageWithPoints(item.image, Points(np.array([[4.0, 5], [25, 12]]), item.size), key=item.key)


@pytest.fixture
def stream(tmp_path):
    """Of 20x30 images."""
    return hfvision.stream(build_classes(tmp_path, {"cat": 2})).map(with_points)


def test_it_follows_transforms_into_a_batch_and_comes_back(stream):
    moved = stream.map(T.Compose([T.RandomHorizontalFlip(1), T.Resize((40, 90))]))
    (batch,) = hfvision.Loader(moved, 2)
    assert [target["points"].tolist() for target in batch.targets] == [[[78, 10], [15, 24]]] * 2
    np.testing.assert_allclose(moved[0].to_original(moved[0].target).xy, [[4, 5], [25, 12]])


def test_it_is_cut_into_tiles(stream):
    item = stream[0]
    tiles = hfvision.prepare_sahi_split(item, (20, 15), 0).crop(item)
    assert [tile.target.xy.tolist() for tile in tiles] == [[[4, 5]], [[10, 12]]]


def test_it_becomes_a_row_and_an_item_again(stream):
    row = to_row(stream[0]) | {"image": stream[0].lazy_image}
    assert stored_item(row, hfvision.Metainfo(task="counting")).target.xy.tolist() == [[4, 5], [25, 12]]
