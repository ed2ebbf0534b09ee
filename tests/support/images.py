import io

import cv2
import numpy as np
import PIL.Image

HEIGHT, WIDTH = 24, 40


def texture(height, width, seed=0, grain=8):
    """Smooth random RGB with no symmetry, so that a flip, a transpose or a shift shows."""
    coarse = np.random.default_rng(seed).uniform(0, 255, (height // grain + 2, width // grain + 2, 3))
    return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC).clip(0, 255).astype(np.uint8)


def encode(pixels, codec="JPEG", mode=None, orientation=None, **options):
    image = PIL.Image.fromarray(pixels)
    if orientation:
        options["exif"] = PIL.Image.Exif()
        options["exif"][0x0112] = orientation
    buffer = io.BytesIO()
    (image.convert(mode) if mode else image).save(buffer, codec, **options)
    return buffer.getvalue()


def save(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def difference(first, second):
    return np.abs(np.asarray(first, np.float64) - np.asarray(second, np.float64))


def photo(path, seed, size=(HEIGHT, WIDTH)):
    """Lossless whatever the suffix, so that pixels can be compared exactly."""
    pixels = texture(*size, seed)
    save(path, encode(pixels, "PNG"))
    return pixels


def blocks(values, size=(HEIGHT, WIDTH), dtype=np.uint8):
    """A mask of the first value, with an off-centre block of each further one. Block i has the box `block_box(i)`."""
    mask = np.full(size, values[0], dtype)
    for number, value in enumerate(values[1:]):
        left, top, right, bottom = block_box(number)
        mask[top:bottom, left:right] = value
    return mask


def block_box(number):
    return [2 + 9 * number, 1 + 2 * number, 9 + 9 * number, 6 + 4 * number]


def block_masks(*numbers):
    return np.array([blocks(range(5)) == number + 1 for number in numbers], np.uint8)


def palette_png(indices):
    image = PIL.Image.fromarray(indices).convert("P")
    image.putpalette(np.random.default_rng(0).integers(256, size=768).tolist())
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def noise(seed, *shape):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)
