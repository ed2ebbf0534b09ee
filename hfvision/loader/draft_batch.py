"""Collates drafts: their labels and boxes go from the index to the batch as flat arrays, and no item is made."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hfvision.data.metainfo import IGNORE_INDEX
from hfvision.render.objects import ObjectTable, WarpTable
from hfvision.render.warps import Warp
from hfvision.streams.stages.map import StoredRow
from hfvision.targets.base import BatchFields, collate_extra
from hfvision.targets.detection import flat_objects
from hfvision.transforms.draft import Draft, Joined, TargetStep
from hfvision.transforms.history import History, PackedHistory, shrink_warp
from hfvision.transforms.mix import MIXED_WITH


class _Part(NamedTuple):
    """A stored image of a sample, with the steps of each draft that it has been in, the innermost first."""

    row: StoredRow
    steps: tuple[tuple[Any, ...], ...]


class DraftBatch(Sequence[Draft]):
    """Drafts whose rows have the same fields.

    Attributes:
        rows: The stored row of each sample, or of its first part.
        drafts: For each sample a draft with its steps. Several may share one, which is then of another row.
        shared: What has been worked out for the drafts, by a name and their `id`. It lasts as long as they do.
    """

    def __init__(
        self,
        rows: Sequence[StoredRow],
        drafts: Sequence[Draft],
        shared: dict[str, dict[Any, Any]],
        parts: list[list[_Part]] | None = None,
    ) -> None:
        self.rows = rows
        self.drafts = drafts
        self.shared = shared
        self._parts = parts

    @classmethod
    def of(cls, samples: Sequence[Any]) -> "DraftBatch | None":
        """Make the batch of some samples, or return None unless all are such drafts."""
        if isinstance(samples, DraftBatch):
            return samples
        if not all(isinstance(sample, Draft) for sample in samples):
            return None
        parts = [list(_parts_of(sample)) for sample in samples]
        if len({part.row.fields for of_sample in parts for part in of_sample}) > 1:
            return None
        is_joined = any(len(of_sample) > 1 for of_sample in parts)
        return cls([of_sample[0].row for of_sample in parts], samples, {}, parts if is_joined else None)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, number: Any) -> Any:
        draft = self.drafts[number]
        row = self.rows[number]
        return draft if draft.origin is row or self.has_joined else draft.with_origin(row, row.key)

    @property
    def has_joined(self) -> bool:
        return self._parts is not None

    def fields(self) -> BatchFields:
        """Collate all but the images and their histories."""
        rows = self.rows
        columns = rows[0].columns
        fields = self._objects() if columns.objects else BatchFields({"labels": self._labels()})
        extras = {name: [row.columns.extras[name](row.number) for row in rows] for name in columns.extras}
        if self._parts is not None:
            extras[MIXED_WITH] = [[part.row.key for part in parts[1:]] or None for parts in self._parts]
        for name, values in extras.items():
            fields.extras[f"image_{name}" if name in fields.extras else name] = collate_extra(values, (0, 0))
        keys = [row.key for row in rows]
        fields.attributes |= {
            "keys": keys,
            "image_ids": [read(row.number) if (read := row.columns.image_id) else None for row in rows],
            "source_keys": list(keys),
            "windows": [None] * len(rows),
        }
        return fields

    def histories(self) -> list[PackedHistory]:
        """Pack the way back from each sample. Samples with the same steps share it."""
        known = self.shared.setdefault("histories", {})
        histories = []
        for draft, row in zip(self.drafts, self.rows, strict=True):
            stored = read(row.number) if (read := row.columns.source_size) else None
            source_size = () if stored is None else tuple(map(int, stored))
            key = id(draft), source_size
            if (history := known.get(key)) is None:
                history = known[key] = _history(draft, row, source_size or row.size).packed()
            histories.append(history)
        return histories

    def _labels(self) -> np.ndarray:
        labels = np.array([row.columns.labels[row.number] for row in self.rows], np.int64).clip(-1)
        for number, draft in enumerate(self.drafts):
            if len(draft.steps) > len(draft.operations):
                for step in draft.steps:
                    if isinstance(step, TargetStep) and step.labels is not None and labels[number] >= 0:
                        labels[number] = step.labels[labels[number]]
        return labels

    def _objects(self) -> BatchFields:
        parts = self._parts or [[_Part(row, (draft.steps,))] for draft, row in zip(self.drafts, self.rows, strict=True)]
        flat = [part for of_sample in parts for part in of_sample]
        objects = _read_objects([part.row for part in flat])
        table = WarpTable()
        for number, part in enumerate(flat):
            for steps in part.steps:
                for step in steps:
                    if isinstance(step, Warp):
                        table.add_warp(step.for_targets)
                    elif isinstance(step, TargetStep) and step.labels is not None:
                        objects.relabel(number, step.labels)
                    elif isinstance(step, TargetStep) and step.limits is not None:
                        table.add_limits(step.limits)
                table.add_stop()
            table.end_image()
        objects.move(table, flat[0].row.columns.metainfo.flip_pairs)
        fields, counts = objects.kept([len(of_sample) for of_sample in parts])
        return BatchFields(objects=fields, counts=counts)


def _parts_of(draft: Draft, later: tuple[tuple[Any, ...], ...] = ()) -> Iterator[_Part]:
    """Yield the stored images of a draft. `later` are the steps of the drafts that it is a part of."""
    steps = (draft.steps, *later)
    origin: Any = draft.origin
    if isinstance(origin, Joined):
        for part in origin.parts:
            yield from _parts_of(part, steps)
    else:
        yield _Part(origin, steps)


def _read_objects(rows: Sequence[StoredRow]) -> ObjectTable:
    spans = [slice(row.columns.offsets[row.number], row.columns.offsets[row.number + 1]) for row in rows]
    stored = {
        name: np.concatenate([row.columns.objects[name][span] for row, span in zip(rows, spans, strict=True)])
        for name in rows[0].columns.objects
    }
    return flat_objects(stored, [span.stop - span.start for span in spans], [row.size for row in rows])


def _history(draft: Draft, row: StoredRow, source_size: tuple[int, ...]) -> History:
    flip_pairs = row.columns.metainfo.flip_pairs if "keypoints" in row.columns.objects else ()
    original = int(source_size[0]), int(source_size[1])
    if isinstance(draft.origin, Joined):
        return History(original, draft.size, (), "Mosaic", flip_pairs, IGNORE_INDEX)
    shrinking = () if original == row.size else (shrink_warp(original, row.size),)
    return History(original, draft.size, shrinking + draft.operations, "", flip_pairs, IGNORE_INDEX)
