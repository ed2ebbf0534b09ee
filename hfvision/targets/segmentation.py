"""A class for each pixel, and maybe instances and outlines."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from hfvision.data.file_raster import FileRaster
from hfvision.data.item import ImageWithMasks, Item
from hfvision.data.metainfo import FlipPairs, Metainfo
from hfvision.data.raster import RenumberedRaster, present_values
from hfvision.data.targets import MaskTarget, Objects, Outline, check_objects
from hfvision.render.chain import Chain
from hfvision.render.collage import Collage, Layer, join_extras, join_objects, join_outlines
from hfvision.render.fused_raster import warp_extras, warp_raster
from hfvision.shards.schema import Row
from hfvision.targets.base import (
    GONE,
    BatchFields,
    Facts,
    ReadColumn,
    Relabeling,
    RowCounts,
    TargetKind,
    stack_padded,
    stored_extras,
    stored_mask,
)
from hfvision.targets.detection import Detection, object_batch_fields, object_info, objects_column, stored_boxes
from hfvision.window import Size, Window

_INSTANCES = Detection()


class Segmentation(TargetKind):
    item_class = ImageWithMasks
    column = "semantic"
    classifies = "pixels"

    def read_target(self, row: Row, metainfo: Metainfo) -> MaskTarget:
        polygons = row.get("polygons")
        return MaskTarget(
            stored_mask("semantic", row, metainfo),
            ignore_index=metainfo.ignore_index,
            instances=stored_boxes(row, metainfo, {}) if "objects" in row else None,
            polygons=None if polygons is None else zip(polygons["label"], polygons["points"], strict=True),
            extras=stored_extras(row, metainfo),
        )

    def columns(self, item: Item[MaskTarget]) -> Row:
        target = item.target
        row: Row = {} if target.instances is None else {"objects": objects_column(target.instances)}
        lazy = target.lazy_semantic
        row["semantic"] = lazy if isinstance(lazy, FileRaster) else lazy.with_values(target.semantic)
        if target.polygons is not None:
            points = [outline.points.ravel().tolist() for outline in target.polygons]
            row["polygons"] = {"label": [outline.label for outline in target.polygons], "points": points}
        return row

    def count(self, row: Row, metainfo: Metainfo) -> RowCounts:
        objects = _INSTANCES.count(row, metainfo) if "objects" in row else RowCounts()
        pixels = Counter[int]()
        for strip in stored_mask("semantic", row, metainfo).strips():
            counts = np.bincount(strip.ravel())
            pixels.update({label: counts.item(label) for label in np.flatnonzero(counts).tolist()})
        totals = {**objects.totals, "ignored_pixels": pixels.pop(metainfo.ignore_index, 0)}
        return RowCounts({*objects.labels, *pixels}, totals, {**objects.by_label, "pixels": pixels})

    def facts(self, read: ReadColumn, names: Collection[str], metainfo: Metainfo) -> Facts | None:
        return _INSTANCES.facts(read, names, metainfo)

    def warp(self, target: MaskTarget, chain: Chain) -> MaskTarget:
        return _move_target(target, chain, lambda objects: _INSTANCES.warp(objects, chain))

    def cut(self, target: MaskTarget, window: Window, chain: Chain, min_area_ratio: float) -> MaskTarget:
        return _move_target(target, chain, lambda objects: _INSTANCES.cut(objects, window, chain, min_area_ratio))

    def unwarp(self, target: MaskTarget, back: Chain, flip_pairs: FlipPairs) -> MaskTarget:
        return _move_target(target, back, lambda objects: _INSTANCES.unwarp(objects, back, flip_pairs))

    def join(self, targets: Sequence[MaskTarget], layers: Sequence[Layer]) -> MaskTarget:
        instances = [target.instances for target in targets if target.instances is not None]
        return targets[0].replace(
            semantic=Collage([target.lazy_semantic for target in targets], layers),
            instances=join_objects(instances, layers) if instances else None,
            polygons=join_outlines([target.polygons for target in targets], layers),
            extras=join_extras([target.extras for target in targets], layers),
        )

    def labels(self, target: MaskTarget) -> np.ndarray:
        lazy = target.lazy_semantic
        parts = lazy.strips() if lazy.reads_windows else [target.semantic]
        values = np.unique(np.concatenate([present_values(part) for part in parts]))
        return values[values != target.ignore_index]

    def relabel(self, target: MaskTarget, relabeling: Relabeling) -> MaskTarget:
        ignore = relabeling.new.ignore_index
        if not relabeling.old.classes:
            return _with_ignore_index(target, ignore, relabeling.without)
        instances = _map_instances(target, lambda objects: _INSTANCES.relabel(objects, relabeling))
        return target.replace(
            semantic=RenumberedRaster(target.lazy_semantic, relabeling.pixel_table, ignore),
            ignore_index=ignore,
            instances=None if "instances" in relabeling.without else instances,
            polygons=target.polygons and _relabel_outlines(target.polygons, relabeling),
        )

    def info(self, item: Item[MaskTarget]) -> dict[str, Any]:
        instances = item.target.instances
        return super().info(item) | ({} if instances is None else object_info(instances, item.metainfo))

    def drawn(self, target: MaskTarget, with_masks: bool = True) -> dict[str, Any]:
        fields = {} if target.instances is None else _INSTANCES.drawn(target.instances, with_masks)
        return fields | {"semantic": target.semantic} if with_masks else fields

    def parts(self, target: MaskTarget) -> tuple[str, ...]:
        return () if target.instances is None else ("instances", *_INSTANCES.parts(target.instances)[1:])

    def batch_fields(self, items: Sequence[Item[MaskTarget]], canvas: Size) -> BatchFields:
        targets = [item.target for item in items]
        instances = [target.instances for target in targets if target.instances is not None]
        if instances:
            check_objects(instances, [item.key for item in items])
        fields = object_batch_fields(instances, canvas) if instances else BatchFields()
        planes = [target.semantic for target in targets]
        fills = [target.ignore_index for target in targets]
        fields.attributes["semantic"] = stack_padded(planes, fills, canvas)
        return fields


def _with_ignore_index(target: MaskTarget, ignore: int, without: Collection[str]) -> MaskTarget:
    """Give a target whose classes have no names another ignore index, and drop the parts that `without` names."""
    if ignore != target.ignore_index:
        table = np.arange(2**16, dtype=np.uint16)
        table[target.ignore_index] = ignore
        target = target.replace(semantic=RenumberedRaster(target.lazy_semantic, table, ignore), ignore_index=ignore)
    if target.instances is None or not without:
        return target
    return target.replace(instances=None if "instances" in without else target.instances.replace(masks=None))


def _map_instances(target: MaskTarget, change: Callable[[Objects], Objects]) -> Objects | None:
    return None if target.instances is None else change(target.instances)


def _relabel_outlines(outlines: list[Outline], relabeling: Relabeling) -> list[Outline]:
    """Rename the outlines, and drop those of classes that are gone. Cityscapes names a crowd of cars "cargroup"."""
    gone = {name for name, label in zip(relabeling.old.classes, relabeling.labels, strict=True) if label == GONE}
    named = ((outline, outline.label.removesuffix("group")) for outline in outlines)
    return [
        outline._replace(label=(relabeling.renamed.get(name) or name) + outline.label.removeprefix(name))
        for outline, name in named
        if name not in gone
    ]


def _move_target(target: MaskTarget, chain: Chain, move_objects: Callable[[Objects], Objects]) -> MaskTarget:
    polygons = target.polygons
    return target.replace(
        semantic=warp_raster(target.lazy_semantic, chain),
        instances=_map_instances(target, move_objects),
        polygons=polygons and [Outline(label, chain.forward(points + 0.5) - 0.5) for label, points in polygons],
        extras=warp_extras(target.extras, chain),
    )
