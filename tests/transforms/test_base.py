"""A user's transforms, made of public names only, work and fuse as ours do."""

import numpy as np
import pytest
from torchvision.transforms import v2

import hfvision
from hfvision import transforms as T
from tests.support.batches import steps
from tests.support.images import difference, texture
from tests.support.passes import count_passes
from tests.support.scenes import items_of_every_class

SEPIA = np.array([[0.30, 0.55, 0.15], [0.25, 0.50, 0.12], [0.20, 0.40, 0.10]])


class Transpose(T.Geometric):
    def plan(self, item, context):
        height, width = item.size
        return [T.AffineWarp([[0, 1, 0], [1, 0, 0]], size=(width, height))]


class RandomShear(T.Geometric):
    def plan(self, item, context):
        return [T.AffineWarp([[1, context.rng.uniform(0.1, 0.3), 0], [0, 1, 0]], item.size, fill=(1, 2, 3))]


class RandomSepia(T.Transform):
    def plan(self, item, context):
        strength = context.rng.uniform(0.5, 1)
        return [T.ColorMatrix(strength * SEPIA + (1 - strength) * np.eye(3))]


class Solarize(T.Transform):
    def plan(self, item, context):
        return [T.ColorFunction(lambda pixels: np.where(pixels >= 128, 255 - pixels, pixels))]


class Planned(T.Transform):
    def __init__(self, make):
        self.make = make

    def plan(self, item, context):
        return self.make()


class KeepFirstObject(T.Transform):
    def apply(self, item, context):
        return item.replace(target=item.target[:1])


