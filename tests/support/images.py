import io

import cv2
import numpy as np
import PIL.Image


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
