"""What every contender does to a photograph."""

from typing import NamedTuple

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
