"""`webdataset_stage` against the stream."""

import pickle
import shutil
import warnings
from collections import Counter

import numpy as np
import pytest
import torch
import webdataset
from torch.utils.data import DataLoader

import hfvision
from hfvision import DataError, DataWarning
from hfvision import transforms as T
from hfvision.codecs.jpeg import regions
from hfvision.targets.registry import to_row
from tests.integrations.shared import FIXED, TILES, assert_fresh, drawn, unbatched
from tests.support.coco import write_lone
from tests.support.foreign_shards import write_tars
from tests.support.formats import WRITERS
from tests.support.hosts import NAMES, assert_same_items, draw, pixels
from tests.support.images import encode, texture
from tests.support.server import serve


def tars(folder, split="validation"):
    return webdataset.WebDataset(sorted(map(str, folder.glob(f"{split}-*.tar"))), shardshuffle=False)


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
    stage = hfvision.webdataset_stage(metainfo=hfvision.stream(tar_dir, "train").metainfo)
    (folder / "hfvision.json").unlink()
    with pytest.raises(DataError, match=rf"{shard.name} lacks the end"):
        list(tars(folder, "train").compose(stage))


def test_without_a_manifest_the_metainfo_is_given(tar_dir, tmp_path):
    for shard in tar_dir.glob("validation-*.tar"):
        shutil.copy(shard, tmp_path)
    with pytest.raises(DataError, match="give metainfo="):
        list(tars(tmp_path).compose(hfvision.webdataset_stage()))
    stream = hfvision.stream(tar_dir, "validation")
    assert_same_items(tars(tmp_path).compose(hfvision.webdataset_stage(metainfo=stream.metainfo)), stream)


CROP = T.RandomResizedCrop((12, 20))
PHOTO = encode(texture(90, 130), "JPEG")
DRAWING = encode(texture(90, 130), "PNG")
BROKEN = {
    "no image": {"jpg": b"<html>"},
    "empty": {"jpg": b""},
    "cut": {"jpg": PHOTO[:-200]},
    "cut and closed": {"jpg": PHOTO[:-200] + b"\xff\xd9"},
    "cut PNG": {"jpg": DRAWING[:-200]},
    "label": {"cls": b"\xff\xfe"},
}


def write_tar(path, changes, **members):
    """Write one sample for each of `changes`, whose number is its key and its class."""
    with webdataset.TarWriter(str(path), encoder=False) as tar:
        for number, changed in enumerate(changes):
            target = members or {"cls": str(number).encode()}
            tar.write({"__key__": f"{path.stem}_{number}", "jpg": PHOTO} | target | changed)
    return webdataset.WebDataset(str(path), shardshuffle=False)


def skipping(pipeline=CROP, **options):
    return hfvision.webdataset_stage(pipeline, handler=webdataset.ignore_and_continue, **options)


@pytest.mark.parametrize("broken", BROKEN.values(), ids=BROKEN)
def test_a_handler_skips_bad_samples_and_the_count_is_told(tmp_path, broken):
    samples = write_tar(tmp_path / "a.tar", [broken, {}, broken, broken, {"jpg": DRAWING}])
    with pytest.warns(DataWarning) as told:
        batch = hfvision.collate(list(samples.compose(skipping())))
    assert batch.labels.tolist() == [1, 4]
    assert "skipped 3 samples" in str(told[-1].message) and "'a_3' of" in str(told[-1].message)
    whole = list(write_tar(tmp_path / "a.tar", [{}] * 4 + [{"jpg": DRAWING}]).compose(hfvision.webdataset_stage(CROP)))
    assert batch.images.equal(hfvision.collate([whole[1], whole[4]]).images)


def test_a_handler_may_stop_or_raise(tmp_path):
    samples = write_tar(tmp_path / "a.tar", [{}, BROKEN["cut"], {}])
    (item,) = samples.compose(hfvision.webdataset_stage(handler=webdataset.ignore_and_stop))
    assert item.key == "a_0"
    with pytest.raises(DataError, match=r"a_1.*cut off"):
        list(samples.compose(hfvision.webdataset_stage(handler=webdataset.reraise_exception)))


def test_a_handler_skips_a_bad_mask(tmp_path):
    mask = encode(texture(90, 130)[..., 0] % 3, "PNG")
    samples = write_tar(tmp_path / "a.tar", [{}, {"mask.png": mask[:-200]}, {}], **{"mask.png": mask})
    with pytest.warns(DataWarning, match="skipped 1 sample "):
        batch = hfvision.collate(list(samples.compose(skipping(None, classes=NAMES))))
    assert batch.keys == ["a_0", "a_2"]
    assert np.array_equal(batch.semantic[1], texture(90, 130)[..., 0] % 3)


