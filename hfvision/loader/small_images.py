"""Renders a batch of small images, such as MNIST's, from one stack of their cached pixels and in one call."""

import math
import uuid
from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from hfvision.codecs.encoded import pixel_key
from hfvision.data.raster import ArrayRaster, Raster
from hfvision.errors import name_sample
from hfvision.loader.draft_batch import DraftBatch
from hfvision.render.batch_plan import CLIP_RECT, COLOR, COMMAND, Plans, RenderSource, commands_of, pack_commands
from hfvision.render.fused_raster import Operation, with_operations
from hfvision.render.numba_renderer import render_on_cpu
from hfvision.render.warps import Crop, Warp
from hfvision.streams.pixel_cache import KeepingCache, open_cache
from hfvision.streams.stages.base import Stage, number_column, sources, with_store
from hfvision.streams.stages.map import Rows, StoredRow
from hfvision.targets.base import PendingArray
from hfvision.window import Size, Window

_MOST_PIXELS = 96 * 96
_CACHE_BYTES = 256 * 10**6
_PLANS_KEPT = 4096


class _Plan(NamedTuple):
    """What some operations do to an image. It has the bytes of their `Plans` if those need only that image."""

    operations: Sequence[Operation]
    shape: tuple[int, ...]
    commands: bytes = b""
    clips: bytes = b""
    colors: bytes = b""


_plans: dict[Hashable, _Plan] = {}


def with_small_images_cached(stage: Stage) -> Stage:
    """Give a stream of small labelled images a private cache, since to decode one costs more than all the rest."""
    leaves = sources(stage)
    for leaf in leaves:
        if not isinstance(leaf, Rows) or leaf.source.metainfo.task != "classification":
            return stage
        if leaf.store or leaf.is_remote or not leaf.length or leaf.stored_row(0) is None:
            return stage
        if (number_column(leaf, 0, "height") * number_column(leaf, 0, "width")).max() > _MOST_PIXELS:
            return stage
    return with_store(stage, open_cache(uuid.uuid4().hex, sum(leaf.length for leaf in leaves), _CACHE_BYTES, None))


def stacked_images(batch: DraftBatch, canvas: Size) -> PendingArray | None:
    """Plan the batch's images, or return None unless they are small, cached, and of one size before and after."""
    rows = batch.rows
    size = rows[0].size
    cache = rows[0].source.store
    if math.prod(size) > _MOST_PIXELS or batch.has_joined or not isinstance(cache, KeepingCache):
        return None
    if any(row.size != size or row.source.store is not cache for row in rows):
        return None
    known = batch.shared.setdefault("plans", {})
    plans = [
        known.get(id(draft)) or known.setdefault(id(draft), _find_plan(size, draft.operations))
        for draft in batch.drafts
    ]
    shape = plans[0].shape
    if len({plan.shape for plan in plans}) > 1 or shape[:2] != canvas:
        return None
    return PendingArray((len(rows), *shape), np.dtype(np.uint8), partial(_render, cache, rows, plans))


def _find_plan(size: Size, operations: Sequence[Operation]) -> _Plan:
    key = size, *map(_fingerprint, operations)
    if (plan := _plans.get(key)) is None:
        if len(_plans) >= _PLANS_KEPT:
            _plans.clear()
        plan = _plans[key] = _make_plan(size, operations)
    return plan


def _fingerprint(operation: Operation) -> Hashable:
    if isinstance(operation, Warp) and type(operation) in (Crop, Warp):
        return operation.matrix, operation.size, operation.interpolation, operation.antialias, operation.fill
    return operation


def _make_plan(size: Size, operations: Sequence[Operation]) -> _Plan:
    source = Raster()
    source.size = size
    source.channels = 3
    source.dtype = np.dtype(np.uint8)
    image = with_operations(source, operations)
    plan = _Plan(operations, image.shape)
    if image.channels != 3:
        return plan
    arrays = pack_commands([commands_of(image)])
    if any(part.raster is not source or part.spans for part in arrays.sources):
        return plan
    for command in arrays.commands:
        if command["source"] >= 0:
            command["window"] = arrays.sources[command["source"]].window
    return _Plan(operations, image.shape, arrays.commands.tobytes(), arrays.clips.tobytes(), arrays.colors.tobytes())


def _render(cache: KeepingCache, rows: Sequence[StoredRow], plans: Sequence[_Plan], images: np.ndarray) -> None:
    contents = np.array([row.columns.contents[row.number] for row in rows], np.uint64)
    pixels, missing = cache.stack(pixel_key(contents, 1).tolist(), (*rows[0].size, 3))
    for number in missing:
        _write(rows[number].image(), pixels[number], rows[number].key)
    if any(plan.commands for plan in plans):
        render_on_cpu(_join_plans(plans, pixels), images)
    for number, plan in enumerate(plans):
        if not plan.commands:
            _write(with_operations(ArrayRaster(pixels[number]), plan.operations), images[number], rows[number].key)


def _write(image: Raster, out: np.ndarray, key: str) -> None:
    try:
        image.write(out)
    except Exception as error:
        name_sample(error, key, "rendering")
        raise


def _join_plans(plans: Sequence[_Plan], pixels: np.ndarray) -> Plans:
    """Join the plans of a batch. Their one source is the (B, H, W, 3) `pixels`, one image below the other."""
    *_, all_commands, all_clips, all_colors = zip(*plans, strict=True)
    commands, command_counts = _join_records(all_commands, COMMAND)
    clips, clip_counts = _join_records(all_clips, CLIP_RECT)
    colors, color_counts = _join_records(all_colors, COLOR)
    commands["image"] = images = np.arange(len(plans)).repeat(command_counts)
    commands["window"][:, 0] += images * pixels.shape[1]
    for name, counts in (("clip", clip_counts), ("color", color_counts)):
        offsets = (counts.cumsum() - counts)[images]
        commands[f"first_{name}"] += offsets
        commands[f"last_{name}"] += offsets
    stack = ArrayRaster(pixels.reshape(-1, *pixels.shape[2:]))
    return Plans([RenderSource(stack, Window.whole(stack.size))], commands, clips, colors)


def _join_records(parts: Sequence[bytes], dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Join the records of all parts, and count those of each."""
    return np.frombuffer(bytearray().join(parts), dtype), np.fromiter(map(len, parts), np.intp) // dtype.itemsize
