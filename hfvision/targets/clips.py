"""Clips with a target for each frame. Each is served by the kind of its frame."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hfvision.data.item import ClipWithTargets, FrameTargets, Item
from hfvision.data.metainfo import FlipPairs
from hfvision.errors import DataError
from hfvision.render.chain import Chain
from hfvision.shards.schema import Row
from hfvision.targets.base import BatchFields, Relabeling, TargetKind
from hfvision.window import Size, Window


class Clips(TargetKind):
    """`frame_kinds` are those that a frame may have."""

    item_class = ClipWithTargets
    column = "frame_targets"
    has_geometry = True

    def __init__(self, frame_kinds: Sequence[TargetKind]) -> None:
        self._frame_kinds = frame_kinds

    def frame_kind(self, targets: FrameTargets) -> TargetKind:
        """Return the kind of the frames' targets. The last one serves frames without any."""
        fitting = (kind for kind in self._frame_kinds if isinstance(targets[0], kind.item_class.target_type))
        return next(fitting, self._frame_kinds[-1])

    def frame_items(self, clip: Any) -> list[Item[Any]]:
        """Split a clip into an item for each frame."""
        make = self.frame_kind(clip.target).item_class
        frames = zip(clip.lazy_image.frames, clip.target, strict=True)
        return [make(image, target, key=clip.key, metainfo=clip.metainfo) for image, target in frames]

    def columns(self, item: Item[Any]) -> Row:
        raise DataError("A video is stored as its frames. Write or export the stream before clips.")

    def warp(self, target: FrameTargets, chain: Chain) -> FrameTargets:
        return self._map(target, chain.size, lambda kind, frame: kind.warp(frame, chain))

    def cut(self, target: FrameTargets, window: Window, chain: Chain, min_area_ratio: float) -> FrameTargets:
        return self._map(target, chain.size, lambda kind, frame: kind.cut(frame, window, chain, min_area_ratio))

    def unwarp(self, target: FrameTargets, back: Chain, flip_pairs: FlipPairs) -> FrameTargets:
        return self._map(target, back.size, lambda kind, frame: kind.unwarp(frame, back, flip_pairs))

    def relabel(self, target: FrameTargets, relabeling: Relabeling) -> FrameTargets:
        return self._map(target, target.canvas_size, lambda kind, frame: kind.relabel(frame, relabeling))

    def _map(self, targets: FrameTargets, canvas: Size, change: Callable[[TargetKind, Any], Any]) -> FrameTargets:
        kind = self.frame_kind(targets)
        return FrameTargets([change(kind, frame) for frame in targets], canvas)

    def info(self, item: Item[Any]) -> dict[str, Any]:
        return super().info(item) | {"frames": len(item.target)}

    def parts(self, target: FrameTargets) -> tuple[str, ...]:
        kind = self.frame_kind(target)
        return f"{len(target)} frames of {kind.item_class.__name__}", *kind.parts(target[0])

    def batch_fields(self, items: Sequence[Item[Any]], canvas: Size) -> BatchFields:
        """Join the objects of each clip, with their `frame_index`. Labels and semantic masks get an axis of time."""
        shape = len(items), len(items[0].target)
        frames = [frame for clip in items for frame in self.frame_items(clip)]
        fields = self.frame_kind(items[0].target).batch_fields(frames, canvas)
        if fields.counts:
            fields.objects["frame_index"] = np.tile(np.arange(shape[1]), shape[0]).repeat(fields.counts)
            # A copy, since the masks are still to be painted by the counts of the frames.
            fields = replace(fields, counts=np.reshape(fields.counts, shape).sum(axis=1).tolist())
        for name, values in fields.extras.items():
            listed = getattr(values, "arrays", values)
            fields.extras[name] = [listed[start : start + shape[1]] for start in range(0, len(frames), shape[1])]
        if (planes := fields.attributes.get("semantic")) is not None:
            fields.attributes["semantic"] = planes._replace(
                shape=(*shape, *canvas), write=lambda out: planes.write(out.reshape(planes.shape))
            )
        if "labels" in fields.attributes:
            fields.attributes["labels"] = fields.attributes["labels"].reshape(shape)
        return fields
