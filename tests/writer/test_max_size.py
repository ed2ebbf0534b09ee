from functools import partial

import datasets
import numpy as np
import PIL.Image
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from typer.testing import CliRunner

import hfvision
from hfvision import transforms as T
from hfvision.cli import app
from hfvision.shards.manifest import read_manifest
from tests.support.images import difference, encode, texture
from tests.support.scenes import items_of_every_class

write = partial(hfvision.write, progress=False)


@pytest.mark.filterwarnings("ignore:.*reaches outside")
@pytest.mark.parametrize("kind", items_of_every_class())
def test_all_that_lies_on_an_image_is_scaled_as_resize_does(kind, tmp_path):
    item = items_of_every_class((100, 140), objects=1)[kind]
    (found,), expected = hfvision.stream(write([item], tmp_path, max_size=56)), T.Resize((40, 56))(item)
    np.testing.assert_array_equal(found.image, expected.image)
    np.testing.assert_equal(found.extras.get("trimap"), expected.extras.get("trimap"))
    ours, theirs = found.target, expected.target
    if kind == "masks":
        np.testing.assert_array_equal(ours.semantic, theirs.semantic)
        np.testing.assert_allclose(ours.polygons[0].points, theirs.polygons[0].points, atol=1e-4)
        ours, theirs = ours.instances, theirs.instances
    for name in ("boxes", "keypoints", "masks", "area") if hasattr(ours, "boxes") else ():
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-2)
    np.testing.assert_allclose(found.to_original(np.array([[0, 0, 28, 40]])), [[0, 0, 70, 100]])


def test_results_on_a_shrunk_build_score_against_the_sources_file(coco_dir, container, tmp_path):
    words = ["build", "coco_detection", f"--data-dir={coco_dir}", f"--out={tmp_path / 'out'}", f"--format={container}"]
    assert CliRunner().invoke(app, [*words, "--max-size=32"]).exit_code == 0
    assert read_manifest(tmp_path / "out/hfvision.json").format_version == 2
    stream = hfvision.stream(tmp_path / "out", "validation")
    assert {max(item.size) for item in stream} == {32}
    assert stream[0].lazy_image.file.data[:2].tobytes() == b"\xff\xd8"
    rows = datasets.load_dataset(str(tmp_path / "out"), split="validation", cache_dir=str(tmp_path / "cache"))
    again = hfvision.stream(write(stream, tmp_path / "again", max_size=20))
    source = COCO(coco_dir / "annotations/instances_val2017.json")
    for own in (stream, hfvision.stream(rows), again):
        results = []
        for batch in hfvision.Loader(own.map(T.Letterbox(48)), 4):
            found = [{"boxes": t["boxes"], "labels": t["labels"], "scores": 1.0 - t["iscrowd"]} for t in batch.targets]
            results += hfvision.coco_results(batch, found, first_label=0)
        for truth in (source, hfvision.coco_ground_truth(own)):
            scoring = COCOeval(truth, truth.loadRes(results), "bbox")
            scoring.evaluate(), scoring.accumulate(), scoring.summarize()
            assert scoring.stats[0] > 0.99


def test_small_images_keep_their_bytes_and_turned_ones_are_stored_upright(tmp_path):
    small, pixels = encode(texture(20, 30)), texture(90, 60, grain=30)
    items = [hfvision.ImageWithLabel(file, 0) for file in (small, encode(pixels, orientation=6))]
    kept, shrunk = hfvision.stream(write(items, tmp_path, max_size=30))
    assert kept.lazy_image.file.data.tobytes() == small and shrunk.size == tuple(side // 3 for side in items[1].size)
    expected = PIL.Image.fromarray(items[1].image).resize(shrunk.size[::-1], PIL.Image.BILINEAR)
    assert difference(shrunk.image, np.asarray(expected)).mean() < 2


def test_max_size_shrinks_the_images_of_a_registered_function_too(tmp_path, root):
    root.mkdir()
    hfvision.register("sized", lambda folder, max_size=10: [hfvision.ImageWithLabel(texture(20, max_size), 0)])
    folder = hfvision.build("sized", root, tmp_path / "out", max_size=12, progress=False)
    assert hfvision.stream(folder)[0].size == (12, 6)
