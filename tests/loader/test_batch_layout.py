"""All batches of a stream have the same fields in the same places, and no-data never reaches a model."""

import numpy as np
import pytest
import torch

import hfvision
from hfvision import BoxTarget, ImageWithBoxes, ImageWithLabel, Loader
from tests.support.images import texture


def scene(key, count, **extras):
    boxes = [[1, 1, 5 + number, 4] for number in range(count)]
    return ImageWithBoxes(texture(9, 12), BoxTarget(boxes, [0] * count, (9, 12), extras=extras), key=key)


def written(folder, items, **options):
    hfvision.write(items, folder, classes=["a"], progress=False, **options)
    return hfvision.stream(folder)


def layout(batch):
    targets = {(name, value.dtype, value.shape[1:]) for target in batch.targets for name, value in target.items()}
    return frozenset(targets), frozenset((name, type(value)) for name, value in batch.extras.items())


def rich(key, length=4):
    fields = {"score": np.array([0.5, 0.25]), "track": np.array([7, 8]), "text": np.array(["x", "y"])}
    return scene(key, 2, weight=1.5, tokens=[4] * length, **fields)


@pytest.fixture(params=["concat", "nulls", "with_targets"])
def uneven(request, tmp_path):
    plain = [scene("p0", 1), scene("p1", 0), scene("p2", 0), scene("p3", 3)]
    if request.param == "nulls":
        return written(tmp_path, [rich("r0"), rich("r1", 5), *plain])
    if request.param == "concat":
        return hfvision.concat(written(tmp_path / "a", [rich("r0"), rich("r1")]), written(tmp_path / "b", plain))
    stream = written(tmp_path, [scene("r0", 1), scene("r1", 1), *plain])
    return stream.with_targets({key: rich(key).target for key in ("r0", "r1")})


def test_fields_that_some_samples_lack_have_one_place(uneven):
    assert len({layout(batch) for size in (1, 2, 3) for batch in Loader(uneven, size)}) == 1
    (batch,) = Loader(uneven, 6)
    assert batch.targets[0]["score"].tolist() == [0.5, 0.25] and batch.targets[5]["score"].isnan().all()
    assert [target["track"].tolist() for target in batch.targets[1:4]] == [[7, 8], [-1], []]
    assert batch.extras["weight"] == [1.5, 1.5, None, None, None, None]
    assert list(batch.extras["text"][1]) == ["x", "y"] and batch.extras["text"][2] is None


def test_fields_that_all_samples_have_are_stacked(tmp_path):
    (batch,) = Loader(written(tmp_path, [rich("a"), rich("b")]), 2)
    assert batch.extras["tokens"].shape == (2, 4) and batch.targets[1]["weight"] == 1.5


def test_collate_keeps_the_objects_numbers_in_the_targets():
    batch = hfvision.collate([scene("p", 1), rich("r"), scene("e", 0, score=np.array([], str))])
    assert [len(target["score"]) for target in batch.targets] == [1, 2, 0] and "score" not in batch.extras


@pytest.mark.parametrize("batch_transform", [None, lambda batch: batch])
@pytest.mark.parametrize(
    ("dtype", "marks"),
    [(np.int16, (-32768, -9999)), (np.uint16, (65535, 0)), (np.float32, (np.nan, -3.4e38))],
)
def test_no_data_is_0_after_normalize(tmp_path, dtype, marks, batch_transform):
    items = []
    for number, mark in enumerate(marks):
        bands = np.full((3, 5, 2), 1300, dtype)
        bands[number, 1:, 0] = mark
        nodata = None if np.isnan(mark) else mark
        items.append(ImageWithLabel(bands, 0, key=str(number), nodata=nodata, rasters={"before": bands[::-1]}))
    stream = written(tmp_path, items, pixels="native")
    (batch,) = Loader(stream, 2, normalize=(1000, 300), batch_transform=batch_transform)
    expected = torch.ones(2, 2, 3, 5)
    expected[0, 0, 0, 1:] = expected[1, 0, 1, 1:] = 0
    torch.testing.assert_close(batch.images, expected)
    torch.testing.assert_close(batch.rasters["before"], expected.flip(2))


def test_a_field_in_one_of_many_shards_is_known_to_all_batches(tmp_path):
    items = [rich("r", 3) if number == 1 else scene(f"p{number}", 1) for number in range(30)]
    stream = written(tmp_path, items, shard_size=100, num_workers=0)
    assert len(list(tmp_path.glob("**/*.arrow"))) >= 30
    assert len(set(map(layout, Loader(stream, 1)))) == 1


def test_batches_without_a_mixed_sample_have_the_same_extras(tmp_path):
    stream = written(tmp_path, [scene(f"p{number}", 1) for number in range(12)])
    batches = list(Loader(stream.map(hfvision.transforms.RandomApply([hfvision.transforms.Mosaic(16)])), 1))
    assert {batch.extras["mixed_with"][0] is None for batch in batches} == {False, True}
