"""`map_dataset` and `webdataset_stage` against the stream."""

import shutil

import datasets
import numpy as np
import pytest
import webdataset
from pycocotools import mask as coco_mask
from torch.utils.data import DataLoader

import hfvision
from hfvision import DataError
from hfvision import transforms as T
from hfvision.targets.registry import to_row
from tests.support.coco import load, write_lone
from tests.support.formats import WRITERS
from tests.support.hosts import NAMES, assert_same_items, assert_same_rows, draw, foreign, foreign_boxes, pixels
from tests.support.images import encode, texture
from tests.support.server import serve

FIXED = T.Compose([T.RandomHorizontalFlip(1), T.Resize((20, 28))])
TILES = {"overlap": 0.25, "min_area_ratio": 0.3, "keep_empty": 0.5, "seed": 3, "include_whole": True, "pad": True}


@pytest.fixture(scope="module")
def tar_dir(coco_dir, tmp_path_factory):
    out = tmp_path_factory.mktemp("tars")
    return hfvision.build("coco_segmentation", coco_dir, out, "tar", shard_size=8_000, progress=False)


def tars(folder, split="validation"):
    return webdataset.WebDataset(sorted(map(str, folder.glob(f"{split}-*.tar"))), shardshuffle=False)


def drawn(rows):
    return {row["key"]: row["image"].tobytes() for row in rows}


def unchanged(row):
    return row


def unbatched(rows, **options):
    return DataLoader(rows, batch_size=None, collate_fn=unchanged, **options)


def assert_fresh(first, second):
    assert first.keys() == second.keys()
    assert len({*first.values(), *second.values()}) == 2 * len(first) > 0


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


@pytest.mark.parametrize("decode", [None, "pil", "rgb8", "rgb", "torchrgb"])
@pytest.mark.parametrize("name", ["cityscapes", "dota", "oxford_pet"])
def test_the_stage_gives_the_streams_tiles(tmp_path, name, decode):
    truth = WRITERS[name](tmp_path / "data")
    shards = hfvision.build(name, tmp_path / "data", tmp_path / "out", "tar", progress=False, **truth.options)
    split = next(iter(truth.splits))
    samples = tars(shards, split).decode(decode) if decode else tars(shards, split)
    found = samples.compose(hfvision.webdataset_stage(FIXED, tile=(16, 20)))
    assert_same_items(found, hfvision.stream(shards, split).tile((16, 20)).map(FIXED))


def test_the_stages_items_collate_as_the_streams(tar_dir):
    items = tars(tar_dir, "train").compose(hfvision.webdataset_stage(FIXED, tile=48, **TILES))
    found = next(iter(DataLoader(items, batch_size=40, collate_fn=hfvision.collate)))
    stream = hfvision.stream(tar_dir, "train").tile(48, **TILES).map(FIXED)
    expected = hfvision.collate([stream[number] for number in range(40)])
    assert found.images.equal(expected.images)
    for ours, theirs in zip(found.targets, expected.targets, strict=True):
        assert ours.keys() == theirs.keys() and all(ours[name].equal(theirs[name]) for name in ours)


@pytest.mark.parametrize("decode", ["pil", "rgb8"])
def test_decoded_images_are_turned_upright(tmp_path, decode):
    write_lone(tmp_path / "data", data=encode(texture(40, 100), "PNG", orientation=3))
    shards = hfvision.build("coco_detection", tmp_path / "data", tmp_path / "out", "tar", progress=False)
    (item,) = tars(shards, "train").decode(decode).compose(hfvision.webdataset_stage())
    assert np.array_equal(item.image, texture(40, 100)[::-1, ::-1])


def test_plain_tars(tmp_path):
    with webdataset.TarWriter(str(tmp_path / "train-0.tar")) as tar:
        for number, suffix in enumerate(("jpg", "png", "jpg")):
            tar.write({"__key__": f"s{number}", suffix: encode(pixels(number), "PNG"), "cls": 2 - number})
    stage = hfvision.webdataset_stage(metainfo=hfvision.Metainfo(task="classification", classes=tuple(NAMES)))
    for samples in (tars(tmp_path, "train"), tars(tmp_path, "train").decode("rgb8")):
        items = list(samples.compose(stage))
        assert [(item.key, item.metainfo.classes[item.target]) for item in items] == [
            ("s0", "moth"),
            ("s1", "ant"),
            ("s2", "zebra"),
        ]
        np.testing.assert_equal([item.image for item in items], [pixels(number) for number in range(3)])


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_each_pass_of_the_stage_draws_afresh(tar_dir, options):
    loader = unbatched(tars(tar_dir, "train").compose(hfvision.webdataset_stage(draw)).map(to_row), **options)
    assert_fresh(drawn(loader), drawn(loader))


@pytest.mark.parametrize("into_header", [0, 100])
def test_a_cut_tar_is_an_error_that_names_it(tar_dir, tmp_path, into_header):
    folder = shutil.copytree(tar_dir, tmp_path / "tars")
    shard = next(path for path in sorted(folder.glob("train-*.tar")) if b"-000001.jpg" in path.read_bytes())
    data = shard.read_bytes()
    shard.write_bytes(data[: data.index(f"{shard.stem}-000001.jpg".encode()) + into_header])
    assert 0 < len(list(tars(folder, "train"))) < 23
    with pytest.raises(DataError, match=rf"{shard.name} has \d+ bytes"):
        list(tars(folder, "train").compose(hfvision.webdataset_stage()))
    with serve(folder) as server, pytest.raises(DataError, match=rf"http.*{shard.name} has \d+ bytes"):
        list(hfvision.webdataset_stage()([{"__url__": f"{server.url}/{shard.name}"}]))


def test_without_a_manifest_the_metainfo_is_given(tar_dir, tmp_path):
    for shard in tar_dir.glob("validation-*.tar"):
        shutil.copy(shard, tmp_path)
    with pytest.raises(DataError, match="give metainfo="):
        list(tars(tmp_path).compose(hfvision.webdataset_stage()))
    stream = hfvision.stream(tar_dir, "validation")
    assert_same_items(tars(tmp_path).compose(hfvision.webdataset_stage(metainfo=stream.metainfo)), stream)
