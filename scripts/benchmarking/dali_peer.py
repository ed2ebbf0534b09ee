"""NVIDIA DALI, which decodes only the crop, on the CPU or with nvJPEG. It has threads in place of workers."""

from collections.abc import Iterator
from pathlib import Path

import torch
from contenders import Epoch
from nvidia.dali import fn, pipeline_def
from recipes import BATCH_SIZE, DEGREES, JITTER, Recipe, box_corners, moved_boxes

GPU_BATCHES_AHEAD = 4


def dali_epoch(
    recipe: Recipe, source: Path, rows: list[dict], threads: int, engine_share: float | None = None
) -> Epoch:
    """Row i has the file i.jpg, counted round and round. DALI hands its draws over, and NumPy moves the boxes.

    With an `engine_share` it runs on the GPU, and gives that share of the images to the JPEG engines that some cards
    have. On an H100, 1 is the fastest.
    """
    count = len(list(source.glob("*.jpg")))
    files = [str(source / f"{number % count}.jpg") for number in range(len(rows))]
    corners = list(map(box_corners, rows)) if recipe.boxes else []
    decoder, options = {}, {"device_id": None}
    if engine_share is not None:
        room = {"preallocate_width_hint": 640, "preallocate_height_hint": 640}
        decoder = {"device": "mixed", "hw_decoder_load": engine_share, **room}
        options = {"device_id": 0, "prefetch_queue_depth": GPU_BATCHES_AHEAD}

    @pipeline_def(batch_size=BATCH_SIZE, num_threads=threads, seed=0, **options)
    def pipeline() -> tuple:
        data, numbers = fn.readers.file(files=files, labels=list(range(len(files))))
        start, shape = fn.random_crop_generator(fn.peek_image_shape(data), random_area=recipe.scale)
        images = fn.decoders.image_slice(
            data, start, shape, axes=[0, 1], normalized_anchor=False, normalized_shape=False, **decoder
        )
        mirrored, degrees = fn.random.coin_flip(), fn.random.uniform(range=(-DEGREES, DEGREES)) * recipe.heavy
        # A negative size flips.
        images = fn.resize(images, resize_y=recipe.size[0], resize_x=recipe.size[1] * (1.0 - 2.0 * mirrored))
        if recipe.heavy:
            factors = {
                name: fn.random.uniform(range=(1 - JITTER, 1 + JITTER))
                for name in ("brightness", "contrast", "saturation")
            }
            images = fn.color_twist(fn.rotate(images, angle=degrees, keep_size=True, fill_value=0), **factors)
        return images, numbers, start, shape, mirrored, degrees

    running = pipeline()

    def epoch() -> Iterator[tuple]:
        for _ in range(len(rows) // BATCH_SIZE):
            images, numbers, *draws = running.run()
            each = zip(numbers.as_array()[:, 0], *(draw.as_array() for draw in draws), strict=True)
            boxes = [moved_boxes(corners[number], recipe.size, *own) if recipe.boxes else () for number, *own in each]
            yield torch.from_dlpack(images.as_tensor()).permute(0, 3, 1, 2), boxes

    return epoch
