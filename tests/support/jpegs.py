"""Baseline JPEGs of every kind that is decoded by region, and what libjpeg-turbo makes of them."""

import io

import imagecodecs
import numpy as np
import PIL.Image

from hfvision.window import Window
from tests.support.images import encode, noise, texture

SAMPLINGS = {"grey": (1, 1), "4:4:4": (1, 1), "4:2:2": (2, 1), "4:2:0": (2, 2)}


def reference(data, reduced_by=1):
    if reduced_by == 1:
        return imagecodecs.jpeg8_decode(data, outcolorspace="RGB")
    image = PIL.Image.open(io.BytesIO(data))
    image.draft("RGB", (image.width // reduced_by, image.height // reduced_by))
    return np.array(image.convert("RGB"))


def random_window(rng, size):
    """One that often touches an edge, where chroma has no neighbour."""
    (top, bottom), (left, right) = (
        np.sort(rng.integers(-side // 4, side + side // 4 + 1, 2).clip(0, side - 1)).tolist() for side in size
    )
    return Window(top, left, bottom - top + 1, right - left + 1)


def random_jpeg(rng, most=(70, 150)):
    """A picture as Pillow saves it, or random coefficients under random Huffman tables."""
    size, kind = (int(rng.integers(8, most[0])), int(rng.integers(17, most[1]))), rng.choice(list(SAMPLINGS))
    restarts = int(rng.choice([0, 0, 1, 2, 7, 30]))
    if rng.random() < 0.15:
        return crafted_jpeg(rng, (size[0] // 2 + 4, size[1]), kind, restarts)
    seed = int(rng.integers(1000))
    pixels = [texture(*size, seed), noise(seed, *size, 3), (noise(seed, *size, 3) > 127) * np.uint8(255)][seed % 3]
    options = {"quality": int(rng.integers(5, 101))}
    if rng.random() < 0.2:
        options = {"qtables": rng.integers(1, rng.choice([3, 60, 400]), (2, 64)).tolist()}
    options |= {"mode": "L"} if kind == "grey" else {"subsampling": kind}
    return encode(pixels, optimize=seed % 3 == 0, restart_marker_blocks=restarts, **options)


def crafted_jpeg(rng, size, kind, restarts=0, norm=1900):
    """Each component has its own tables, with codes of up to 16 bits. A block's coefficients reach about `norm`."""
    (across, down), count = SAMPLINGS[kind], 1 if kind == "grey" else 3
    steps = rng.integers(1, 12, (count, 64)) * (1 + norm // 4000)
    symbols = [range(12), [0, 0xF0, *(run << 4 | bits for run in range(16) for bits in range(1, 11))]]
    tables = [[_random_codes(rng, symbols[is_ac]) for is_ac in (0, 1)] for _ in range(count)]
    frame = bytes([8, *size[0].to_bytes(2), *size[1].to_bytes(2), count])
    scan, header = bytes([count]), b"\xff\xd8"
    for number in range(count):
        frame += bytes([number + 1, across << 4 | down if number == 0 else 0x11, number])
        scan += bytes([number + 1, number * 0x11])
        header += _segment(0xDB, bytes([0x10 | number]) + steps[number].astype(">u2").tobytes())
        for is_ac, codes in enumerate(tables[number]):
            counts = np.bincount(list(map(len, codes.values())), minlength=17)[1:].tolist()
            header += _segment(0xC4, bytes([is_ac << 4 | number, *counts, *codes]))
    header += _segment(0xC1, frame) + _segment(0xDD, restarts.to_bytes(2)) + _segment(0xDA, scan + b"\0\x3f\0")
    mcus = -(-size[0] // (8 * down)) * -(-size[1] // (8 * across))
    for number, first in enumerate(range(0, mcus, restarts or mcus)):
        bits, before = "", [0] * count
        for component in ([0] * (across * down) + [1, 2][: count - 1]) * min(restarts or mcus, mcus - first):
            values = rng.normal(size=64) * (rng.random(64) < rng.choice([0.02, 0.2, 1]))
            values = values / (np.linalg.norm(values) or 1) * norm * rng.choice([0.05, 1]) / steps[component]
            block = values.clip(-1023, 1023).astype(int).tolist()
            bits += _block_bits(block, before[component], *tables[component])
            before[component] = block[0]
        bits += "1" * (-len(bits) % 8)
        marker = bytes([0xFF, 0xD0 + (number - 1) % 8]) if number else b""
        header += marker + int(bits, 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\0")
    return header + b"\xff\xd9"


def _segment(marker, body):
    return bytes([0xFF, marker]) + (len(body) + 2).to_bytes(2) + body


def _random_codes(rng, symbols):
    lengths = np.sort(rng.integers(rng.integers(1, 12), 17, len(symbols)))
    while (2.0**-lengths).sum() >= 1:
        lengths[(lengths == lengths[0]).sum() - 1] += 1
    codes, code = {}, 0
    for symbol, length in zip(rng.permutation(symbols).tolist(), lengths.tolist(), strict=True):
        codes[symbol] = f"{code:016b}"[:length]
        code += 1 << 16 - length
    return codes


def _block_bits(block, dc_before, dc_codes, ac_codes):
    def coded(codes, run, value):
        size = abs(value).bit_length()
        return codes[run << 4 | size] + (f"{value if value > 0 else value + (1 << size) - 1:0{size}b}" if size else "")

    bits, run = coded(dc_codes, 0, block[0] - dc_before), 0
    for value in block[1:]:
        if value:
            bits += ac_codes[0xF0] * (run // 16) + coded(ac_codes, run % 16, value)
        run = 0 if value else run + 1
    return bits + (ac_codes[0] if run else "")
