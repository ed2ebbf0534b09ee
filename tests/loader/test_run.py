"""Runs whose ranks, batch size, data and weights change on the way."""

import json
import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest

import hfvision
from hfvision import Loader
from hfvision import transforms as T
from tests.support.batches import AUGMENT, keys, ranks, samples
from tests.support.images import texture


class Folder:
    """Shards that grow by appends. `keys` has those of all rows so far."""

    def __init__(self, path, count, name="cat"):
        self.path, self.keys = path, []
        self.append(count, name)

    def append(self, count, name="cat"):
        new = [f"{self.path.name}{number}" for number in range(len(self.keys), len(self.keys) + count)]
        items = [hfvision.ImageWithLabel(texture(20 + n % 5, 28, n), 0, key=key) for n, key in enumerate(new)]
        hfvision.write(items, self.path, classes=[name], mode="append", shard_size=12_000, progress=False)
        self.keys += new

    def stream(self):
        return hfvision.stream(self.path)


def take_steps(stream, state, rng, **options):
    """Resume on random ranks and take a few steps of one epoch. Return the keys of each, and the new state."""
    world = rng.choice([1, 2, 3])
    loaders = ranks(stream, world, world * rng.randint(1, 4), **options)
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(state))
    taken = list(islice(zip(*loaders, strict=True), rng.randint(1, 6)))
    (state,) = {json.dumps(loader.state_dict()) for loader in loaders}
    assert len(state) < 600
    return [key for batches in taken for key in keys_of(batches)], state


def keys_of(batches):
    return [
        key for batch in batches for key, is_valid in zip(batch.keys, batch.valid.tolist(), strict=True) if is_valid
    ]


