"""Counts what the rows of a split hold."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from hfvision.items.index_maps import EncodedMap
from hfvision.items.metainfo import GEOMETRIC_TASKS, Metainfo
from hfvision.shards.schema import Row

_SIZES = ("small", "medium", "large")
_SIZE_LIMITS = (32**2, 96**2)  # COCO's, in pixels of area


def statistics(rows: Iterable[Row], metainfo: Metainfo) -> dict[str, Any]:
    """Plain values, as docs/commands.md lists them. Of all pixels, only semantic masks are decoded."""
    tally = _Tally(metainfo)
    for row in rows:
        tally.add(row)
    return tally.result()


class _Tally:
    def __init__(self, metainfo: Metainfo) -> None:
        self._metainfo = metainfo
        self._totals, self._sizes = Counter[str](), np.zeros(len(_SIZES), np.int64)
        self._sides: dict[str, list[int]] = defaultdict(list)
        self._by_label: dict[str, Counter[int]] = defaultdict(Counter, samples=Counter())

    def add(self, row: Row) -> None:
        task, present = self._metainfo.task, set[int]()
        for side in ("width", "height") if "image" in row else ():
            self._sides[side].append(row[side])
        if task in GEOMETRIC_TASKS and "objects" in row:
            present |= self._add_objects(row["objects"])
        if task == "segmentation":
            present |= self._add_pixels(row)
        if task == "classification":
            labelled = row["label"] is not None and row["label"] >= 0
            self._totals["unlabelled"] += not labelled
            present |= {row["label"]} if labelled else set()
        if task == "bags":
            self._totals["instances"] += len(row["X"])
            present |= {row["Y"]} if isinstance(row["Y"], int) and row["Y"] >= 0 else set()
        self._totals.update({name: len(row[name]) for name in ("captions", "frames") if name in row})
        self._by_label["samples"].update(present)

    def result(self) -> dict[str, Any]:
        facts: dict[str, Any] = {
            side: {"min": min(values), "median": int(np.median(values)), "max": max(values)}
            for side, values in self._sides.items()
        }
        facts |= self._totals
        if "objects" in facts:
            facts["object_sizes"] = dict(zip(_SIZES, self._sizes.tolist(), strict=True))
        names = dict(enumerate(self._metainfo.classes))
        facts["classes"] = [
            {"label": label, "name": names.get(label, str(label))}
            | {measure: counts[label] for measure, counts in self._by_label.items()}
            for label in sorted({*names, *self._by_label["samples"]})
        ]
        return facts

    def _add_objects(self, objects: Row) -> set[int]:
        labels, crowds = np.asarray(objects["category"]).tolist(), int(np.count_nonzero(objects["iscrowd"]))
        self._totals.update(objects=len(labels), crowds=crowds, without_objects=int(not labels))
        self._sizes += np.bincount(np.digitize(objects["area"], _SIZE_LIMITS), minlength=len(_SIZES))
        self._by_label["objects"].update(labels)
        return set(labels)

    def _add_pixels(self, row: Row) -> set[int]:
        ignore = self._metainfo.ignore_index
        counts = np.bincount(EncodedMap(row["semantic"], ignore).decode().ravel())
        pixels = {label: counts.item(label) for label in np.flatnonzero(counts).tolist()}
        self._totals["ignored_pixels"] += pixels.pop(ignore, 0)
        self._by_label["pixels"].update(pixels)
        return set(pixels)
