"""Gives the damaged JPEGs and forged tables of `guarded_jpeg` to the CUDA kernels, which run on the processor.

Run it as `python -m tests.render.guarded_gpu SEED CASES`. With `SHORT`, the GPU's buffers are that many bytes shorter.
"""

import math
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch

from hfvision.codecs.jpeg import regions
from hfvision.render.batch_plan import RenderCommand, RenderSource, pack_commands
from hfvision.render.gpu import packing, renderer
from hfvision.window import Window
from tests.codecs.guarded_jpeg import guarded, main
from tests.support.gpu import emulated_launch
from tests.support.jpegs import random_window


def decoded(short, rng, data, table, size, reduced_by):
    def empty(shape, **options):
        content = rng.bytes(1) * math.prod(np.atleast_1d(shape).tolist())
        return torch.from_numpy(guarded(rng, content, min(short, len(content))).reshape(shape))

    window = random_window(rng, [max(-(-side // reduced_by), 1) for side in size])
    if (packed := regions.pack(guarded(rng, data), guarded(rng, table), window, reduced_by)) is None:
        return None
    packing.pack_region = lambda *arguments: packed
    renderer.torch = SimpleNamespace(empty=empty, uint8=None)
    jpeg = SimpleNamespace(file=SimpleNamespace(orientation=1), reduced_by=reduced_by)
    draw = RenderCommand(Window.whole(window.size), RenderSource(SimpleNamespace(seekable_jpeg=jpeg), window))
    plans = packing.pack_plans(pack_commands([[draw]]), (1, *window.size, 3))
    plans.sent.write((sent := empty(plans.sent.nbytes)).numpy())
    return renderer.render_on_gpu(plans._replace(sent=sent)).numpy()[0], window


if __name__ == "__main__":
    seed, cases, *short = map(int, sys.argv[1:])
    renderer.launch = emulated_launch
    main(seed, cases, decoded=partial(decoded, sum(short)))