KINDS = {
    "stored": lambda stream: stream,
    "shuffled": lambda stream: stream.shuffle(1, lanes=3),
    "filtered tiles": lambda stream: stream.filter(lambda info: info["key"][-1] != "3").tile((30, 16), 0).shuffle(2),
    "grouped": lambda stream: stream.shuffle(3),
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", KINDS)
def test_each_epoch_has_once_the_rows_that_it_began_with(tmp_path, kind, seed):
    rng, folder, state = random.Random(seed), Folder(tmp_path / "a", 23), None
    options = {"group_by": "aspect"} if kind == "grouped" else {}
    for epoch in range(3):
        expected, seen = sorted(item.key for item in KINDS[kind](folder.stream())), []
        while not state or json.loads(state)["epoch"] == epoch:
            found, state = take_steps(KINDS[kind](folder.stream()), state, rng, **options)
            seen += found
            if rng.random() < 0.3:
                folder.append(rng.randint(1, 7), rng.choice(["cat", "dog", "eel"]))
        assert sorted(seen) == expected
    assert len(folder.keys) > 23


@pytest.mark.parametrize("seed", range(8))
def test_no_source_of_a_changing_mix_repeats_or_misses_a_row(tmp_path, seed):
    rng, state, weights = random.Random(seed), None, [1, 1, 1]
    folders = [Folder(tmp_path / name, count) for name, count in zip("abc", (41, 17, 3), strict=True)]
    lanes, length = rng.choice([1, 4, 16]), rng.choice([None, 50, 10_000])
    seen, counts_at_append = Counter(), {}

    def mixed():
        return hfvision.mix([folder.stream() for folder in folders], weights, length=length).shuffle(seed, lanes=lanes)

    for _ in range(25):
        if rng.random() < 0.5:
            weights = [rng.choice([1, 5]), rng.choice([0, 1, 3]), rng.choice([0, 1])]
        if state and rng.random() < 0.15:
            (folder := rng.choice(folders)).append(3)
            counts_at_append |= dict.fromkeys(folder.keys[-3:], max(seen[key] for key in folder.keys))
        found, state = take_steps(mixed(), state, rng)
        seen.update(found)
    # Lanes are level only at the end of an epoch, and the rows of an append join at the end of a source's pass.
    loader = Loader(mixed(), 1)
    loader.load_state_dict(json.loads(state))
    stage, start = loader._run.samples.dataset.stage, json.loads(state)
    passes = {}
    for position in range(stage.length - (len(loader) - loader.state_dict()["step"]), stage.length):
        source, place, cycle = stage.locate(position, start["epoch"])
        seen[key := source.raw_item(place, cycle).key] += 1
        passes[key] = max(passes.get(key, 0), cycle + 1)
    for folder, first in zip(folders, (41, 17, 3), strict=True):
        old = [seen[key] for key in folder.keys[:first]]
        assert max(old) - min(old) <= 1 or not any(key in passes for key in folder.keys)
    assert all(seen[key] == count for key, count in passes.items() if key not in counts_at_append)
    assert all(0 < seen[key] <= count for key, count in passes.items())


def test_the_rest_of_an_epoch_has_the_pixels_of_an_unbroken_run(tmp_path):
    folder = Folder(tmp_path / "a", 23)
    first = Loader(folder.stream().shuffle().map(AUGMENT), 4)
    whole = samples(*first)
    first.set_epoch(0)
    begun = list(islice(first, 2))
    folder.append(9)
    released = {name: value for name, value in first.state_dict().items() if name not in ("shards", "steps")}
    for state in (first.state_dict(), released):
        second = Loader(folder.stream().shuffle().map(AUGMENT), 7, 1)
        second.load_state_dict(state)
        assert (len(second), second.state_dict()["step"]) == (5, 2)
        assert samples(*begun, *second) == whole and sorted(keys(second)) == sorted(folder.keys)


def test_an_assigned_mix_goes_on_from_the_last_batch_and_tells_its_sources(tmp_path):
    cats, dogs = Folder(tmp_path / "a", 30).stream(), Folder(tmp_path / "b", 30, "dog").stream()
    loader = Loader(hfvision.mix([cats, dogs], [3, 1], length=48).shuffle(lanes=2), 4)
    before = list(islice(loader, 4))
    loader.stream = hfvision.mix([cats, dogs], [1, 3], length=48).shuffle(lanes=2)
    after = list(loader)
    assert len(set(keys_of(before + after))) == 48
    assert [sum(int(batch.sources.sum()) for batch in own) for own in (before, after)] == [4, 24]
    assert all(batch.known_classes.tolist() == np.eye(2, dtype=bool)[batch.sources].tolist() for batch in after)
    following = keys(loader)
    assert max(Counter([*keys_of(before + after), *following]).values()) == 3 and len(following) == 48


def test_a_schedule_by_steps_counts_across_epochs_breaks_and_batch_sizes(tmp_path):
    stream = (
        Folder(tmp_path / "a", 12).stream().map(T.During(range(7), T.Resize((8, 8)), T.Resize((4, 4)), unit="step"))
    )
    loader = Loader(stream, 4, 1)
    sides = [batch.images.shape[-1] for batch in (*loader, *islice(loader, 2), *islice(loader, 1, 2))]
    assert sides == [8] * 6 and loader.batch_at(2, 2).images.shape[-1] == 4
    resumed = Loader(stream, 2)
    resumed.load_state_dict(loader.state_dict() | {"steps": 6})
    assert loader.state_dict()["steps"] == 7 and [batch.images.shape[-1] for batch in resumed] == [8, 4]
    with pytest.raises(TypeError, match="needs the step"):
        stream.at_epoch(1)[0]


def test_samples_are_drawn_by_weights_that_workers_get_anew_in_each_epoch(tmp_path):
    stream = Folder(tmp_path / "a", 12).stream().shuffle(4)
    counts = Counter(item.key for item in stream.sample([6, 3, 1, *[0] * 9], 2000))
    assert [counts[stream[n].key] for n in range(3)] == pytest.approx([1200, 600, 200], abs=70) and len(counts) == 3
    losses = np.zeros(12)
    loader = Loader(stream.sample(lambda epoch: losses, 8).map(AUGMENT).shuffle(2), 4, 2)
    for hard in ([1, 2], [7]):
        losses[:] = np.isin(range(12), hard)
        assert set(keys(loader)) == {stream[n].key for n in hard}
    with pytest.raises(ValueError, match="each of the 12 samples"):
        stream.sample([1, 2])
    with pytest.raises(ValueError, match="before sample"):
        stream.sample(np.ones(12)).filter(bool)


def test_classes_that_look_like_one_are_told(tmp_path):
    planes = [Folder(tmp_path / name, 1, name).stream() for name in ("airplane", "Aeroplanes")]
    with pytest.warns(hfvision.DataWarning, match="'airplane' and 'Aeroplanes'"):
        hfvision.concat(planes)


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 9])
def test_lightning_resumes_with_another_batch_size_and_more_data(tmp_path, batch_size):
    import lightning
    import torch

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(())), [[], []]

        def training_step(self, batch):
            self.seen[self.current_epoch] += batch.keys
            return self.weight * 2

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def fit(size, checkpoint=None, **options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, default_root_dir=tmp_path, **quiet | options)
        trainer.fit(module := Module(), Loader(folder.stream().shuffle(), size), ckpt_path=checkpoint)
        return module.seen

    folder = Folder(tmp_path / "a", 23)
    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=4, save_top_k=-1)
    whole, _ = fit(3, callbacks=[saver])
    folder.append(5)
    rest, following = fit(batch_size, tmp_path / "step=4.ckpt", enable_checkpointing=False)
    assert rest == whole[12:] and sorted(following) == sorted(folder.keys)
    rest, following = fit(batch_size, tmp_path / "step=8.ckpt", enable_checkpointing=False)  # an epoch's last step
    assert rest == [] and sorted(following) == sorted(folder.keys)


def test_one_look_at_a_batch_loses_nothing_when_the_stream_changes(tmp_path):
    folder = Folder(tmp_path, 23)
    loader = Loader(folder.stream().shuffle(), 4)
    next(iter(loader))
    folder.append(9)
    loader.stream = folder.stream().shuffle()
    assert sum(map(len, loader)) == 32


def test_weights_that_change_in_a_pass_do_not_depend_on_the_workers(tmp_path):
    first, second = (Folder(tmp_path / name, 8).stream() for name in "ab")

    def keys(workers):
        weights = np.ones(8)
        seen = []
        for batch in Loader(
            hfvision.mix([first.sample(lambda epoch: weights), second], [1, 1], length=80), 10, workers
        ):
            seen += batch.keys
            weights[:] = np.eye(8)[3]
        return seen

    assert keys(0) == keys(1)
