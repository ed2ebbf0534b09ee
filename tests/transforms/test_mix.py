from collections import Counter

import cv2
import datasets
import numpy as np
import pytest
import webdataset

import hfvision
from hfvision import DataWarning
from hfvision import transforms as T
from hfvision.data import file_raster
from tests.support.batches import ranks, steps
from tests.support.painted import COLORS, painted_stream
from tests.support.server import serve


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("painted")


@pytest.fixture(scope="module")
def stream(folder):
    return painted_stream(folder / "objects", format="tar")


def inner(mask):
    return cv2.erode(mask.astype(np.uint8), np.ones((5, 5), np.uint8), borderValue=0) > 0


def shows(image, label):
    return (np.abs(image.astype(int) - COLORS[label]) <= 2).all(axis=2)


def partners(stream):
    return [item.extras["mixed_with"] for item in stream]


WARP = T.RandomAffine(25, (0.1, 0.1), (0.8, 1.4), 8, fill=114)
PIPELINES = {
    "mosaic": [T.Mosaic((96, 128))],
    "all": [T.Mosaic(128), WARP, T.CenterCrop((120, 150)), T.CopyPaste(), T.RandomHorizontalFlip()],
    "paste first": [T.RandomHorizontalFlip(), T.CopyPaste(), T.Mosaic(128), T.RandomRotate90(), WARP],
    "cut": [T.CutMix(), T.RandomResizedCrop((100, 140), (0.5, 1))],
    "bent": [T.Mosaic(128), T.RandomPerspective(0.2, 1)],
}


@pytest.mark.parametrize("semantic", [False, True])
@pytest.mark.parametrize("name", PIPELINES)
def test_painted_objects_stay_under_their_masks_boxes_and_keypoints(name, semantic, tmp_path):
    mixed = painted_stream(tmp_path / "out", semantic=semantic).shuffle(1).map(T.Compose(PIPELINES[name]))
    checked = 0
    for item in mixed:
        objects = item.target.instances if semantic else item.target
        for label in range(26):
            own = objects[objects.labels == label]
            painted, masked = shows(item.image, label), own.masks.any(axis=0)
            assert painted[inner(masked)].mean() > 0.99 if inner(masked).any() else True
            assert masked[inner(painted)].all()
            assert not semantic or (item.target.semantic[inner(painted)] == label).all()
            for mask, box, keypoints in zip(own.masks, own.boxes, own.keypoints, strict=True):
                assert not inner(mask).any() or np.abs(hfvision.ops.masks_to_boxes(mask[None])[0] - box).max() <= 1.5
                near = cv2.dilate(mask, np.ones((3, 3), np.uint8))
                assert all(near[round(y - 1e-3), round(x - 1e-3)] for x, y, visibility in keypoints if visibility == 2)
            checked += inner(painted).sum()
    assert checked > 10_000


def test_rotated_boxes_enclose_their_objects_in_a_turned_mosaic(stream):
    for item in stream.map(T.Compose([T.Mosaic(128), T.RandomRotation(60, rotated_boxes=True)])):
        for corners, label in zip(item.target.corners, item.target.labels, strict=True):
            inside = cv2.fillPoly(np.zeros(item.size, np.uint8), [corners.round().astype(int)], 1)
            assert inside[inner(shows(item.image, label))].all()


def test_a_fused_mosaic_is_the_one_of_separate_steps_and_decodes_only_what_shows(stream, monkeypatch):
    steps = [T.Mosaic(128), WARP, T.CenterCrop(100)]
    for fused, plain in zip(stream.map(T.Compose(steps)), stream.map(T.Compose(steps, fuse=False)), strict=True):
        assert np.abs(fused.image.astype(int) - plain.image).mean() < 3
    decoded, decode = [], file_raster.decode_photo
    monkeypatch.setattr(file_raster, "decode_photo", lambda *given: decoded.append(1) or decode(*given))
    item = stream.map(
        T.Compose([T.Mosaic(128, center_range=(0.5, 0.5)), lambda own: T.functional.crop(own, 70, 70, 40, 40)])
    )[0]
    assert len(item.target) <= 2 and not decoded
    assert item.image.shape == (40, 40, 3) and len(decoded) == 1


@pytest.mark.parametrize("step", [T.MixUp(), T.CutMix(), T.Mosaic((20, 30))], ids=lambda step: type(step).__name__)
def test_soft_labels_are_the_shares_of_the_images(step, tmp_path):
    pixels = [np.full((20, 30, 3), 255 * np.eye(3)[number % 3], np.uint8) for number in range(9)]
    items = [hfvision.ImageWithLabel(own, number % 3) for number, own in enumerate(pixels)]
    stream = hfvision.stream(hfvision.write(items, tmp_path / "out", classes=list("rgb"), progress=False))
    (batch,) = hfvision.Loader(stream.map(step), 9)
    colour = batch.images.float() * (batch.images != 114).any(dim=1, keepdim=True)
    shown = colour.sum(dim=(2, 3))
    np.testing.assert_allclose(batch.labels, shown / shown.sum(dim=1, keepdim=True), atol=0.005)
    assert (batch.labels.amax(dim=1) < 0.95).any()


