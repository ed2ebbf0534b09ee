"""The renderer that runs a batch's commands on the processor, with the kernels of `numba_kernels`."""

import threading

import numpy as np

from hfvision.errors import name_sample
from hfvision.render.batch_plan import Plans, RenderSource, prefilter
from hfvision.render.warps import IDENTITY

_LEAST_PIXELS = 3  # the kernels read eight bytes at a time


def render_on_cpu(plans: Plans, images: np.ndarray) -> None:
    """Render into (B, H, W, 3) uint8 images. Each source is used as soon as it is read, while it is in the cache."""
    if images.dtype != np.uint8 or images.shape[3] != 3:
        raise ValueError(f"Plans are for RGB photos, not for {images.dtype} {images.shape}.")
    if images.strides[2:] != (3, 1) or not images.flags.writeable:
        copy = np.array(images, order="C")
        render_on_cpu(plans, copy)
        images[...] = copy
        return
    first = 0
    numbers = plans.commands["source"].tolist()
    stops = {source: number + 1 for number, source in enumerate(numbers)}  # after the last command of each
    for number, source in enumerate(plans.sources):
        if number not in stops:
            continue
        commands = plans.commands[first : stops[number]]
        first = stops[number]
        try:
            _render_source(source, plans, commands, images)
        except Exception as error:
            if plans.keys:
                name_sample(error, plans.keys[commands["image"][-1]], "rendering")
            raise
    if first < len(numbers):
        _run_kernel(plans, plans.commands[first:], images, images[0], (1, 1))


def _render_source(source: RenderSource, plans: Plans, commands: np.ndarray, images: np.ndarray) -> None:
    """Run commands of which the last reads `source`. For a plain copy, the source writes itself into the image."""
    image, _, top, left, height, width, first_clip, last_clip, first_color, last_color, _, back = commands[-1].item()
    is_plain = (first_clip, first_color) == (last_clip, last_color) and tuple(back) == IDENTITY
    if is_plain and (height, width) == source.window.size and commands["source"][:-1].max(initial=-1) < 0:
        if len(commands) > 1:
            _run_kernel(plans, commands[:-1], images, images[0], (1, 1))
        area = images[image, top : top + height, left : left + width]
        if source.window.size == source.raster.size:
            source.raster.write(area)
        else:
            source.raster.read_into(source.window, area)
        return

    def render(pixels: np.ndarray) -> None:
        shrunk_by = (1, 1)
        if source.spans:
            pixels, shrunk_by = prefilter(pixels, source.spans, source.reduced_by)
        _run_kernel(plans, commands, images, pixels, shrunk_by)

    source.raster.lend(source.window, render)


def _run_kernel(
    plans: Plans, commands: np.ndarray, images: np.ndarray, pixels: np.ndarray, shrunk_by: tuple[int, int]
) -> None:
    from hfvision.render.numba_kernels import run_commands, scratch_rows

    height, width, _ = pixels.shape
    if pixels.strides[1:] != (3, 1) or pixels.strides[0] < 3 * width:
        pixels = np.array(pixels, order="C")
    if height * width < _LEAST_PIXELS:
        pixels = np.concatenate((pixels,) * (_LEAST_PIXELS + 1))[_LEAST_PIXELS * height :]  # with room before it
    layout = images.ctypes.data, *images.strides[:2], pixels.ctypes.data, pixels.strides[0], height, width
    scratch = scratch_rows(max(images.shape[2], len(plans.clips)), threading.get_ident())
    run_commands(commands, plans.clips, plans.colors, layout, (1 / shrunk_by[0], 1 / shrunk_by[1]), scratch)
