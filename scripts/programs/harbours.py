"""Generates a COCO-format dataset that looks like aerial photographs: ships, yachts and seaplanes among islands."""

import json
from pathlib import Path

import cv2
import numpy as np

WHITE, GLASS, STEEL, TEAK = (244, 244, 240), (36, 58, 82), (74, 80, 90), (204, 164, 112)
PAINTS = [(214, 72, 56), (240, 176, 52), (52, 120, 196), (64, 160, 120), (226, 226, 220)]
# The colour of the ground by its height. The shore is at 0.
GROUND = {
    -2.6: (12, 46, 84),
    -1.1: (18, 82, 122),
    -0.35: (38, 146, 164),
    -0.03: (136, 210, 200),
    0.0: (236, 224, 186),
    0.1: (218, 202, 152),
    0.17: (110, 148, 80),
    0.7: (52, 104, 60),
    1.5: (116, 122, 92),
}
# Each class has a range of lengths in pixels, and one side of its outline from bow to stern, for a length of 100.
CLASSES = {
    "ship": ((170, 230), [(50, 0), (46, 4), (40, 8), (31, 10), (-46, 10), (-50, 7)]),
    "yacht": ((80, 115), [(50, 0), (40, 7), (26, 13), (6, 16), (-25, 16), (-50, 13)]),
    "seaplane": (
        (85, 115),
        [(44, 2), (38, 6), (22, 7), (18, 52), (14, 56), (6, 54), (1, 7), (-32, 3), (-37, 19), (-45, 19), (-46, 1)],
    ),
}


def write_harbours(folder: Path, count: int, size: tuple[int, int], objects: int, seed: int = 0) -> None:
    """Write one split: `count` images of `size` (height, width), each with up to `objects` objects."""
    rng = np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    images, annotations = [], []
    for image_id in range(count):
        pixels, is_taken = _islands(size, rng)
        for _ in range(objects):
            if annotation := _add_object(pixels, is_taken, rng):
                annotations.append({"id": len(annotations) + 1, "image_id": image_id, **annotation})
        name = f"{image_id:04d}.jpg"
        cv2.imwrite(str(folder / name), pixels[..., ::-1])
        images.append({"id": image_id, "file_name": name, "height": size[0], "width": size[1]})
    categories = [{"id": number, "name": name} for number, name in enumerate(CLASSES, 1)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "annotations.json").write_text(json.dumps(document))


def _noise(size: tuple[int, int], grain: int, rng: np.random.Generator) -> np.ndarray:
    coarse = rng.standard_normal((size[0] // grain + 2, size[1] // grain + 2), np.float32)
    return cv2.resize(coarse, size[::-1], interpolation=cv2.INTER_CUBIC)


def _islands(size: tuple[int, int], rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """An RGB image of sea and land, and a mask of where no object may be put."""
    height = sum(_noise(size, 400 >> octave, rng) * 0.5**octave for octave in range(7))
    height = (height - np.quantile(height[::8, ::8], 0.8)) / height.std()
    colours = np.dstack([np.interp(height, list(GROUND), channel) for channel in zip(*GROUND.values(), strict=True)])
    hills = 1 + cv2.Sobel(height, -1, 1, 0) + cv2.Sobel(height, -1, 0, 1) + 0.07 * _noise(size, 4, rng)
    light = np.where(height > 0.14, hills, 1 + 0.012 * _noise(size, 5, rng))
    return (colours * light[..., None]).clip(0, 255).astype(np.uint8), height > -0.1


def _add_object(pixels: np.ndarray, is_taken: np.ndarray, rng: np.random.Generator) -> dict | None:
    """Paint an object on free water and return its annotation, or None if no room is found."""
    label = int(rng.integers(len(CLASSES)))
    name, (lengths, side) = list(CLASSES.items())[label]
    outline = np.array(side + [(x, -y) for x, y in reversed(side)])
    for _ in range(30):
        angle, scale = rng.uniform(0, 2 * np.pi), rng.uniform(*lengths) / 100
        turn = scale * np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        centre = rng.uniform(0, pixels.shape[1::-1])
        ring = outline @ turn + centre
        # The margin leaves room for a label above the box.
        (left, top), (right, bottom) = ring.min(axis=0).astype(int) - (14, 34), ring.max(axis=0).astype(int) + 14
        room = is_taken[top:bottom, left:right]
        if min(left, top) >= 0 and room.shape == (bottom - top, right - left) and not room.any():
            break
    else:
        return None
    room[:] = True
    shadow = outline @ turn + centre + (6 if name == "seaplane" else 3)
    parts = [(np.array(points) @ turn + centre, colour) for points, colour in _parts(name, outline, rng)]
    for points, colour in [(shadow, (10, 40, 66)), *parts]:
        cv2.fillPoly(pixels, [np.rint((points - 0.5) * 16).astype(np.int32)], colour, cv2.LINE_AA, shift=4)
    bbox = [*ring.min(axis=0).tolist(), *np.ptp(ring, axis=0).tolist()]
    return {"category_id": label + 1, "bbox": bbox, "segmentation": [ring.ravel().tolist()]}


def _parts(name: str, outline: np.ndarray, rng: np.random.Generator) -> list[tuple]:
    """Polygons and their colours, in the order of painting."""

    def block(x: float, y: float, length: float, width: float, colour: tuple | None = None) -> tuple:
        corners = [(x, y), (x + length, y), (x + length, y + width), (x, y + width)]
        return corners, colour or PAINTS[rng.integers(len(PAINTS))]

    if name == "ship":
        cargo = [block(x, y, 8.6, 4) for x in range(-30, 30, 10) for y in (-7, -2, 3)]
        bridge = [block(-44, -8, 10, 16, WHITE), block(-37, -7, 1.5, 14, GLASS)]
        return [(outline, WHITE), (outline * (0.98, 0.9), STEEL), *cargo, *bridge]
    if name == "yacht":
        deck = [(outline * (0.88, 0.78), TEAK), (outline * (0.5, 0.62), GLASS), block(-27, -9, 32, 18, WHITE)]
        return [(outline, WHITE), *deck]
    return [
        (outline, WHITE),
        block(6, 38, 12, 8, PAINTS[0]),
        block(6, -46, 12, 8, PAINTS[0]),
        block(25, -4, 7, 8, GLASS),
    ]
