import json

import pytest

import hfvision
from hfvision import recipes
from tests.support.batches import ranks, steps
from tests.support.builds import SCRIPTS
from tests.support.painted import painted_stream
from tests.support.processes import run_python

SIZES = {
    "yolo": (lambda: recipes.yolo(64, degrees=5, shear=2, mosaic=0.5), {(64, 64)}),
    "rt_detr": (lambda: recipes.rt_detr(48), {(48, 48)}),
    "mask_rcnn": (lambda: recipes.mask_rcnn((40, 48), 60), None),
    "large_scale_jitter": (lambda: recipes.large_scale_jitter(56, copy_paste=1), {(56, 56)}),
    "mmseg": (lambda: recipes.mmseg((40, 56), (160, 40)), {(40, 56)}),
    "timm": (
        lambda: recipes.timm(32, auto_augment="rand-m9-mstd0.5-inc1", re_prob=0.3, mixup=0.8, cutmix=1),
        {(32, 32)},
    ),
    "dino": (lambda: recipes.dino(32, 16), {(32, 32)}),
}


@pytest.mark.parametrize("name", recipes.__all__)
def test_a_recipe_gives_its_size_and_the_same_steps_on_any_ranks(name, tmp_path):
    make, expected = SIZES[name]
    stream = painted_stream(tmp_path / "out", semantic=name == "mmseg").shuffle(1).map(make())
    batches = list(hfvision.Loader(stream, 4))
    sizes = {tuple(size) for batch in batches for size in batch.sizes.tolist()}
    assert sizes == expected if expected else all(min(size) in (40, 48) or max(size) == 60 for size in sizes)
    assert steps(*ranks(stream, 2, 4)) == steps(batches)


def test_rt_detr_stops_its_strong_steps(tmp_path):
    stream = painted_stream(tmp_path / "out").map(recipes.rt_detr(48, stop_at=3))
    before, after = (max(len(item.history.operations) for item in stream.at_epoch(epoch)) for epoch in (2, 3))
    assert (before > 4, after) == (True, 2)


@pytest.mark.parametrize("spelling", ["rand-m9", "augmix-m5", "rand-m9-w0-inc1"])
def test_a_policy_of_timm_that_is_not_known_is_refused(spelling):
    with pytest.raises(ValueError, match="FromPIL"):
        recipes.timm(auto_augment=spelling)


@pytest.mark.slow
def test_yolo_and_timm_have_the_statistics_of_the_originals(real_data, tmp_path):
    script, out = SCRIPTS / "measurements/recipes_against_originals.py", tmp_path / "figures.json"
    code = f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')"
    run_python(tmp_path, code, "statistics", real_data / "coco2017", "--size", "160", "--json", out)
    found = json.loads(out.read_text())
    assert len(found) == 3
    for name, (ours, theirs) in found.items():
        assert ours == pytest.approx(theirs, rel=0.06), name
