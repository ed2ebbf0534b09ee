"""`select` and `at_epoch`."""

from itertools import islice

import numpy as np
import pytest
import torch

import hfvision
from hfvision import Loader
from tests.support.batches import AUGMENT, keys, ranks, steps


def stamp(item, rng):
    return item.replace(key=f"{item.key}#{rng.integers(10**9)}")


def names(stream):
    return [item.key for item in stream]


def unstamped(stamped):
    return [key.partition("#")[0] for key in stamped]


@pytest.fixture
def stream(shard_dir):
    return hfvision.stream(shard_dir, "train")


each_stream = pytest.mark.parametrize(
    "make",
    [
        lambda s: s.map(stamp),
        lambda s: s.map(stamp).shuffle(3).repeat(2),
        lambda s: s.filter(lambda info: len(info["boxes"])).repeat(2).shuffle(1).map(stamp),
        lambda s: s.tile(32).shuffle(5, lanes=3).map(stamp),
        lambda s: hfvision.concat(s.shuffle(1), s.tile(40).shuffle(2)).map(stamp),
        lambda s: hfvision.mix([s, s.select([4, 2])], [2, 1], length=40).shuffle(8).map(stamp),
        lambda s: s.shuffle(2).map(stamp).select(range(22, 0, -1)),
        lambda s: s.shuffle(2).map(stamp).at_epoch(3),
    ],
)


@each_stream
def test_a_selection_has_those_samples_with_their_draws(stream, make):
    whole = make(stream)
    indices = np.random.default_rng(0).integers(-len(whole), len(whole), 25)
    assert names(whole.select(indices)) == [whole[index].key for index in indices]
    assert [whole.select(indices).info(n)["key"] for n in range(25)] == [whole.info(i)["key"] for i in indices]


@each_stream
def test_it_keeps_its_samples_in_every_epoch_and_under_a_shuffle(stream, make):
    part = make(stream).select([9, 1, 1, 17, 4, 12])
    first, later = names(part), names(part.at_epoch(5))
    assert unstamped(first) == unstamped(later) and not set(first) & set(later)
    assert sorted(unstamped(names(part.shuffle(4).at_epoch(2)))) == sorted(unstamped(first))


def test_the_other_methods_work_on_a_selection(stream):
    indices = [20, 3, 4, 11, 3]
    part, chosen = stream.select(indices), [stream[index] for index in indices]
    assert names(part.filter(lambda info: info["image_id"] != 4)) == [item.key for item in chosen if item.image_id != 4]
    tiles = list(stream.tile(32))
    assert names(part.tile(32)) == [tile.key for item in chosen for tile in tiles if tile.source_key == item.key]
    assert sorted(key for own in part.hold_out(1) for key in names(own)) == sorted(names(part))
    assert sorted(hfvision.coco_ground_truth(part).imgs) == [4, 5, 12, 21]


@pytest.mark.parametrize("indices", [[2, 0], (2, 0), range(2, -1, -2), np.uint8([2, 0]), torch.tensor([2, 0])], ids=str)
def test_indices_of_any_kind(stream, indices):
    assert names(stream.select(indices)) == [stream[2].key, stream[0].key]


def test_an_empty_selection(stream):
    assert list(stream.select([])) == list(Loader(stream.shuffle().select([]).shuffle(), 2)) == []


@pytest.mark.parametrize(
    ("indices", "message"),
    [([23], "no item 23"), ([-24], "no item -24"), ([True, False], "flatnonzero"), ([0.5], "whole"), ([[1]], "whole")],
)
def test_bad_indices_are_named(stream, indices, message):
    with pytest.raises((IndexError, TypeError), match=message):
        stream.select(indices)


def test_a_selection_resumes_on_other_ranks_and_its_state_fits_no_other(stream):
    part = stream.select(range(20, 2, -1)).shuffle(1).map(AUGMENT)
    first, resumed = Loader(part, 4), ranks(part, 2, 4)
    list(islice(first, 2))
    for loader in resumed:
        loader.load_state_dict(first.state_dict())
    assert steps(*resumed) == steps(Loader(part, 4))[2:]
    with pytest.raises(ValueError, match="stream"):
        Loader(stream.select(range(18)).shuffle(1).map(AUGMENT), 4).load_state_dict(first.state_dict())


def test_at_epoch_gives_a_stock_dataloader_the_loaders_epochs(stream):
    train = stream.shuffle(3).repeat(2).map(AUGMENT)
    loader, epochs = Loader(train, 5), []
    for epoch in range(3):
        stock = torch.utils.data.DataLoader(train.at_epoch(epoch), 5, num_workers=epoch, collate_fn=hfvision.collate)
        epochs.append(steps(stock))
        assert epochs[-1] == steps(loader)
    assert epochs[0] != epochs[1] != epochs[2]


def test_the_epoch_stays_fixed_in_derived_streams_and_in_a_loader(stream):
    expected = names(stream.shuffle(3).map(stamp).at_epoch(4))
    assert names(stream.at_epoch(1).at_epoch(4).shuffle(3).map(stamp)) == expected
    loader = Loader(stream.shuffle(3).map(stamp).at_epoch(4), 5)
    assert keys(loader) == keys(loader) == expected
    with pytest.raises(ValueError, match="different epochs"):
        hfvision.concat(stream.at_epoch(1), stream)
    with pytest.raises(ValueError, match="epoch"):
        stream.at_epoch(-1)
