import pickle

import numpy as np
import pytest

import hfvision
from hfvision import transforms as T

AUGMENT = [T.RandomResizedCrop((24, 36)), T.RandomAffine(10), T.ColorJitter(0.3)]


@pytest.fixture
def stream(shard_dir):
    return hfvision.stream(shard_dir, split="train")


def ids(stream):
    return [item.image_id for item in stream]


def pixels(stream):
    return [item.image.tobytes() for item in stream]


def test_length_and_indexing(stream):
    assert ids(stream) == list(range(1, 24))
    assert (len(stream), stream[np.int64(9)].image_id, stream[-1].image_id) == (23, 10, 23)
    for index in (23, -24):
        with pytest.raises(IndexError):
            stream[index]


def test_a_shuffle_depends_on_its_seed_and_leaves_the_stream_alone(stream):
    first, again, second = (ids(stream.shuffle(seed=seed)) for seed in (0, 0, 1))
    assert first == again != second
    assert sorted(first) == sorted(second) == ids(stream) != first


def test_repeat_before_a_shuffle_mixes_the_copies_and_after_it_does_not(stream):
    mixed, passes = ids(stream.repeat(2).shuffle()), ids(stream.shuffle().repeat(2))
    assert sorted(mixed) == sorted(ids(stream) * 2) and len(set(mixed[:23])) < 23
    assert sorted(passes[:23]) == sorted(passes[23:]) == ids(stream) and passes[:23] != passes[23:]


def test_each_copy_draws_afresh(stream):
    assert len(set(pixels(stream.map(T.Compose(AUGMENT)).repeat(3)))) == 69


def test_maps_fuse_and_draw_alike_wherever_they_stand(stream):
    chained = stream.map(AUGMENT[0]).map(AUGMENT[1]).shuffle(seed=3).map(AUGMENT[2])
    assert pixels(chained) == pixels(stream.shuffle(seed=3).map(T.Compose(AUGMENT)))


def test_the_seed_reaches_the_transforms(stream):
    first, second = (set(pixels(stream.map(AUGMENT[1]).shuffle(seed=seed))) for seed in (0, 1))
    assert not first & second


def test_a_function_may_edit_its_item_without_changing_the_stream(stream):
    def edit(item):
        item.image[:], item.target.labels[:], item.target.boxes[:], item.target.extras["id"][:] = 0, 0, 0, 0
        return item

    assert not stream.map(edit)[3].image.any()
    assert stream[3].image.any() and stream[3].target.boxes.any()


def test_a_used_stream_pickles_small(stream):
    used = stream.shuffle().map(T.Compose(AUGMENT))
    expected, data = pixels(used), pickle.dumps(used)
    assert len(data) < 6000
    assert pixels(pickle.loads(data)) == expected


@pytest.mark.parametrize("n", [0, -1, 1.5, None])
def test_a_bad_repeat_count_is_refused(stream, n):
    with pytest.raises(ValueError, match="whole number"):
        stream.repeat(n)
