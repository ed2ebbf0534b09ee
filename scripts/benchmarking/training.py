"""Images a second on a device, and the share of a real training step that is spent waiting for them."""

import statistics
import time
from collections.abc import Callable

import torch
from contenders import Epoch, Workload
from torchvision.models import resnet50


def report_on_device(workload: Workload, device: torch.device, runs: int) -> None:
    model = resnet50(num_classes=2).to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def train(images: torch.Tensor) -> None:
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(images / 255).float().logsumexp(dim=1).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    epochs, results = workload.ours | workload.peers, {}
    for _ in range(runs + 1):
        for name, epoch in epochs.items():
            alone, (whole, waiting) = _run(epoch, device, len)[0], _run(epoch, device, train)
            results.setdefault(name, []).append((workload.samples / alone, workload.samples / whole, waiting / whole))
    for name, (_, *measured) in results.items():  # the first run warms up
        alone, training, share = map(statistics.median, zip(*measured, strict=True))
        print(f"  {name:36} {alone:6.0f}/s; with a ResNet-50 step {training:6.0f}/s, waiting {share:.0%}", flush=True)


def _run(epoch: Epoch, device: torch.device, step: Callable[[torch.Tensor], object]) -> tuple[float, float]:
    """The seconds of an epoch, and those in which the device had no batch to work on."""
    computing = torch.get_device_module(device).current_stream
    start = asked = time.perf_counter()
    waiting = 0.0
    for images, *_ in epoch():
        images = images.to(device, non_blocking=True)
        _wait_for(computing(device))
        waiting += time.perf_counter() - asked
        step(images)
        _wait_for(computing(device))
        asked = time.perf_counter()
    return asked - start, waiting


def _wait_for(stream: object) -> None:
    if isinstance(stream, torch.cuda.Stream):
        stream.synchronize()
