from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hfvision
from hfvision import Loader
from tests.support.batches import AUGMENT, build_classes, keys, ranks, steps
from tests.support.images import blocks, encode, photo, save
from tests.support.scenes_on_disk import scene_stream


@pytest.fixture(scope="module")
def animals(tmp_path_factory):
    return hfvision.stream(build_classes(tmp_path_factory.mktemp("animals"), {"cat": 80, "dog": 16, "eel": 4}))


@pytest.fixture(scope="module")
def plants(tmp_path_factory):
    return hfvision.stream(build_classes(tmp_path_factory.mktemp("plants"), {"ash": 7}))


def own_keys(stream):
    return [stream.info(i)["key"] for i in range(len(stream))]


def test_filter_keeps_what_the_annotations_say_before_or_after_a_shuffle(shard_dir):
    stream = hfvision.stream(shard_dir, "train")
    expected = [item.key for item in stream if "sign" in [stream.metainfo.classes[i] for i in item.target.labels]]
    assert own_keys(stream.filter(lambda info: "sign" in info["classes"])) == expected and 0 < len(expected) < 23
    assert sorted(keys(Loader(stream.shuffle().filter(lambda info: "sign" in info["classes"]), 4))) == expected
    assert list(Loader(stream.filter(lambda info: False).shuffle(), 4)) == []


def test_balance_after_a_transform_is_refused(animals):
    with pytest.raises(ValueError, match="must come before map"):
        animals.map(AUGMENT).balance()


