import pytest
import torch

import hfvision
from tests.support.images import photo, texture
from tests.support.told import assert_told, built, telling
from tests.support.truth import streams


@pytest.fixture
def stream(shard_dir):
    return hfvision.stream(shard_dir, "train")


def images(stream):
    return {item.source_key for item in stream}


@pytest.mark.parametrize(("size", "count"), [(0.2, 5), (0.5, 12), (1, 1), (22, 22)])
def test_the_two_parts_make_up_the_whole_in_its_order(stream, size, count):
    rest, held = stream.hold_out(size)
    assert (len(held), len(rest)) == (count, 23 - count)
    assert [item.key for item in rest] == [item.key for item in stream if item.key not in images(held)]
    assert sorted(hfvision.coco_ground_truth(held).imgs) == sorted(item.image_id for item in held)


def test_the_choice_follows_the_keys_and_the_seed(stream, coco_dir, tmp_path):
    other = hfvision.build("coco_detection", coco_dir, tmp_path, "tar", shuffle=True, progress=False)
    held = images(stream.hold_out(6)[1])
    assert images(hfvision.stream(other, "train").shuffle(seed=5).hold_out(6)[1]) == held
    assert images(stream.hold_out(6, seed=1)[1]) != held
    assert images(stream.hold_out(3)[1]) < held


def test_the_choice_is_the_same_in_every_release(stream):
    assert sorted(images(stream.hold_out(4, seed=7)[1])) == ["000001.jpg", "000007.jpg", "000009.jpg", "000022.jpg"]


def test_each_image_is_as_likely(stream):
    chosen = [key for seed in range(200) for key in images(stream.hold_out(6, seed=seed)[1])]
    assert all(28 < chosen.count(key) < 78 for key in images(stream))  # 52, give or take four deviations


@pytest.mark.parametrize(
    "multiply",
    [lambda s: s.tile(24), lambda s: s.repeat(2).shuffle(), lambda s: s.balance(1), lambda s: hfvision.concat(s, s)],
)
def test_no_image_is_in_both_parts(stream, multiply):
    whole = multiply(stream)
    rest, held = whole.hold_out(6)
    assert images(held) == images(stream.hold_out(6)[1])
    assert images(rest) == images(stream) - images(held)
    assert len(rest) + len(held) == len(whole) > len(stream)


def test_roboflows_copies_and_stored_bags_of_tiles_stay_together(tmp_path):
    for number in range(12):
        photo(tmp_path / f"pictures/cat/{number // 3}_jpg.rf.{number:032x}.jpg", number)
    stream = hfvision.stream(hfvision.build("image_folder", tmp_path / "pictures", tmp_path / "shards", progress=False))
    hfvision.embed_bags(stream.tile(24).bags(12), torch.nn.Flatten(), tmp_path / "bags")
    for whole in (stream, hfvision.stream(tmp_path / "bags")):
        held = whole.hold_out(1)[1]
        assert len(held) == len(whole) / 4
        assert len({held.info(number)["key"].partition(".rf.")[0] for number in range(len(held))}) == 1


def test_a_mix_is_refused(stream):
    with pytest.raises(ValueError, match="before they are mixed"):
        hfvision.mix([stream, stream], [3, 1]).hold_out(0.2)


def test_a_state_of_one_part_does_not_fit_another(stream):
    first, second = (hfvision.Loader(stream.hold_out(6, seed=seed)[0], 2) for seed in (0, 1))
    with pytest.raises(ValueError, match="stream"):
        second.load_state_dict(first.state_dict())


@pytest.mark.parametrize(
    ("size", "message"), [(0, "empty"), (0.01, "empty"), (1.0, "empty"), (23, "empty"), (-1, "empty"), (2.5, "0 to 1")]
)
def test_a_size_that_makes_no_two_parts(stream, size, message):
    with pytest.raises(ValueError, match=message):
        stream.hold_out(size)


def test_an_image_whose_name_is_taken_changes_no_other_images_side(root):
    def held_pictures():
        held = built("image_folder", root)[0]["train"].hold_out(0.25)[1]
        return {item.image.tobytes() for item in held}

    for number in range(60):
        photo(root / ("ant", "bee")[number % 2] / f"{number}.png", number)
    before = held_pictures()
    namesakes = {texture(24, 40, 0).tobytes(), photo(root / "bee/0.png", 99).tobytes()}
    # The share stays exact, so each namesake that comes or goes may move the one image that was last.
    assert len((before ^ held_pictures()) - namesakes) <= 2 < len(before)


def test_copies_on_both_sides_are_told_and_listed(root):
    for number in range(6):
        photo(root / f"ant/{number}.png", 0)
    photo(root / "bee/other.png", 1)
    for stream in (built("image_folder", root)[0]["train"], streams("image_folder", root)["train"]):
        with telling() as told:
            stream.hold_out(3)
        assert_told(told, "same bytes", ".png' and '")
    findings = hfvision.check("image_folder", root, progress=False).findings
    assert [finding.kind for finding in findings] == ["repeated_image"] * 5
