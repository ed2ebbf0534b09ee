"""Which epoch a pass gives, after other passes, looks, `set_epoch` and saved states."""

from itertools import islice

import pytest
import torch

import hfvision
from hfvision import Loader
from tests.support.batches import AUGMENT, samples, steps


@pytest.fixture
def stream(shard_dir):
    return hfvision.stream(shard_dir, "train").shuffle().map(AUGMENT)


def first_steps(stream, epoch, count):
    return steps(islice(Loader(stream.at_epoch(epoch), 2), count))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("looks", [False, True])
def test_a_pass_that_is_broken_off_uses_up_its_epoch(stream, workers, looks):
    loader = Loader(stream, 2, workers)
    for epoch in range(3):
        if looks:
            next(iter(loader))
        assert loader.epoch == epoch
        assert steps(islice(loader, 3)) == first_steps(stream, epoch, 3)


def test_only_one_look_in_a_row_is_free(stream):
    loader = Loader(stream, 2)
    looks = [samples(next(iter(loader))) for _ in range(4)]
    assert looks == [first_steps(stream, epoch, 1)[0] for epoch in (0, 0, 1, 2)]


def test_iterators_that_are_left_open_do_not_hold_the_epoch_back(stream):
    loader, left_open = Loader(stream, 2), []
    for epoch, count in ((0, 1), (0, 3), (1, 2), (2, 2)):
        left_open.append(iter(loader))
        assert steps(islice(left_open[-1], count)) == first_steps(stream, epoch, count)


def test_a_state_from_after_a_break_resumes_there(stream):
    loader, resumed = Loader(stream, 2), Loader(stream, 2)
    look = iter(loader)
    next(look)
    for _ in range(2):
        list(islice(loader, 3))
    resumed.load_state_dict(loader.state_dict())
    next(iter(resumed))
    assert steps(resumed) == first_steps(stream, 1, None)[3:]
    assert resumed.epoch == 2


def test_set_epoch_repeats_a_pass_that_was_broken_off(stream):
    loader = Loader(stream, 2)
    for _ in range(2):
        loader.set_epoch(4)
        assert steps(islice(loader, 3)) == first_steps(stream, 4, 3)


def with_epoch(item, epoch):
    return item.replace(extras={"epoch": epoch})


def test_further_passes_in_a_framework_s_epoch_are_new_and_resume(stream):
    short = stream.select(range(4)).map(with_epoch)
    loader, passes, states = Loader(short, 2), [], []
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        for _ in range(3):
            passes.append([])
            for batch in loader:
                assert batch.extras["epoch"].tolist() == [epoch, epoch]
                passes[-1].append(samples(batch))
                states.append(loader.state_dict())
    assert len({repr(one) for one in passes}) == 9
    assert passes[3] == steps(Loader(short.at_epoch(1), 2))
    for state, expected in ((states[7], passes[4]), (states[8], passes[4][1:])):
        resumed = Loader(short, 2)
        resumed.load_state_dict(state)
        resumed.sampler.set_epoch(1)
        assert (steps(resumed), steps(resumed)) == (expected, passes[5])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mode", ["max_size_cycle", "min_size"])
def test_lightning_repeats_no_batch_of_two_loaders(stream, mode):
    import lightning

    seen = []

    class Module(lightning.LightningModule):
        def configure_optimizers(self):
            return None

        def training_step(self, batches, number):
            seen.extend(repr(samples(batch)) for batch in batches)

    loaders = [Loader(stream.select(range(4)), 2), Loader(stream.select(range(4, 18)), 2)]
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", **quiet)
    trainer.fit(Module(), lightning.pytorch.utilities.CombinedLoader(loaders, mode))
    assert len(set(seen)) == len(seen) == (42 if mode == "max_size_cycle" else 12)


def pixels_of_passes(dataset, **options):
    torch.manual_seed(5)
    loader = torch.utils.data.DataLoader(dataset, batch_size=None, collate_fn=pixels, **options)
    return [list(loader) for _ in range(2)]


def pixels(item):
    return item.image.tobytes()


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_a_stock_data_loader_draws_afresh_from_torch_s_seed(stream, options):
    part = stream.select(range(4))
    passes = pixels_of_passes(torch.utils.data.ConcatDataset([part, part]), **options)
    assert len({*passes[0], *passes[1]}) == 16
    assert pixels_of_passes(torch.utils.data.ConcatDataset([part, part]), **options) == passes
    assert pixels_of_passes(part.at_epoch(0), **options) == [list(map(pixels, part))] * 2


def test_a_stock_data_loader_reaches_all_of_a_mix_and_refuses_epochs(stream):
    mixed = hfvision.mix([stream.select(range(2)), stream.select(range(2, 10))], length=4)
    torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(mixed, 4, collate_fn=hfvision.collate)
    assert len({key for _ in range(30) for batch in loader for key in batch.keys}) == 10
    with pytest.raises(TypeError, match="at_epoch"):
        next(iter(torch.utils.data.DataLoader(stream.map(with_epoch), collate_fn=hfvision.collate)))


def test_a_stream_that_a_transform_reads_stays_repeatable_in_workers(stream):
    loader = Loader(stream.map(lambda item: stream[3]), 2, 1)
    assert steps(islice(loader, 2)) == [samples(hfvision.collate([stream[3]] * 2))] * 2
