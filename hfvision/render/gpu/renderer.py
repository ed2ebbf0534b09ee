"""Carries out packed plans on the GPU, in a few launches for a whole batch."""

import torch

from hfvision.render.gpu import kernels
from hfvision.render.gpu.packing import PASS, GpuPlans

_THREADS = 256
_THREADS_FOR_SEGMENTS = 32  # a batch has only some thousand, which small blocks spread over all of the GPU


def render_on_gpu(plans: GpuPlans) -> torch.Tensor:
    """Queue the work on the current stream, and return the (B, H, W, 3) uint8 images. `plans.sent` is a tensor."""
    device = plans.sent.device
    count, height, width, _ = plans.shape
    image_tensor = torch.empty(plans.shape, dtype=torch.uint8, device=device)
    scratch_tensor = torch.empty(plans.scratch_bytes, dtype=torch.uint8, device=device)
    sent, scratch, images = plans.sent.data_ptr(), scratch_tensor.data_ptr(), image_tensor.data_ptr()
    sources, draws, clips, colors, all_passes = (sent + offset for offset in plans.offsets)

    def launch(name: str, items: int, tasks: int, arguments: tuple[int, ...], threads: int = _THREADS) -> None:
        """Run a thread for each of up to `tasks` of each item."""
        if blocks_per_item := -(-tasks // threads):
            kernels.launch(name, device, items * blocks_per_item, threads, (blocks_per_item, *arguments))

    launch("decode_segments", plans.sources, plans.most_segments, (sources, sent, scratch), _THREADS_FOR_SEGMENTS)
    launch("convert_planes", plans.sources, plans.most_decoded, (sources, sent, scratch))
    launch("smooth_sources", plans.sources, plans.most_smoothed, (sources, scratch))
    for number in range(plans.passes):
        passes = all_passes + number * count * PASS.itemsize
        if number:
            launch("sum_gray", count, -(-height // kernels.GRAY_ROWS) * width, (draws, passes, images, height, width))
        tables = sources, draws, clips, colors, passes
        launch("draw_pass", count, height * width, (*tables, sent, scratch, images, height, width, int(not number)))
    return image_tensor