class Overlay(T.Transform):
    needs_partners = True

    def apply(self, item, context):
        partner = context.draw_partner()
        return item.replace(image=item.image // 2 + partner.image // 2, extras={"partner": partner.key})


@pytest.fixture
def passes(monkeypatch):
    return count_passes(monkeypatch)


def test_they_fuse_with_ours_into_one_resampling_and_one_colour_pass(passes):
    item = items_of_every_class()["boxes"]
    ours_and_theirs = [T.Resize((60, 90)), RandomShear(), T.RandomRotation(10), Transpose()]
    ours_and_theirs += [T.ColorJitter((0.7, 0.9)), RandomSepia(), T.ColorJitter(saturation=(0.5, 0.8))]
    passes.clear()
    planned = T.Compose(ours_and_theirs)(item, rng=0)
    assert (planned.size, passes) == ((90, 60), {})
    fused = planned.image
    assert passes == {"resampling": 1, "colour": 1}
    assert difference(fused, T.Compose(ours_and_theirs, fuse=False)(item, rng=0).image).mean() < 3


@pytest.mark.parametrize("kind", items_of_every_class())
def test_the_image_of_every_class_of_item_follows(kind):
    item = items_of_every_class()[kind]
    assert np.array_equal(Transpose()(item).image, item.image.swapaxes(-3, -2))


def test_targets_follow_and_predictions_come_back():
    item = items_of_every_class()["masks"]
    moved, before = Transpose()(item), item.target
    boxes = hfvision.ops.masks_to_boxes(before.masks)  # a turned box is fitted to its mask
    assert np.array_equal(moved.target.semantic, before.semantic.T)
    assert np.array_equal(moved.target.extras["trimap"], before.extras["trimap"].T)
    assert np.array_equal(moved.target.masks, before.masks.swapaxes(1, 2))
    np.testing.assert_allclose(moved.target.boxes, boxes[:, [1, 0, 3, 2]])
    # A transpose is a mirror, so left and right change places.
    np.testing.assert_allclose(moved.target.instances.keypoints[..., :2], before.instances.keypoints[:, ::-1, 1::-1])
    np.testing.assert_allclose(moved.to_original(moved.target.boxes), boxes, atol=1e-4)


def test_colours_are_those_of_the_matrix_and_of_the_function():
    image, offsets = texture(30, 50), np.array([[90], [-40], [5]])
    mixed = Planned(lambda: [T.ColorMatrix(np.hstack((SEPIA, offsets)))])(image)
    assert difference(mixed, (image @ SEPIA.T + offsets.T).clip(0, 255)).max() < 1
    assert np.array_equal(Solarize()(image), v2.functional.solarize(v2.functional.to_image(image), 128).movedim(0, 2))


def test_a_colour_function_keeps_its_place_between_two_resamplings():
    image, pipeline = texture(30, 50), [T.Resize((45, 70)), Solarize(), T.RandomHorizontalFlip(1)]
    assert np.array_equal(T.Compose(pipeline)(image), T.Compose(pipeline, fuse=False)(image))


def test_their_batches_do_not_depend_on_the_workers_and_change_with_the_epoch(shard_dir):
    stream = hfvision.stream(shard_dir, "train").map(T.Compose([RandomShear(), RandomSepia(), Solarize()]))
    loader = hfvision.Loader(stream, 4, 2)
    assert steps(hfvision.Loader(stream, 4)) == steps(loader) != steps(loader)


def test_a_geometric_one_is_rejected_where_the_target_would_stay_behind(shard_dir):
    with pytest.raises(ValueError, match="Transpose would move image and target apart"):
        hfvision.stream(shard_dir, "train", transform=Transpose())


def test_a_subclass_with_a_call_of_its_own_runs_in_a_stream(shard_dir):
    class Renaming(T.RandomHorizontalFlip):
        def __call__(self, item, rng=None):
            return super().__call__(item, rng).replace(key="renamed")

    stream = hfvision.stream(shard_dir, "train")
    item = stream.map(Renaming(1))[0]
    assert item.key == "renamed" and np.array_equal(item.image, stream[0].image[:, ::-1])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [T.AffineWarp(np.zeros((2, 3)), 9)], "with an inverse"),
        (lambda: [T.AffineWarp([[1, 0, 0], [0, 1, 0], [0.1, 0, 1]], 9)], "an affine map"),
        (lambda: [T.AffineWarp(np.eye(3), (0, 9))], "size"),
        (lambda: [T.ColorMatrix(np.eye(2))], r"\(3, 3\) or \(3, 4\)"),
        (lambda: [T.ColorFunction(lambda pixels: pixels / 2)], "must return uint8"),
        (lambda: [np.eye(3)], "A plan holds AffineWarp"),
        (lambda: T.ColorMatrix(np.eye(3)), "list of operations"),
        (lambda: None, "list of operations"),
    ],
)
def test_a_plan_that_cannot_work_says_why(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Planned(make)(texture(9, 12))


def test_the_epoch_reaches_a_subclass_that_has_its_own_call(shard_dir):
    epochs = []

    class Watched(T.Transform):
        def __call__(self, subject, rng=None):
            return super().__call__(subject, rng)

        def plan(self, item, context):
            epochs.append(context.epoch)
            return []

    hfvision.stream(shard_dir, "val").map(Watched()).at_epoch(3)[0]
    assert epochs == [3]


def test_one_that_changes_only_the_target_keeps_its_neighbours_fused(passes):
    item = items_of_every_class()["boxes"]
    plain = T.Compose([T.Resize((60, 90)), T.RandomRotation(10)])(item, rng=0)
    passes.clear()
    kept = T.Compose([T.Resize((60, 90)), KeepFirstObject(), T.RandomRotation(10)])(item, rng=0)
    pixels = kept.image
    assert passes == {"resampling": 1}
    assert np.array_equal(pixels, plain.image)
    assert (len(kept.target), len(plain.target) > 1) == (1, True)
    np.testing.assert_allclose(kept.target.boxes, plain.target.boxes[:1], atol=1)


def test_one_that_mixes_gets_partners_that_have_had_the_earlier_steps(shard_dir):
    stream = hfvision.stream(shard_dir, "train")
    resized = {item.key: item.image for item in stream.map(T.Resize((16, 24)))}
    mixed = stream.map(T.Compose([T.Resize((16, 24)), T.RandomApply([Overlay()], p=1)]))
    for item in mixed:
        partner = item.extras["partner"]
        assert partner != item.key
        assert difference(item.image, resized[item.key] // 2 + resized[partner] // 2).mean() < 2
    assert steps(hfvision.Loader(mixed, 4)) == steps(hfvision.Loader(mixed, 4, 2))


def test_an_apply_that_cannot_work_says_why(shard_dir):
    class Undeclared(Overlay):
        needs_partners = False

    class Silent(T.Transform):
        def apply(self, item, context):
            pass

    stream = hfvision.stream(shard_dir, "train")
    with pytest.raises(TypeError, match="Set needs_partners = True"):
        stream.map(Undeclared())[0]
    with pytest.raises(TypeError, match=r"Silent\.apply must return an item"):
        stream.map(Silent())[0]
    with pytest.raises(ValueError, match="Overlay changes both image and target"):
        hfvision.stream(shard_dir, "train", transform=Overlay())
