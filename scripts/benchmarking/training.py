"""Training steps of real models on a GPU, and how long each waits for its batch."""

import time
from collections.abc import Callable, Iterable
from itertools import islice
from typing import NamedTuple

import ultralytics_peer  # noqa: F401  # isort: skip - it keeps Ultralytics offline

import torch
from torchvision.models import resnet50
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import DetectionModel

import hfvision

Step = Callable[[hfvision.Batch], None]
WARM_UP_STEPS = 8


class Training(NamedTuple):
    """`waiting` is the share of the time between the end of a step and the next batch being ready on the GPU."""

    images_a_second: float
    waiting: float


def resnet_step(classes: int) -> Step:
    model = resnet50(num_classes=classes).to("cuda", memory_format=torch.channels_last)
    return _step(model, lambda batch: torch.nn.functional.cross_entropy(model(batch.images), batch.labels))


def yolo_step(classes: int) -> Step:
    model = DetectionModel("yolo11n.yaml", nc=classes, verbose=False).to("cuda", memory_format=torch.channels_last)
    model.args = get_cfg()

    def loss(batch: hfvision.Batch) -> torch.Tensor:
        inputs = batch.to_ultralytics()
        return model(inputs | {"img": inputs["img"] / 255})[0].sum()

    return _step(model, loss)


def _step(model: torch.nn.Module, loss: Callable[[hfvision.Batch], torch.Tensor]) -> Step:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)

    def step(batch: hfvision.Batch) -> None:
        with torch.autocast("cuda", torch.bfloat16):
            value = loss(batch)
        optimizer.zero_grad()
        value.backward()
        optimizer.step()

    return step


def train(batches: Iterable[hfvision.Batch], step: Step, steps: int) -> Training:
    """Each step ends by waiting for the GPU, as one that logs its loss does. So no work of the Loader is hidden."""
    stream, ends, waits = torch.cuda.current_stream(), [time.perf_counter()], []
    for batch in islice(batches, WARM_UP_STEPS + steps):
        stream.synchronize()
        waits.append(time.perf_counter() - ends[-1])
        step(batch)
        stream.synchronize()
        ends.append(time.perf_counter())
    seconds = ends[-1] - ends[WARM_UP_STEPS]
    return Training(steps * len(batch) / seconds, sum(waits[WARM_UP_STEPS:]) / seconds)