def test_partners_are_fresh_have_had_the_steps_before_and_are_never_held_out(stream):
    rest, held = stream.shuffle(2).hold_out(4)
    mixed = rest.map(T.Compose([lambda item: item.replace(key=item.key.upper()), T.Mosaic(32)]))
    first, second = ({item.key: item.extras["mixed_with"] for item in mixed.at_epoch(epoch)} for epoch in range(2))
    assert first != second and all(len({key, *others}) == 4 for key, others in first.items())
    assert {key for others in [*first.values(), *second.values()] for key in others} <= first.keys()
    assert not {item.key.upper() for item in held} & first.keys()


def test_a_decoding_serves_several_samples(tmp_path, monkeypatch):
    stream = painted_stream(tmp_path / "out", 300).filter(lambda info: info["height"] * info["width"] > 0).shuffle(1)
    monkeypatch.setattr("hfvision.streams.shared_rasters._TINY_PIXELS", 0)
    decoded, decode = Counter(), file_raster.decode_photo
    monkeypatch.setattr(file_raster, "decode_photo", lambda *given: decoded.update("n") or decode(*given))
    assert sum(map(len, hfvision.Loader(stream.map(T.Mosaic(32)), 10))) == 300
    assert 300 <= decoded["n"] < 400


def test_yolo_resumes_on_other_ranks_across_the_epoch_where_mosaic_closes(stream):
    mixed = stream.shuffle(5).map(hfvision.recipes.yolo(64, close_at=2, mixup=0.3, copy_paste=0.3))
    whole = hfvision.Loader(mixed, 6, 2)
    expected = [steps(whole) for _ in range(3)]
    (first,) = ranks(mixed, 1, 6)
    first.set_epoch(1)
    next(iter(first))
    resumed = ranks(mixed, 3, 6, 1)
    for loader in resumed:
        loader.load_state_dict(first.state_dict())
    assert [steps(*resumed), steps(*resumed)] == [expected[1][1:], expected[2]]
    assert ["mixed_with" in mixed.at_epoch(epoch)[0].extras for epoch in range(4)] == [True, True, False, False]


def test_remote_shards_give_the_same_mosaics(stream, folder, tmp_path):
    with serve(folder) as server:
        remote = hfvision.stream(f"{server.url}/objects", cache_dir=tmp_path / "cache")
        here, there = (steps(*ranks(own.shuffle(1).map(T.Mosaic(32)), 2, 4)) for own in (stream, remote))
    assert here == there


def test_a_skipped_or_bad_image_is_no_partner(stream, tmp_path):
    loader = hfvision.Loader(
        hfvision.concat(stream.map(T.Mosaic(32)), stream.map(T.Mosaic(32))).shuffle().map(T.MixUp()),
        4,
        skip_keys=["image 1"],
    )
    assert "image 1" not in {key for batch in loader for own in batch.extras["mixed_with"] for key in own}
    damaged = painted_stream(tmp_path / "out", 30)
    shard = next((tmp_path / "out").glob("*.arrow"))
    data = bytearray(shard.read_bytes())
    data[data.index(b"IDAT") + 20] ^= 255
    shard.write_bytes(data)
    with pytest.warns(DataWarning, match="Skipped a sample"):
        loader = hfvision.Loader(damaged.shuffle().map(T.Mosaic(32)), 5, on_error="skip")
        batches = [batch for _ in range(12) for batch in loader]
    shown = {key for batch in batches for own in [batch.keys, *batch.extras["mixed_with"]] for key in own}
    assert "image 0" not in shown and 200 < sum(batch.valid.sum() for batch in batches) < 348


def test_there_is_no_way_back_from_a_mosaic_but_from_a_paste(stream):
    with pytest.raises(ValueError, match=r"Mosaic.*no way back"):
        stream.map(T.Mosaic(32))[0].to_original(np.zeros((1, 4)))
    item = stream.map(T.Compose([T.RandomHorizontalFlip(1), T.CopyPaste()]))[0]
    assert item.to_original(np.array([[0.0, 1, 2, 3]])).tolist() == [[item.size[1] - 2, 1, item.size[1], 3]]


def test_the_other_routes(stream, folder, tmp_path):
    tars = webdataset.WebDataset(sorted(map(str, (folder / "objects").glob("*.tar"))), shardshuffle=False)
    found = partners(tars.compose(hfvision.webdataset_stage(T.Mosaic(32))))
    assert all(int(key[6:]) < max(number, 1) for number, own in enumerate(found) for key in own)
    hfvision.write(stream, tmp_path / "out", progress=False)
    rows = datasets.load_dataset(str(tmp_path / "out"), split="train", cache_dir=str(tmp_path / "cache"))
    assert hfvision.map_dataset(rows, T.Mosaic(32))[3]["height"] == 64
    with pytest.raises((TypeError, ValueError), match=r"hfvision\.stream"):
        hfvision.map_dataset(rows.to_iterable_dataset(), T.Mosaic(32))
    with pytest.raises(TypeError, match="During needs the epoch"):
        list(tars.compose(hfvision.webdataset_stage(T.During(range(2), T.Pad(1)))))


def test_tiles_take_partners_from_other_images_and_mixed_labels_keep_their_classes(stream):
    for item in stream.tile(64).shuffle().map(T.Mosaic(32)):
        assert len({key.partition("@")[0] for key in [item.key, *item.extras["mixed_with"]]}) == 4
    with pytest.raises(ValueError, match="before the step that mixes"):
        stream.objects(8, as_label=True).map(T.MixUp()).select_classes(["colour 1"])
