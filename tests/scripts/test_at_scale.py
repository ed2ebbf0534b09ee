import json
import re
import subprocess
import sys
import time
import zlib
from collections import defaultdict
from pathlib import Path

import psutil
import pytest
import torch

import hfvision
from hfvision import transforms as T
from tests.support.processes import torchrun
from tests.support.scenes_on_disk import scene_stream

pytestmark = pytest.mark.slow
SCRIPTS = Path(__file__).parents[2] / "scripts"


def logged(path):
    steps = defaultdict(dict)
    for line in map(json.loads, path.read_text().splitlines()):
        steps[line["epoch"], line["step"]] |= line["samples"]
    return steps


def test_two_ranks_killed_in_mid_epoch_and_resumed_on_one_see_the_batches_of_an_unbroken_run(tmp_path):
    tiles = scene_stream(tmp_path, [(200, 330), (30, 31), (260, 170), (150, 300)], 20, shard_size=1).tile(32, pad=True)
    augment = T.Compose([T.RandomHorizontalFlip(), T.ColorJitter(0.3, 0.3, 0.3)])
    loader = hfvision.Loader(tiles.shuffle(seed=0).map(augment), 4, drop_last=True)
    unbroken = {
        (epoch, step): {key: zlib.crc32(image.numpy().tobytes()) for key, image in zip(b.keys, b.images, strict=True)}
        for epoch in range(2)
        for step, b in enumerate(loader)
    }
    checkpoint, first_log, second_log = tmp_path / "run.pt", tmp_path / "first", tmp_path / "second"
    command = [SCRIPTS / "train_ddp.py", tmp_path / "out", "--checkpoint", checkpoint, "--tile", 32]
    command += ["--global-batch-size", 4, "--save-every", 7]

    with torchrun(2, *command, "--record", first_log) as run:
        while not checkpoint.exists() and run.poll() is None:
            time.sleep(0.005)
        for process in psutil.Process(run.pid).children(recursive=True):
            process.kill()
    state = torch.load(checkpoint)["loader"]
    stopped_at = state["epoch"], state["step"]
    assert run.returncode and state["step"]

    assert torchrun(1, *command, "--record", second_log, "--num-workers", 1).wait(240) == 0
    before, after = {at: step for at, step in logged(first_log).items() if at < stopped_at}, logged(second_log)
    assert min(after) == stopped_at and before | after == unbroken


def test_a_hundred_million_samples_start_and_resume_in_little_memory():
    command = [sys.executable, SCRIPTS / "measurements/scale.py", "start"]
    sizes = re.findall(r"(-?\d+) MB", subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    assert len(sizes) == 2 and 10 < max(map(int, sizes)) < 500
