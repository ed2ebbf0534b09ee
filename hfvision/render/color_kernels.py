"""Compiled loops over the pixels of a photo."""

import numpy as np

from hfvision.compiling import kernel


@kernel
def shift_hsv(values: np.ndarray, turns: float, saturation_gain: float, value_gain: float) -> None:
    """In place, on the (3 * N,) uint8 red, green and blue of N pixels. It has no branch, so that it is vectorised."""
    zero, one, half, two, four, six, top = (
        np.float32(0), np.float32(1), np.float32(0.5), np.float32(2), np.float32(4), np.float32(6), np.float32(255)
    )  # fmt: skip
    shift, saturating, brightening = np.float32(turns % 1 * 6), np.float32(saturation_gain), np.float32(value_gain)
    for pixel in range(len(values) // 3):
        red, green = np.float32(values[3 * pixel]), np.float32(values[3 * pixel + 1])
        blue = np.float32(values[3 * pixel + 2])
        value = max(red, green, blue)
        chroma = value - min(red, green, blue)
        # The hue counts sixths of the circle.
        rise = green - blue if value == red else blue - red if value == green else red - green
        hue = (six if value == red else two if value == green else four) + rise / max(chroma, one) + shift
        new_value = min(value * brightening, top)
        new_chroma = new_value * min(chroma * saturating / max(value, one), one)
        for channel in range(3):
            sector = hue + np.float32(5 - 2 * channel)
            sector -= six * np.floor(sector * (one / six))
            values[3 * pixel + channel] = np.int32(
                new_value - new_chroma * min(max(min(sector, four - sector), zero), one) + half
            )
