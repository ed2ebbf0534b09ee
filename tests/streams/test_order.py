from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hfvision.loader.schedule import Schedule
from hfvision.streams.order import Order, permute
from hfvision.utils import key_of


def whole_order(sizes, lanes=16, key=0):
    order = Order(np.array(sizes), lanes, key)
    return np.array([order[position] for position in range(sum(sizes))])


@given(st.lists(st.integers(0, 30), min_size=1, max_size=12), st.integers(1, 20), st.integers(0, 2**64 - 1))
def test_an_epoch_has_every_sample_once(sizes, lanes, key):
    assert sorted(whole_order(sizes, lanes, key)) == list(range(sum(sizes)))


def test_all_orders_of_a_few_samples_are_equally_likely():
    counts = Counter(tuple(permute(i, 4, key_of(seed)) for i in range(4)) for seed in range(2400))
    assert len(counts) == 24
    assert min(counts.values()) > 65 and max(counts.values()) < 135


@pytest.mark.parametrize("shards", [1, 5, 200])
def test_data_sorted_by_class_is_mixed_about_as_by_a_true_permutation(shards):
    def classes_a_batch(order):
        return np.mean([len(set(batch)) for batch in (order // 400).reshape(-1, 32)])

    order = whole_order([8000 // shards] * shards)
    assert classes_a_batch(order) > 0.85 * classes_a_batch(np.random.default_rng(0).permutation(8000))


def test_few_shards_are_open_at_a_time_and_a_rank_reads_its_share_of_them():
    shards = whole_order([20] * 800) // 20
    first_use, last_use = np.unique(shards, return_index=True)[1], len(shards) - np.unique(shards[::-1], True)[1]
    assert max(((first_use <= at) & (at < last_use)).sum() for at in range(0, len(shards), 50)) <= 16 * 2
    schedule = Schedule(len(shards), batch_size=5, rank=3, world_size=8, drop_last=True, lanes=16)
    read = {shards[position] for step in range(len(schedule)) for position in schedule.positions(step)}
    assert len(read) <= 800 // 8 + 2


@given(st.integers(1, 60), st.integers(1, 7), st.integers(1, 5), st.booleans(), st.integers(1, 20))
def test_ranks_take_equal_steps_and_share_each_global_batch(length, batch_size, world_size, drop_last, lanes):
    ranks = [Schedule(length, batch_size, rank, world_size, drop_last, lanes) for rank in range(world_size)]
    alone = Schedule(length, batch_size * world_size, 0, 1, drop_last, lanes)
    assert {len(rank) for rank in ranks} == {len(alone)}
    for step in range(len(alone)):
        assert len({len(rank.positions(step)) for rank in ranks}) == 1
        assert sorted(p for rank in ranks for p in rank.positions(step) if p < length) == list(alone.positions(step))
    covered = [position for step in range(len(alone)) for position in alone.positions(step)]
    assert covered == list(range(length - length % (batch_size * world_size) if drop_last else length))


@pytest.mark.parametrize(("world_size", "batch_size"), [(2, 1), (3, 4), (3, 16), (5, 7), (6, 2)])
def test_any_number_of_ranks_keeps_to_about_its_share_of_the_lanes(world_size, batch_size):
    for rank in range(world_size):
        schedule = Schedule(10_000, batch_size, rank, world_size, drop_last=True, lanes=16)
        phases = {position % 16 for step in range(len(schedule)) for position in schedule.positions(step)}
        assert phases == schedule.phases() and len(phases) <= 16 / world_size + 4


@given(st.lists(st.integers(0, 30), min_size=1, max_size=12), st.integers(1, 20), st.integers(0, 2**64 - 1))
def test_the_spans_tell_when_each_shard_is_read(sizes, lanes, key):
    shards, spans = np.repeat(range(len(sizes)), sizes), list(Order(np.array(sizes), lanes, key).spans())
    told = {(shard, position) for shard, start, stop in spans for position in range(start, stop, lanes)}
    assert told >= {(shards[sample], position) for position, sample in enumerate(whole_order(sizes, lanes, key))}
    assert len(spans) < np.count_nonzero(sizes) + lanes
