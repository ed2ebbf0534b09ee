"""`map_dataset` against the stream."""

import datasets
import numpy as np
import pytest
import torch
from pycocotools import mask as coco_mask
from torch.utils.data import DataLoader

import hfvision
from hfvision import transforms as T
from hfvision.codecs.jpeg import regions
from hfvision.targets.registry import to_row
from tests.integrations.shared import FIXED, TILES, assert_fresh, drawn, unbatched
from tests.support.coco import load
from tests.support.hosts import NAMES, assert_same_rows, draw, foreign, foreign_boxes
from tests.support.images import encode, texture
from tests.support.tiffs import save_geotiff, values


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("source", ["name", "arrow", "tar"])
def test_map_dataset_gives_the_streams_tiles(coco_dir, shard_dir, tar_dir, source, streaming):
    if source == "name":
        rows = load(coco_dir, "coco_segmentation", streaming=streaming)
    else:
        rows = datasets.load_dataset(str(tar_dir if source == "tar" else shard_dir), streaming=streaming)
    mapped = hfvision.map_dataset(rows, FIXED, tile=(40, 56), **TILES)
    assert type(mapped) is type(rows)
    expected = hfvision.stream(shard_dir, "validation").tile((40, 56), **TILES).map(FIXED)
    assert_same_rows(mapped["validation"], map(to_row, expected))


def test_rows_have_xywh_boxes_and_coco_masks(shard_dir):
    rows = hfvision.map_dataset(datasets.load_dataset(str(shard_dir), split="validation"), FIXED, tile=48)
    masks = 0
    for row, item in zip(rows, hfvision.stream(shard_dir, "validation").tile(48).map(FIXED), strict=True):
        objects, target = row["objects"], item.target
        assert np.array_equal(row["image"], item.image)
        assert [[x, y, x + w, y + h] for x, y, w, h in objects["bbox"]] == target.boxes.tolist()
        assert (objects["category"], objects["id"]) == (target.labels.tolist(), target.extras["id"].tolist())
        for counts, mask in zip(objects["rle"], target.masks, strict=True):
            assert np.array_equal(coco_mask.decode({"counts": counts, "size": [20, 28]}), mask)
            masks += mask.any()
    assert masks > 5


@pytest.mark.parametrize("form", [lambda rows: rows, lambda rows: rows.to_iterable_dataset(2), "without features"])
def test_map_dataset_takes_what_others_made(form):
    rows, layout = foreign_boxes(), {"box_format": "xyxy", "classes": NAMES}
    given = rows.to_iterable_dataset().map(lambda row: row) if isinstance(form, str) else form(rows)
    tiling = {} if isinstance(form, str) else TILES  # decoded images have other keys, by which keep_empty goes
    expected = hfvision.stream(rows, **layout).tile(32, **tiling).map(FIXED)
    found = list(hfvision.map_dataset(given, FIXED, tile=32, **tiling, **layout))
    np.testing.assert_equal(
        [(r["image"], r["objects"]) for r in found], [(i.image, to_row(i)["objects"]) for i in expected]
    )


@pytest.mark.parametrize("iterable", [False, True])
def test_draws_go_by_sample_and_epoch_and_not_by_workers(iterable):
    rows = (
        foreign(label=[0, 1, 0], key=["a", "b", "c"]).select([0] * 4).remove_columns("key").add_column("key", [*"abcd"])
    )
    mapped = hfvision.map_dataset(rows.to_iterable_dataset(2) if iterable else rows, draw, tile=64)
    loader, epochs = unbatched(mapped, num_workers=2, persistent_workers=True), []
    for epoch in range(2):
        mapped.set_epoch(epoch)
        epochs.append(drawn(mapped))
        assert drawn(loader) == epochs[-1]
    assert_fresh(*epochs)
    assert_fresh(
        epochs[0], drawn(hfvision.map_dataset(rows.to_iterable_dataset() if iterable else rows, draw, tile=64, seed=1))
    )


def test_an_iterable_keeps_its_epochs_through_later_steps_and_resumes_between_tiles():
    mapped = hfvision.map_dataset(foreign(label=[0, 1, 0]).to_iterable_dataset(3), draw, tile=32)
    later = mapped.shuffle(seed=0, buffer_size=4).take(100)
    first = drawn(later)
    later.set_epoch(1)
    assert_fresh(first, drawn(later))
    mapped.set_epoch(0)
    whole, rows = list(mapped), iter(mapped)
    for _ in range(3):
        next(rows)
    mapped.load_state_dict(mapped.state_dict())
    assert_same_rows(mapped, whole[3:])


def test_an_image_may_give_no_tile():
    rows = hfvision.map_dataset(foreign_boxes().to_iterable_dataset(), tile=64, keep_empty=0, box_format="xyxy")
    assert [(row["height"], row["width"]) for row in rows] == [(50, 64), (50, 64), (30, 44)]


