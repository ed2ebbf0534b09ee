"""The step that makes several views of an item."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from hfvision.items.item import Item
from hfvision.items.metainfo import Metainfo
from hfvision.items.rasters import read_once
from hfvision.pipeline.context import Context
from hfvision.pipeline.functions import TransformLike, as_transform
from hfvision.pipeline.transform import Transform, run_transform
from hfvision.targets.views import ViewSet

ViewSteps = Mapping[str, TransformLike | Sequence[TransformLike]]


class MakeViews(Transform):
    def __init__(self, views: ViewSteps) -> None:
        if not isinstance(views, Mapping) or not views or any(steps in ([], ()) for steps in views.values()):
            raise TypeError(
                'views takes a dict with a transform, or a list of them, for each name: {"local": [crop] * 8}.'
            )
        self.views = {
            name: list(map(as_transform, steps)) if isinstance(steps, Sequence) else as_transform(steps)
            for name, steps in views.items()
        }

    def _run(self, sample: Item[Any], context: Context) -> ViewSet:
        reads = sum(len(steps) if isinstance(steps, list) else 1 for steps in self.views.values())
        item = sample._moved(read_once(sample.lazy_image, reads), sample.lazy_target, sample.history)
        item = item._with_rasters(lambda _, raster: read_once(raster, reads))
        views = ViewSet()
        for name, steps in self.views.items():
            if isinstance(steps, list):
                views[name] = [run_transform(step, item, context) for step in steps]
            else:
                views[name] = run_transform(steps, item, context)
        return views

    def _name(self) -> None:
        return None

    def _mixes(self, epoch: int | None = None) -> bool:
        lists = (steps if isinstance(steps, list) else [steps] for steps in self.views.values())
        return any(step._mixes(epoch) for steps in lists for step in steps)

    def _metainfo(self, before: Metainfo) -> Metainfo:
        if before.task in ("views", "bags"):
            raise ValueError(f"Views are made of images, and this is a stream of {before.task}.")
        return msgspec.structs.replace(before, task="views")
