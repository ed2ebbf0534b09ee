"""Several views of one image. Such a sample is a dict of items, and no item itself."""

from typing import Any

from hfvision.items.item import Item
from hfvision.targets.base import TargetKind


class ViewSet(dict[str, Item[Any] | list[Item[Any]]]):
    """By name, an item or a list of items."""

    def by_place(self) -> dict[tuple[str, int | None], Item[Any]]:
        """Each item by its name and, if it is in a list, its place there."""
        listed = {name: dict(enumerate(own)) if isinstance(own, list) else {None: own} for name, own in self.items()}
        return {(name, number): item for name, own in listed.items() for number, item in own.items()}


class Views(TargetKind):
    item_class = ViewSet
    column = "image"
