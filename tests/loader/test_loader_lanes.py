"""How many classes a rank's batch holds when the shards are sorted by class."""

import numpy as np
import pytest

import hfvision
from tests.support.batches import build_classes, ranks
from tests.support.server import serve
from tests.support.told import assert_told, telling


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    counts = {f"class{label:02d}": 32 for label in range(24)}
    return build_classes(tmp_path_factory.mktemp("sorted"), counts, rows_a_shard=32)


def classes_in_a_batch(stream, world_size):
    loaders = ranks(stream, world_size, 16 * world_size)
    return np.mean([len(next(iter(loader)).labels.unique()) for loader in loaders])


def test_a_ranks_batch_of_local_shards_is_as_mixed_as_a_single_ranks(folder):
    stream = hfvision.stream(folder).shuffle()
    assert classes_in_a_batch(stream, 16) > 0.9 * classes_in_a_batch(stream, 1) > 10


def test_the_warning_for_remote_shards_counts_by_rank(folder, tmp_path):
    with serve(folder) as server:
        stream = hfvision.stream(server.url, cache_dir=tmp_path).shuffle()
        assert len(hfvision.Loader(stream, 16)) == 48
        with telling() as told:
            len(hfvision.Loader(stream, 16, rank=3, world_size=8))
    assert_told(told, "each of the 8 ranks", "shuffle=True")
