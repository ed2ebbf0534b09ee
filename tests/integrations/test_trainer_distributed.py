import json
from collections import Counter
from pathlib import Path

import pytest

from tests.support.batches import build_classes
from tests.support.processes import torchrun

pytestmark = pytest.mark.slow
# An epoch is three steps of four samples, and one of a sample and its padding.
SAMPLES, STEPS, EPOCHS = 13, 4, 3
SETUPS = ["lightning-step", "lightning-epoch", "lightning-validation", "accelerate", "trainer-1", "trainer-3"]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """For each rank and run, named by its setup and the batches done before it: each step's labels and checksums."""
    root = tmp_path_factory.mktemp("frameworks")
    shards = build_classes(root, {f"class{label:02d}": 1 for label in range(SAMPLES)})
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(Path(__file__).parents[2])
        run = torchrun(2, "-m", "tests.support.frameworks", shards, root)
    try:
        assert run.wait(600) == 0
    finally:
        run.terminate()
    return [json.loads((root / f"{rank}.json").read_text()) for rank in range(2)]


def test_two_ranks_see_each_sample_once_an_epoch_with_new_draws_and_resume_in_place(ranks):
    """One test, so that tests run in parallel do not each launch the ranks."""
    for setup in SETUPS:
        steps = [first + second for first, second in zip(*(runs[f"{setup} 0"] for runs in ranks), strict=True)]
        assert len(steps) == STEPS * EPOCHS, setup
        epochs = [[sample for step in steps[at : at + STEPS] for sample in step] for at in range(0, len(steps), STEPS)]
        for *samples, _padding in epochs:
            assert Counter(label for label, _ in samples) == Counter(range(SAMPLES)), setup
        assert len({tuple(label for label, _ in samples) for samples in epochs}) == EPOCHS, setup
        assert len({checksum for samples in epochs for _, checksum in samples[:-1]}) == SAMPLES * EPOCHS, setup

        for runs in ranks:
            starts = [int(name.split()[1]) for name in runs if name.startswith(f"{setup} ")]
            assert STEPS in starts
            for start in starts:
                assert runs[f"{setup} {start}"] == runs[f"{setup} 0"][start:], (setup, start)

    assert sorted(ranks[0]["evaluated"]) == list(range(SAMPLES))