def test_equal_rows_of_an_iterable_draw_apart():
    rows = foreign(label=[0, 1, 0]).select([0] * 4).to_iterable_dataset()
    assert len({row["image"].tobytes() for row in hfvision.map_dataset(rows, draw)}) == 4


def test_rows_batch_in_a_stock_dataloader_and_can_be_selected_and_stored():
    mapped = hfvision.map_dataset(foreign(label=[2, None, 0]), FIXED)
    batch = next(iter(DataLoader(mapped, batch_size=3)))
    assert (batch["image"].shape, batch["label"].tolist()) == ((3, 20, 28, 3), [2, -1, 0])
    assert_same_rows(mapped.select([2, 0]), [mapped[2], mapped[0]])
    assert [row["label"] for row in mapped.map(lambda row: {"label": row["label"] + 1})] == [3, 0, 1]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_dataloader_draws_afresh_until_the_epoch_is_set(options):
    mapped = hfvision.map_dataset(foreign(label=[0, 1, 0]), draw).select([2, 0])

    def two_passes():
        torch.manual_seed(4)
        loader = DataLoader(mapped, 2, collate_fn=list, **options)
        return [drawn(next(iter(loader))) for _ in range(2)]

    passes = two_passes()
    assert_fresh(*passes)
    assert two_passes() == passes
    mapped.set_epoch(0)
    assert two_passes() == [drawn(mapped)] * 2


def test_what_a_map_stored_fits_the_draws_in_a_dataloader():
    mapped = hfvision.map_dataset(foreign(label=[0, 1, 0]), draw).map(lambda row: {"sum": int(row["image"].sum())})
    (rows,) = DataLoader(mapped, 3, collate_fn=list)
    assert [row["sum"] for row in rows] == [np.sum(row["image"]) for row in rows]


def test_a_part_mixes_only_its_own_rows():
    rows = foreign_boxes().select([0, 1, 2] * 4).add_column("key", [*"abcdefghijkl"])
    mapped = hfvision.map_dataset(rows, T.Mosaic(16), box_format="xyxy", classes=NAMES)
    parts = mapped.train_test_split(0.4, seed=1)
    for part in (*parts.values(), parts["train"].shuffle(0).take(4), mapped.filter(lambda row: row["key"] < "e")):
        assert {key for row in part for key in row["mixed_with"]} <= {row["key"] for row in part}
        assert all(row["key"] not in row["mixed_with"] for row in part)


def test_writing_keeps_no_data_and_the_georeference_or_is_refused(tmp_path):
    save_geotiff(tmp_path / "data/field/a.tif", values(0, 8, 12, 5), nodata=7)
    options = {"data_dir": tmp_path / "data", "pixels": "native", "cache_dir": tmp_path / "cache", "split": "train"}
    rows = datasets.load_dataset("hfvision/image_folder", **options)
    flip = T.RandomHorizontalFlip(1)
    (item,) = hfvision.stream(hfvision.write(hfvision.map_dataset(rows, flip), tmp_path / "out", progress=False))
    expected = hfvision.stream(rows).map(flip)[0].georeference
    assert expected and (item.nodata, item.georeference) == (7, expected)
    streamed = datasets.load_dataset("hfvision/image_folder", streaming=True, **options)
    with pytest.raises(ValueError, match="lost the no-data value"):
        hfvision.write(hfvision.map_dataset(streamed, flip), tmp_path / "streamed", progress=False)


@pytest.mark.parametrize(
    ("container", "files"), [("arrow", None), ("arrow", "*.arrow"), ("parquet", None), ("tar", None)]
)
def test_streamed_rows_of_local_shards_are_decoded_by_their_seek_tables(tmp_path, monkeypatch, container, files):
    photos = [encode(texture(300, 420 + number), "JPEG", orientation=1 + 5 * (number % 2)) for number in range(4)]
    items = [hfvision.ImageWithLabel(photo, 0, key=str(number)) for number, photo in enumerate(photos)]
    items.append(hfvision.ImageWithLabel(encode(texture(60, 70), "PNG"), 0, key="without a table"))
    shards = hfvision.write(items, tmp_path / "out", format=container, classes=["owl"], shard_size=1, progress=False)
    crop = T.CenterCrop((30, 50))
    expected = {item.key: crop(item).image for item in items}
    rows = datasets.load_dataset(str(shards), data_files=files, split="train", streaming=True).shuffle(seed=1)
    mapped = hfvision.map_dataset(rows, crop)
    windows = []
    decode = regions.decode_into
    monkeypatch.setattr(regions, "decode_into", lambda *given: windows.append(given[2]) or decode(*given))
    np.testing.assert_equal({row["key"]: row["image"] for row in mapped}, expected)
    assert [sorted(window.size) for window in windows] == [[30, 50]] * 4
