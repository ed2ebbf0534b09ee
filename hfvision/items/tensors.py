"""Takes tensors where arrays are meant, without loading torch for those who have none."""

import sys
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

if TYPE_CHECKING:
    import torch

Array: TypeAlias = "np.ndarray | torch.Tensor"


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def to_numpy(value: Any) -> np.ndarray:
    if not is_tensor(value):
        return np.asarray(value)
    value = value.detach().cpu()
    return (value.float() if value.is_floating_point() and value.element_size() < 4 else value).numpy()


def like(model: Any, array: np.ndarray) -> Any:
    """`array` as a tensor on the device of `model`, if that is a tensor."""
    return sys.modules["torch"].as_tensor(array, device=model.device) if is_tensor(model) else array
