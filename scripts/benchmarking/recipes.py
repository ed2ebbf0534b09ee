"""What every contender does to a photograph."""

from typing import NamedTuple

import numpy as np

BATCH_SIZE = 16
DEGREES = 10
JITTER = 0.3


class Recipe(NamedTuple):
    """A resized crop and a flip. `heavy` adds a rotation, and brightness, contrast and saturation."""

    size: tuple[int, int] = (640, 640)
    scale: tuple[float, float] = (0.3, 1.0)
    heavy: bool = False
    boxes: bool = True
    masks: bool = False


LIGHT = Recipe()
HEAVY = Recipe(heavy=True)
INSTANCE = Recipe(heavy=True, masks=True)
CLASSIFICATION = Recipe((224, 224), (0.08, 1.0), boxes=False)


def box_corners(row: dict) -> np.ndarray:
    return np.array(row["objects"]["bbox"], np.float32).reshape(-1, 2, 2).cumsum(axis=1)


def moved_boxes(
    corners: np.ndarray, size: tuple[int, int], start: np.ndarray, shape: np.ndarray, mirrored: int, degrees: float
) -> np.ndarray:
    """Move (N, 2, 2) corners by a peer's draws, and return the (M, 4) boxes that stay."""
    limit = np.array(size[::-1])
    corners = ((corners - start[::-1]) / shape[::-1]).clip(0, 1)
    corners = corners[(corners[:, 1] > corners[:, 0]).all(axis=1)]
    centres, halves = (
        (corners.mean(axis=1) - 0.5) * (1 - 2 * mirrored, 1) * limit,
        (corners[:, 1] - corners[:, 0]) / 2 * limit,
    )
    if degrees:
        cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
        turn = np.array(((cos, -sin), (sin, cos)))
        centres, halves = centres @ turn, halves @ np.abs(turn)
    boxes = np.hstack([(centres + side * halves + limit / 2).clip(0, limit) for side in (-1, 1)])
    return boxes[(boxes[:, 2:] > boxes[:, :2]).all(axis=1)]
