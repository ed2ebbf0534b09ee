import pickle

import numpy as np
import pytest
from torchvision.transforms import v2

from hfvision import transforms as T
from tests.support.images import texture
from tests.support.scenes import item_of, painted_item

TRANSFORMS = [
    T.Resize(33),
    T.RandomResizedCrop((31, 47)),
    T.RandomHorizontalFlip(),
    T.RandomAffine(30, (0.1, 0.2), (0.8, 1.2), 5, interpolation=v2.InterpolationMode.NEAREST),
    T.ColorJitter(0.3, 0.3, 0.3, 0.1),
    T.Compose([T.Compose([T.RandomAffine(9)]), T.ColorJitter(0.5)]),
]
each_transform = pytest.mark.parametrize("transform", TRANSFORMS, ids=lambda transform: type(transform).__name__)


def snapshot(item):
    return item.key, item.image.tobytes(), item.target.boxes.tolist(), item.target.masks.tobytes()


@each_transform
def test_the_input_is_unchanged_and_a_seed_gives_one_result_also_after_pickling(transform):
    item = painted_item(np.random.default_rng(0), with_masks=True)
    before = snapshot(item)
    results = [snapshot(transform(item, seed)) for seed in range(6)]
    copy = pickle.loads(pickle.dumps(transform))
    assert [snapshot(pickle.loads(pickle.dumps(copy(item, seed)))) for seed in range(6)] == results
    assert snapshot(item) == before
    assert any(result != before for result in results)


@each_transform
@pytest.mark.parametrize("size", [(1, 1), (2, 301), (50, 70)])
def test_odd_sizes_and_no_objects(transform, size):
    for seed in range(5):
        image, target = transform(item_of(texture(*size), masks=np.zeros((0, *size))), seed)
        assert (target.boxes.shape, target.masks.shape) == ((0, 4), (0, *image.shape[:2]))


@each_transform
def test_what_is_no_known_item_is_an_error_that_names_its_class(transform):
    with pytest.raises(TypeError, match="ndarray"):
        transform(texture(5, 7))


def test_a_function_sees_the_steps_before_it_and_its_edits_last():
    def mark_corner(item):
        item.image[0, 0] = 1, 2, 3
        return item

    result = T.Compose([T.Resize((10, 20)), mark_corner, T.RandomHorizontalFlip(1)])(item_of(texture(30, 50)))
    assert result.image[0, 19].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("step", "message"),
    [(v2.RandomHorizontalFlip(), "from torchvision"), (T.Resize, "an instance"), (lambda item: item.image, "ndarray")],
)
def test_steps_that_cannot_work_are_refused(step, message):
    with pytest.raises(TypeError, match=message):
        T.Compose([step])(item_of(texture(5, 7)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: T.Resize(0), "size"),
        (lambda: T.Resize((4, 5.5)), "size"),
        (lambda: T.Resize((4, 5), max_size=9), "max_size"),
        (lambda: T.Resize(4, "lanczos"), "interpolation"),
        (lambda: T.RandomResizedCrop(4, scale=(1, 0.5)), "scale"),
        (lambda: T.RandomResizedCrop(4, ratio=(0, 1)), "ratio"),
        (lambda: T.RandomHorizontalFlip(50), "probability"),
        (lambda: T.RandomAffine(-5), "degrees"),
        (lambda: T.RandomAffine(5, translate=(10, 10)), "translate"),
        (lambda: T.RandomAffine(5, shear=90), "shear"),
        (lambda: T.RandomAffine(5, fill=0.5), "fill"),
        (lambda: T.ColorJitter(hue=0.6), "hue"),
        (lambda: T.ColorJitter(brightness=float("nan")), "brightness"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_function_that_resizes_only_the_image_is_refused_after_a_planned_step():
    steps = T.Compose([T.Resize((40, 60)), lambda item: item.replace(image=item.image[::2, ::2])])
    with pytest.raises(ValueError, match=r"\(20, 30\), but its target has \(40, 60\)"):
        steps(item_of(texture(30, 50)))
