from collections import Counter

import numpy as np
import pytest
import torch

import hfvision
from hfvision import transforms as T
from hfvision.data import file_raster
from tests.support.batches import keys, ranks, steps
from tests.support.painted import COLORS, painted_stream


@pytest.fixture(scope="module")
def stream(tmp_path_factory):
    return painted_stream(tmp_path_factory.mktemp("painted") / "out")


@pytest.fixture
def decodings(monkeypatch):
    monkeypatch.setattr("hfvision.streams.shared_rasters._TINY_PIXELS", 0)
    count, decode = Counter(), file_raster.decode_photo
    monkeypatch.setattr(file_raster, "decode_photo", lambda *given: count.update("n") or decode(*given))
    return count


def test_ten_views_come_from_one_decoding(stream, decodings):
    views = stream.shuffle(1).views(hfvision.recipes.dino(32, 16))
    batches = list(hfvision.Loader(views, 5, normalize=(0, 1)))
    assert decodings["n"] == 13
    shapes = {name: [tuple(own.shape) for own in view] for name, view in batches[0].views.items()}
    assert shapes == {"global": [(5, 3, 32, 32)] * 2, "local": [(5, 3, 16, 16)] * 8}
    assert len({own.numpy().tobytes() for own in batches[0].views["local"]}) == 8
    for batch, other in zip(batches, hfvision.Loader(views, 5, 2, normalize=(0, 1)), strict=True):
        torch.testing.assert_close(batch.views, other.views, rtol=0, atol=0)
    moved = batches[0].to("meta")
    assert moved.images is moved.views["global"][0] and moved.views["local"][7].is_meta


def test_each_view_has_its_own_targets(stream, tmp_path):
    views = stream.map({"plain": T.Compose([]), "mirror": T.RandomHorizontalFlip(1)})
    batch = hfvision.collate([views[0]])
    (plain,), (mirror,) = (batch.view_batches[name].targets for name in ("plain", "mirror"))
    assert torch.equal(mirror["masks"], plain["masks"].flip(2)) and torch.equal(
        batch.views["mirror"], batch.images.flip(3)
    )
    with pytest.raises(TypeError, match="Views are not stored"):
        hfvision.write(views, tmp_path / "out", progress=False)
    with pytest.raises(ValueError, match="after all other maps"):
        views.map(T.Pad(1))


def test_each_object_is_a_sample_in_the_middle_of_its_crop(stream, decodings):
    crops = stream.objects((64, 48), padding=1.25)
    assert len(crops) == 26 and not decodings
    for number, crop in enumerate(crops):
        whole = stream[number // 2].target[number % 2]
        left, top, right, bottom = crop.target.boxes[0]
        assert ((left + right) / 2, (top + bottom) / 2, right - left) == pytest.approx((24, 32, 48 / 1.25), abs=1e-3)
        np.testing.assert_allclose(crop.to_original(crop.target).keypoints, whole.keypoints, atol=1e-3)
        assert all(
            (crop.image[round(y), round(x)] == COLORS[whole.labels[0]]).all() for x, y, _ in crop.target.keypoints[0]
        )
    assert [item.key for item in crops.select_classes(["colour 3"])] == ["image 1@1"]
    labelled = stream.shuffle(1).objects(16, as_label=True)
    decodings.clear()
    assert sorted(label for batch in hfvision.Loader(labelled, 4) for label in batch.labels.tolist()) == list(range(26))
    assert decodings["n"] == 13
    assert steps(*ranks(labelled, 2, 4, 2)) == steps(*ranks(labelled, 1, 4))


@pytest.mark.parametrize("shuffles_first", [False, True])
def test_repeated_augmentation(shuffles_first, stream, decodings):
    repeated = (
        stream.shuffle(1).repeat(3, together=True) if shuffles_first else stream.repeat(3, together=True).shuffle(1)
    )
    loader = hfvision.Loader(repeated.map(T.RandomResizedCrop(20, (0.5, 1))), 3)
    first = steps(loader)
    assert decodings["n"] == 13
    assert all(len({key for key, *_ in step}) == 1 and len(set(step)) == 3 for step in first)
    assert len(first) == 13 and keys(loader) != keys(loader)
