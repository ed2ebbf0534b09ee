"""Decodes damaged JPEGs and forged tables with every buffer beside a page that cannot be touched.

Numba's bounds check does not see raw addresses, so a stray access must end this process. Run it as
`python -m tests.codecs.guarded_jpeg SEED CASES`. With `SHORT`, buffers are that many bytes shorter than they claim.
"""

import ctypes
import json
import mmap
import sys
from collections import Counter

import numpy as np

from hfvision.codecs.jpeg import regions
from hfvision.codecs.jpeg import seek_table as walk
from hfvision.codecs.jpeg.seek_table import HEAD_BYTES, empty_table
from hfvision.codecs.jpeg.segments import read_baseline
from tests.support.jpegs import random_jpeg, random_window, reference

CASES_PER_FILE = 10
_protect = ctypes.CDLL(None).mprotect


def guarded(rng, content, short=0):
    """A copy that begins right after a forbidden page, or more often ends right before one."""
    content = np.frombuffer(content, np.uint8)
    inner = -(-len(content) // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE), np.uint8)
    start = mmap.PAGESIZE + (inner - len(content) + short) * (rng.random() < 0.75)
    copy = pages[start : start + len(content)]
    copy[:] = content
    for first in (0, mmap.PAGESIZE + inner):
        assert _protect(ctypes.c_void_p(pages.ctypes.data + first), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return copy


def damaged(rng, data, head):
    """Some bytes changed, most often among the first `head`, or a stretch overwritten, or the end cut off."""
    data, way = bytearray(data), rng.integers(6)
    if way == 0:
        return bytes(data[: rng.integers(len(data) + 1)])
    if way == 1:
        start = rng.integers(len(data))
        filler = [b"\xff", b"\0", b"\xff\0", b"\xff\xd0", rng.bytes(50)][rng.integers(5)] * len(data)
        data[start:] = filler[: len(data) - start]
    for _ in range(rng.integers(1, 5) * (way > 1)):
        place = rng.integers(head if way < 4 else len(data))
        data[place] = rng.choice([0, 1, 2, 255, rng.integers(256), data[place] ^ 1 << rng.integers(8)])
    return bytes(data)


def decoded(rng, data, table, size, reduced_by):
    window = random_window(rng, [max(-(-side // reduced_by), 1) for side in size])
    out = guarded(rng, bytes(3 * window.height * window.width)).reshape(*window.size, 3)
    regions.scratch = regions.Scratch()  # so that each buffer has just the size that is asked for
    is_done = regions.decode_into(guarded(rng, data), guarded(rng, table), window, reduced_by, out)
    return (out, window) if is_done else None


def one_case(rng, data, header, table, decoded):
    if rng.random() < 0.5:  # a table that is not the file's
        other = damaged(rng, data, header.start) if rng.random() < 0.5 else data
        forged = damaged(rng, table, HEAD_BYTES) if other is data or rng.random() < 0.5 else table
        is_done = decoded(rng, other, forged, header[:2], int(rng.choice([1, 2, 4, 8])))
        return "forged and decoded" if is_done else "forged and refused"
    data = damaged(rng, data, header.start)
    if (header := read_baseline(data)) is None:
        return "no header"
    outcome, table = regions.walk_file(guarded(rng, data), header)
    if outcome != walk.WHOLE:
        return "cut off" if outcome == walk.CUT_OFF else "unusual"
    # At full scale, since Pillow, which does the others, refuses more headers than libjpeg-turbo.
    out, window = decoded(rng, data, table, header[:2], 1)
    assert np.array_equal(out, reference(data)[window.slices]), data
    return "damaged, and as libjpeg-turbo has it"


def main(seed, cases, short=0, decoded=decoded):
    rng, outcomes = np.random.default_rng(seed), Counter()
    regions.allocate = lambda nbytes: guarded(rng, rng.bytes(1) * nbytes, min(short, nbytes))
    regions.empty_table = lambda *arguments: guarded(rng, empty_table(*arguments))
    while outcomes.total() < cases:
        data = random_jpeg(rng, (50, 200))
        header = read_baseline(data)
        table = regions.walk_file(guarded(rng, data), header)[1]
        outcomes.update(one_case(rng, data, header, table, decoded) for _ in range(CASES_PER_FILE))
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
