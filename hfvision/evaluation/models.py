"""Calls a model without training it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from hfvision.loading.normalization import Normalization, Normalize

Model = Callable[[torch.Tensor], Any]


@contextmanager
def evaluating(
    model: Model, device: torch.device | str | None, normalize: Normalize | None, native: bool
) -> Iterator[Model]:
    """The model in evaluation mode and without gradients, taking images as `Normalization` does."""
    modules = list(model.modules()) if isinstance(model, torch.nn.Module) else []
    if device is None:
        device = next((parameter.device for module in modules for parameter in module.parameters()), "cpu")
    normalization, modes = Normalization(normalize or (0, 1), native), [m.training for m in modules]
    for module in modules[:1]:
        module.eval()
    try:
        with torch.no_grad():
            yield lambda images: model(normalization(images.to(device)))
    finally:
        for module, training in zip(modules, modes, strict=True):
            module.training = training