@pytest.mark.parametrize(
    "change", [lambda s: s, lambda s: s.filter(lambda i: i["key"] != "1.png"), lambda s: s.tile(40)]
)
def test_ranks_take_equal_steps_and_count_each_sample_once(tmp_path, change):
    stream = change(scene_stream(tmp_path, [(100, 100), (33, 37), (35, 38), (39, 36), (34, 35)]))
    for own in (stream, stream.shuffle()):
        loaders = ranks(own, 2, 4)
        assert len(steps(*loaders)) == len(loaders[0]) == len(loaders[1]) == -(-len(stream) // 4)
        assert sorted(keys(loaders[0]) + keys(loaders[1])) == sorted(own_keys(stream))


def test_balance_repeats_by_the_square_root_of_rarity(animals):
    def counts(stream):
        return Counter(key[:3] for key in own_keys(stream))

    assert counts(animals.balance(0.64)) == {"cat": 80, "dog": 32, "eel": 16}
    assert counts(animals.balance()) == {
        "cat": 80,
        "dog": round(16 * (100 / 48) ** 0.5),
        "eel": round(4 * (100 / 12) ** 0.5),
    }
    assert counts(animals.balance(0.001)) == counts(animals)
    assert set(own_keys(animals.balance())) == set(own_keys(animals))
    with pytest.raises(ValueError, match="share of the samples"):
        animals.balance(5)


def test_an_image_gets_the_factor_of_its_rarest_class(shard_dir):
    stream = hfvision.stream(shard_dir, "train")
    present = {item.key: set(item.target.labels) for item in stream}
    shares = {label: np.mean([label in labels for labels in present.values()]) for label in range(3)}
    factors = {key: max([1, *(shares[label] ** -0.5 for label in labels)]) for key, labels in present.items()}
    copies = Counter(own_keys(stream.balance(1)))
    assert all(abs(copies[key] - factor) < 1 for key, factor in factors.items())
    assert abs(copies.total() - sum(factors.values())) <= 1.5


def test_balance_counts_over_joined_streams_and_each_copy_draws_afresh(animals, plants):
    stream = hfvision.concat(animals, plants).balance(28 / 107)
    assert Counter(key[:3] for key in own_keys(stream))["ash"] == 14
    assert len({item.image.tobytes() for item in stream.map(AUGMENT)}) == len(stream)


def test_balance_finds_the_classes_of_masks(tmp_path):
    for number in range(4):
        photo(tmp_path / f"data/images/{number}.png", number)
        save(tmp_path / f"data/masks/{number}.png", encode(blocks([0, 255, 1 if number == 2 else 0]), "PNG"))
    folder = hfvision.build(
        "segmentation_folder", tmp_path / "data", tmp_path / "out", classes=["a", "b"], progress=False
    )
    assert own_keys(hfvision.stream(folder).balance(1)) == ["0.png", "1.png", "2.png", "2.png", "3.png"]


@pytest.mark.slow
@given(st.lists(st.integers(0, 5), min_size=3, max_size=3).filter(any), st.integers(12, 60), st.integers(1, 9))
def test_a_mix_gives_exact_shares_and_repeats_nothing_before_a_stream_is_used_up(animals, weights, length, lanes):
    names = "cat", "dog", "eel"
    parts = [animals.select_classes([name]) for name in names]
    mixed, seen = hfvision.mix(parts, weights, length=length).shuffle(lanes=lanes), Counter()
    for epoch in range(3):
        found = [item.key for item in mixed.at_epoch(epoch)]
        seen.update(found)
        for name, weight, part in zip(names, weights, parts, strict=True):
            assert abs(sum(key.startswith(name) for key in found) - length * weight / sum(weights)) <= 1
            assert np.ptp([seen[key] for key in own_keys(part)]) <= 1


@pytest.mark.parametrize("order", [lambda s: s, lambda s: s.shuffle(), lambda s: s.map(AUGMENT).repeat(2).shuffle()])
def test_each_batch_of_a_mix_has_the_proportions_and_its_labels_go_by_name(animals, plants, order):
    stream = order(hfvision.mix(animals, plants, weights=[3, 1], length=96))
    assert stream.metainfo.classes == ("cat", "dog", "eel", "ash")
    for batch in Loader(stream, 16):
        assert [stream.metainfo.classes[label] for label in batch.labels] == [key[:3] for key in batch.keys]
        assert 3 <= (batch.labels == 3).sum() <= 5


def test_a_mix_within_a_join_can_be_shuffled(animals, plants):
    stream = hfvision.concat(hfvision.mix([plants, plants]), animals).shuffle()
    assert sorted(own_keys(stream)) == sorted(own_keys(plants) * 2 + own_keys(animals))
    assert len({key[:3] for key in own_keys(stream)[:30]}) > 2
    assert sorted(own_keys(stream.filter(lambda info: info["key"] < "cat005"))) == sorted(
        own_keys(plants) * 2 + own_keys(animals)[:5]
    )


def test_balance_counts_repeats_and_leaves_a_mix_alone(animals, plants):
    stream = hfvision.concat(plants.repeat(9), animals.select_classes(["eel"])).balance(36 / 67)
    assert Counter(key[:3] for key in own_keys(stream)) == {"ash": 63, "eel": 12}
    with pytest.raises(ValueError, match="before they are mixed"):
        hfvision.mix(animals, plants).balance()
    with pytest.raises(ValueError, match="stream 1 rounds to no sample"):
        hfvision.mix([animals, plants], [999, 1])


@pytest.mark.parametrize("weights", [[1], [0, 0], [-1, 2], [1, float("nan")]])
def test_bad_weights_are_refused(animals, plants, weights):
    with pytest.raises(ValueError, match="weights"):
        hfvision.mix([animals, plants], weights)


def test_an_empty_stream_cannot_give_a_share(animals):
    with pytest.raises(ValueError, match="is empty"):
        hfvision.mix(animals, animals.filter(lambda info: False))


@pytest.mark.slow
def test_many_shards_that_are_sorted_by_class_are_reported_and_a_shuffled_build_mixes_them(tmp_path):
    def classes_a_batch(stream):
        return np.mean([len({stream.info(i)["label"] for i in range(at, at + 64)}) for at in range(0, 1216, 64)])

    counts = {f"c{number:02d}_": 17 for number in range(72)}
    in_order = hfvision.stream(build_classes(tmp_path, counts, rows_a_shard=17))
    with pytest.warns(hfvision.DataWarning, match=r"sorted by class.*shuffle=True.*lanes=36"):
        assert classes_a_batch(in_order.shuffle()) < 34
    expected = sorted(own_keys(in_order))
    stream = hfvision.stream(build_classes(tmp_path, counts, rows_a_shard=17, shuffle=True)).shuffle()
    assert classes_a_batch(stream) > 40 and sorted(own_keys(stream)) == expected  # a true permutation gives 43