def test_a_handler_keeps_the_samples_before_a_cut(tmp_path):
    samples = write_tar(path := tmp_path / "a.tar", [{}] * 3)
    data = path.read_bytes()
    path.write_bytes(data[: data.index(b"a_1.jpg") + 512 + -(-len(PHOTO) // 512) * 512])
    with pytest.warns(DataWarning, match="a.tar lacks the end"):
        assert [item.key for item in samples.compose(skipping())] == ["a_0", "a_1"]


@pytest.mark.filterwarnings("ignore:webdataset_stage has skipped")
def test_a_handler_does_not_hide_what_no_sample_gets_past(tmp_path):
    samples = write_tar(tmp_path / "a.tar", [{}], json=b'{"objects": [{"bbox": [1, 2, 9, 8], "category": 0}]}')
    with pytest.raises(ValueError, match="box_format"):
        list(samples.compose(skipping()))
    with pytest.raises(DataError, match="None of the 1000 samples"):
        list(skipping()([{"__key__": "a", "jpg": b"<html>", "cls": b"0"}] * 1001))


def resampled_rank(rank, folder):
    warnings.simplefilter("ignore")
    torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    urls = sorted(map(str, folder.glob("*.tar")))
    samples = webdataset.WebDataset(urls, resampled=True, shardshuffle=False, nodesplitter=webdataset.split_by_node)
    batches = samples.shuffle(20).compose(skipping()).to_tuple("jpg", "cls").batched(8)
    loader = webdataset.WebLoader(batches, batch_size=None, num_workers=1, multiprocessing_context="fork")
    seen = torch.zeros(20, dtype=torch.int64)
    for images, labels in loader.unbatched().shuffle(20).batched(10).with_epoch(15):
        assert images.shape == (10, 12, 20, 3)
        torch.distributed.all_reduce(counts := labels.bincount(minlength=20))
        seen += counts
    torch.save(seen, folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


def test_a_resampled_pipeline_on_two_ranks_survives_one_broken_image_in_twenty(tmp_path):
    for number, kind in enumerate(("no image", "cut", "cut and closed", "cut PNG")):
        write_tar(tmp_path / f"{number}.tar", [BROKEN[kind] if place == 7 else {} for place in range(20)])
    torch.multiprocessing.spawn(resampled_rank, (tmp_path,), nprocs=2)
    for rank in range(2):
        seen = torch.load(tmp_path / f"{rank}.pt")
        assert (seen.sum(), (seen == 0).nonzero().tolist()) == (300, [[7]])


@pytest.fixture
def labelled(tmp_path):
    changes = [{"jpg": encode(texture(12, 20, number), "PNG")} for number in range(6)]
    return write_tar(tmp_path / "a.tar", changes).compose(hfvision.webdataset_stage(T.RandomHorizontalFlip(1)))


def flipped(number):
    return texture(12, 20, number)[:, ::-1]


@pytest.mark.parametrize(("image", "label"), [("image", "label"), ("jpg", "cls")])
def test_to_tuple_map_dict_and_batched(labelled, image, label):
    changed = labelled.map_dict(**{image: np.invert, label: lambda number: number + 10})
    keys, images, labels = next(iter(changed.to_tuple("__key__", f"ppm;{image}", label).batched(4)))
    assert (keys, labels.tolist()) == (["a_0", "a_1", "a_2", "a_3"], [10, 11, 12, 13])
    assert np.array_equal(images, [~flipped(number) for number in range(4)])
    assert not isinstance(next(iter(changed)), hfvision.Item)  # whose attributes would be from before the change


@pytest.mark.parametrize("batched_by", ["webdataset", "torch"])
def test_a_webloader_unbatches_and_shuffles(labelled, batched_by):
    samples, size = (labelled, 4) if batched_by == "torch" else (labelled.batched(4), None)
    if batched_by == "torch":
        samples = samples.map(lambda sample: {name: sample[name] for name in ("image", "label")})
    found = list(webdataset.WebLoader(samples, batch_size=size, num_workers=1).unbatched().shuffle(6))
    assert Counter(int(sample["label"]) for sample in found) == Counter(range(6))
    assert all(np.array_equal(sample["image"], flipped(int(sample["label"]))) for sample in found)


def test_samples_are_still_items(labelled, tmp_path):
    item = list(DataLoader(labelled, batch_size=None, num_workers=1))[2]
    for same in (item, pickle.loads(pickle.dumps(item)), item.replace(image_id=3)):
        image, target = same
        assert isinstance(same, hfvision.ImageWithLabel) and target == same["label"] == 2
        assert np.array_equal(image, flipped(2))
    (image,) = list(labelled.map(T.RandomHorizontalFlip(1)).to_tuple("image"))[2]
    assert np.array_equal(image, texture(12, 20, 2))
    assert next(iter(DataLoader(labelled, batch_size=3)))["label"].tolist() == [0, 1, 2]
    written = hfvision.stream(hfvision.write(iter(labelled), tmp_path / "out", progress=False))
    assert np.array_equal(written[2].image, flipped(2))


def test_tiles_with_boxes_are_batched(tar_dir):
    items = tars(tar_dir, "train").compose(hfvision.webdataset_stage(FIXED, tile=48, **TILES))
    rows = map(to_row, hfvision.stream(tar_dir, "train").tile(48, **TILES).map(FIXED))
    for found, row in zip(items.batched(7).unbatched(), rows, strict=True):
        np.testing.assert_equal([found["image"], found["objects"]], [row["image"], row["objects"]])


@pytest.mark.parametrize("orientation", [1, 6])
def test_our_tars_are_decoded_by_their_seek_tables(tmp_path, monkeypatch, orientation):
    photo = encode(texture(300, 420), "JPEG", orientation=orientation)
    write_lone(tmp_path / "data", image={"height": ..., "width": ...}, data=photo)
    shards = hfvision.build("coco_detection", tmp_path / "data", tmp_path / "out", "tar", progress=False)
    crop = T.CenterCrop((30, 50))
    expected = crop(hfvision.stream(shards)[0]).image
    windows = []
    decode = regions.decode_into
    monkeypatch.setattr(regions, "decode_into", lambda *given: windows.append(given[2]) or decode(*given))
    with serve(shards) as server:
        for folder in (shards, server.url):
            (sample,) = tars(shards, "train")
            (item,) = hfvision.webdataset_stage(crop)([sample | {"__url__": f"{folder}/train-00000.tar"}])
            assert np.array_equal(item.image, expected)
    assert [sorted(window.size) for window in windows] == [[30, 50]] * 2


def test_collate_takes_what_was_changed_inside_a_sample(tar_dir):
    def mirror(sample):
        sample["image"][:] = sample["image"][:, ::-1]
        sample["objects"]["bbox"] = [[28 - x - w, y, w, h] for x, y, w, h in sample["objects"]["bbox"]]
        sample["weight"] = 2.5
        return sample

    found = hfvision.collate(list(tars(tar_dir).compose(hfvision.webdataset_stage(FIXED)).map(mirror)))
    expected = hfvision.collate(list(hfvision.stream(tar_dir, "validation").map(FIXED)))
    assert found.images.equal(expected.images.flip(-1))
    assert found.extras["weight"].tolist() == [2.5] * len(expected)
    for ours, theirs in zip(found.targets, expected.targets, strict=True):
        torch.testing.assert_close(ours["boxes"][:, [0, 2]], 28 - theirs["boxes"][:, [2, 0]])


def test_a_sample_that_was_only_read_keeps_its_way_back(tar_dir):
    samples = tars(tar_dir).compose(hfvision.webdataset_stage(FIXED))
    found, expected = hfvision.collate(list(samples.select(lambda s: s["height"]))), hfvision.collate(list(samples))
    boxes = [target["boxes"] for target in expected.targets]
    torch.testing.assert_close(found.targets, expected.targets)
    torch.testing.assert_close(found.to_original(boxes), expected.to_original(boxes))


def test_collate_follows_map_dict_unless_the_image_has_left_its_boxes(labelled, tar_dir):
    batch = hfvision.collate(list(labelled.map_dict(jpg=np.invert, cls=lambda number: number + 10))[:2])
    assert batch.labels.tolist() == [10, 11]
    assert np.array_equal(batch.images.permute(0, 2, 3, 1), [~flipped(0), ~flipped(1)])
    shrunk = tars(tar_dir).compose(hfvision.webdataset_stage()).map_dict(image=lambda image: image[::2, ::2])
    with pytest.raises(ValueError, match="in the stage's pipeline"):
        hfvision.collate(list(shrunk))


def test_one_sample_does_not_change_the_task(tmp_path):
    write_tars(tmp_path, lambda number: {"cls": b"2.5" if number == 2 else b"1"}, count=4)
    samples = webdataset.WebDataset(str(tmp_path / "00000.tar"), shardshuffle=False)
    with pytest.raises(DataError, match=r"'s002'.*regression.*classification"):
        list(samples.compose(hfvision.webdataset_stage()))
    with pytest.warns(DataWarning, match="skipped 1 sample"):
        items = list(samples.compose(hfvision.webdataset_stage(handler=webdataset.ignore_and_continue)))
    assert [item.target for item in items] == [1, 1, 1]
