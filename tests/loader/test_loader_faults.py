import os
import shutil
import warnings
from itertools import islice

import datasets
import pytest
from typer.testing import CliRunner

import hfvision
from hfvision import DataError, DataWarning, Loader
from hfvision.cli import app
from hfvision.loader.workers import Workers
from tests.support.batches import AUGMENT, build_classes, keys, ranks, steps
from tests.support.images import encode, noise, save
from tests.support.scenes_on_disk import scene_stream
from tests.support.server import serve


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return build_classes(tmp_path_factory.mktemp("classes"), {"cat": 14, "dog": 10})


@pytest.fixture
def folder(sound, tmp_path):
    return shutil.copytree(sound, tmp_path / "shards")


def spoil(folder, *names):
    """Changes one byte of these images in their shards."""
    images = [item.lazy_image.file.data.tobytes() for item in hfvision.stream(folder) if item.key in names]
    for path in folder.glob("train-*"):
        data = path.read_bytes()
        for image in images:
            data = data.replace(image, image[:99] + bytes([image[99] ^ 1]) + image[100:])
        path.write_bytes(data)
    return hfvision.stream(folder)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"device": "cpu"}], ids=str)
def test_a_bad_sample_is_named_after_all_the_batches_before_it(folder, options):
    received = []
    with pytest.raises(DataError, match=r"cat009\.png' in .*train-00002\.arrow does not match"):
        received.extend(Loader(spoil(folder, "cat009.png"), 4, **options))
    assert len(received) == 2


def test_a_skipped_sample_has_the_same_stand_in_for_any_workers_and_ranks(sound, folder):
    stream = spoil(folder, "cat009.png", "dog000.png").shuffle().map(AUGMENT)
    loader = Loader(stream, 6, on_error="skip")
    with pytest.warns(DataWarning, match=r"Skipped.*(cat009|dog000)") as caught:
        batches = list(loader)
    assert len(caught) == loader.stats["skipped"] == 2 and [len(batch) for batch in batches] == [6] * 4
    expected = steps(Loader(hfvision.stream(sound).shuffle().map(AUGMENT), 6))
    assert steps(batches) == [[s for s in step if s[0] not in ("cat009.png", "dog000.png")] for step in expected]
    with pytest.warns(DataWarning):
        shared = list(zip(*ranks(stream, 2, 6, 2, on_error="skip"), strict=True))
    for batch in (*batches, *(batch for step in shared for batch in step)):
        batch.valid[:] = True
    assert steps(*zip(*shared, strict=True)) == steps(batches)


@pytest.mark.filterwarnings("ignore::hfvision.DataWarning")
def test_skipping_has_a_limit_and_does_not_hide_a_cut_shard(folder):
    stream = spoil(folder, "cat001.png", "cat009.png", "dog000.png")
    assert len(keys(Loader(stream, 4, on_error="skip", max_skipped=3))) == 21
    with pytest.raises(DataError, match=r"More than max_skipped=2.*dog000"):
        keys(Loader(stream, 4, on_error="skip", max_skipped=2))
    os.truncate(folder / "train-00005.arrow", 5000)
    with pytest.raises(DataError, match=r"train-00005\.arrow has 5000 bytes"):
        keys(Loader(stream, 4, on_error="skip"))


def test_data_that_is_bad_throughout_is_not_skipped(folder):
    stream = spoil(folder, *(item.key for item in hfvision.stream(folder)))
    with pytest.raises(DataError, match="stand in for it cannot be read either"):
        keys(Loader(stream, 4, on_error="skip"))


def test_the_tiles_of_a_bad_image_are_skipped_as_one(tmp_path):
    good = scene_stream(tmp_path, [(100, 130), (90, 70), (80, 95)]).tile(32)
    expected = sorted(item.key for item in good if item.source_key != "0.png")
    loader = Loader(spoil(tmp_path / "out", "0.png").tile(32).shuffle(), 5, 2, on_error="skip", max_skipped=1)
    with warnings.catch_warnings(record=True, action="always", category=DataWarning) as caught:
        assert sorted(keys(loader)) == expected
    assert sum(warning.category is DataWarning for warning in caught) == 1
    assert loader.stats["skipped"] == len(good) - len(expected)


def test_a_shard_that_is_cut_while_it_is_open_is_named(folder):
    batches = iter(Loader(hfvision.stream(folder), 2))
    next(batches)
    os.truncate(folder / "train-00000.arrow", 100)
    with pytest.raises(DataError, match=r"train-00000\.arrow has 100 bytes"):
        next(batches)


@pytest.mark.slow
def test_verify_names_every_damaged_file_here_or_on_a_server(folder):
    with serve(folder) as server:
        for place in (str(folder), server.url):
            result = CliRunner().invoke(app, ["verify", place])
            assert result.exit_code == 0 and "All 12 files are intact" in result.output
        spoil(folder, "cat000.png")
        os.truncate(folder / "train-00002.arrow", 100)
        (folder / "index/train-00004.idx").unlink()
        for place in (str(folder), server.url):
            result = CliRunner().invoke(app, ["verify", place])
            assert result.exit_code == 1 and "3 of 12 files" in result.output
            for message in ("00000.arrow does not match", "00002.arrow has 100 bytes", "00004.idx is missing"):
                assert message in result.output


def test_a_dataset_with_a_missing_image_can_be_skipped_over_and_saved(tmp_path):
    paths = [str(save(tmp_path / f"{number}.png", encode(noise(number, 5, 7, 3), "PNG"))) for number in range(3)]
    rows = datasets.Dataset.from_dict({"image": paths, "label": [0, 1, 0]}).cast_column("image", datasets.Image())
    (tmp_path / "1.png").unlink()
    loader = Loader(hfvision.stream(rows, classes=["a", "b"]), 2, on_error="skip")
    with pytest.warns(DataWarning, match="1.png"):
        assert len(keys(loader)) == 2
    assert loader.state_dict()["epoch"] == 1


def stop_at_a_cat(item):
    return next(iter(())) if item.key == "cat009.png" else item


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stop_iteration_in_a_transform_does_not_end_the_epoch(sound, workers):
    stream = hfvision.stream(sound).map(stop_at_a_cat)
    with pytest.raises(RuntimeError, match=r"StopIteration.*cat009"):
        list(Loader(stream, 4, workers))
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(stream)


def test_an_epoch_that_ends_early_for_any_cause_is_an_error(sound, monkeypatch):
    run = Workers.run
    monkeypatch.setattr(Workers, "run", lambda self, jobs: islice(run(self, jobs), 4))
    with pytest.raises(RuntimeError, match="after 4 of its 6 steps"):
        list(Loader(hfvision.stream(sound), 4, 1))


def test_an_index_that_is_cut_while_it_is_open_is_named(folder):
    batches = iter(Loader(hfvision.stream(folder), 2))
    next(batches)
    os.truncate(folder / "index/train-00000.idx", 0)
    with pytest.raises(DataError, match=r"train-00000\.idx has 0 bytes"):
        next(batches)
