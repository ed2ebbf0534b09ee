"""Items that are also dicts, since WebDataset's filters take nothing else."""

import sys
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np

from hfvision.data.extras import Extras
from hfvision.data.item import Item
from hfvision.targets.base import sample_extras
from hfvision.targets.registry import sample_kind, to_row

_USUAL_NAMES = dict.fromkeys(("jpg", "jpeg", "png", "webp"), "image") | {"cls": "label", "mask.png": "semantic"}
_UNREAD = ...  # unlike a new object, it is still itself after pickling


class Members(dict[str, Any]):
    """A sample's members under the names of a mapped row's columns, and also under their usual names in a tar."""

    def __getitem__(self, name: str) -> Any:
        return super().__getitem__(_USUAL_NAMES.get(name, name))

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(_USUAL_NAMES.get(name, name), value)

    def __contains__(self, name: Any) -> bool:
        return super().__contains__(_USUAL_NAMES.get(name, name))

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


class _ItemMembers(Members):
    """The dict side of an item. Its values are made on first use, so that `collate` can render into the batch.

    Every sample lists the same members, as `batched` demands. One that is changed leaves plain `Members`, since the
    item's attributes would no longer agree with them.
    """

    _item_class: type[Item[Any]]
    __eq__ = object.__eq__
    __ne__ = object.__ne__
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __getitem__(self, name: str) -> Any:
        if not super().__contains__(name):
            return self._unlisted()[name]
        if super().__getitem__(name) is _UNREAD:
            item: Any = self
            row = to_row(item) | {"extras": dict(Extras(sample_extras(item)))}
            dict.update(self, {name: row[name] for name, value in dict.items(self) if value is _UNREAD})
        return super().__getitem__(name)

    def __contains__(self, name: Any) -> bool:
        return super().__contains__(name) or name in self._unlisted()

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self and not name.startswith("__"):
            self._leave_item()
        Members.__setitem__(self, name, value)

    def update(self, *others: Any, **members: Any) -> None:
        for name, value in dict(*others, **members).items():
            self[name] = value

    def pop(self, name: str, *default: Any) -> Any:
        self._leave_item()
        return self.pop(name, *default)

    def values(self) -> Any:
        return dict(self).values()

    def items(self) -> Any:
        return dict(self).items()

    def __iter__(self) -> Iterator[Any]:
        """Yield the image and the target, as every item does, except to torch.

        A DataLoader loops over any dict for its keys, and has no hook. Its `collate` gets them. The rest, which would
        convert or pin the values, gets none, and so hands the item on as it is.
        """
        caller = sys._getframe(1)
        if caller.f_globals.get("__name__", "").startswith("torch.utils.data._utils"):
            return iter(self.keys() if caller.f_code.co_name == "collate" else ())
        return self._item_class.__iter__(self)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return self._item_class.__repr__(self)  # type: ignore[arg-type]

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._item_class, vars(self), list(dict.items(self)))

    def current_item(self) -> Item[Any]:
        """Return the item for `collate`, with any members that were added, or read and then changed in place."""
        item = self._plain()
        listed = dict(dict.items(self))
        if listed["image"] is _UNREAD and listed.keys() == _listed_members(item, "").keys():
            return item
        return _changed_item(item, dict(self.items()))

    def replace(self, **changes: Any) -> Any:
        return self._again(self._plain().replace(**changes))

    def _moved(self, *changes: Any) -> Any:
        return self._again(self._plain()._moved(*changes))

    def _plain(self) -> Item[Any]:
        item = object.__new__(self._item_class)
        vars(item).update(vars(self))
        return item

    def _again(self, item: Item[Any]) -> Any:
        """Return a changed item as a sample, with the members that the user has added to this one."""
        sample = as_sample(item, self.get("__url__"))
        dict.update(sample, {name: value for name, value in dict.items(self) if name not in sample})
        return sample

    def _unlisted(self) -> Extras:
        item: Any = self
        captions = {"txt": "\n".join(item.target)} if isinstance(item.target, list) else {}
        return Extras(sample_extras(item) | captions | {"target": item.target, "image_id": item.image_id})

    def _leave_item(self) -> None:
        dict.update(self, self.items())
        self.__dict__ = {"_unlisted": self._unlisted(), "_item": self._plain()}
        self.__class__ = _ChangedMembers  # type: ignore[assignment]


class _ChangedMembers(Members):
    """What is left of an item once a member is changed. The unlisted members are those from before the change."""

    _unlisted: Extras
    _item: Item[Any]

    def current_item(self) -> Item[Any]:
        """Return the item for `collate`."""
        return _changed_item(self._item, self)

    def __missing__(self, name: str) -> Any:
        return self._unlisted[name]

    def __contains__(self, name: Any) -> bool:
        return super().__contains__(name) or name in self._unlisted


def _changed_item(item: Item[Any], members: Mapping[str, Any]) -> Item[Any]:
    """Return the item with the sample's members in the place of its image, its target and its extras."""
    from hfvision.loader.collate import row_item  # loads torch

    row = to_row(item) | members.get("extras", {})
    row |= {name: value for name, value in members.items() if name != "extras" and not name.startswith("__")}
    image = row["image"]
    if not isinstance(image, np.ndarray) or (image.shape[:2] != item.size and sample_kind(item).has_geometry):
        raise ValueError(
            f"The image of sample {item.key!r} is no longer an (H, W, C) array of its annotations' size. Change pixels "
            "in the stage's pipeline, or batch with WebDataset's batched."
        )
    return row_item(row, item.metainfo).replace(history=item.history, provenance=item.provenance)


@cache
def _sample_class(item_class: type) -> Any:
    members = {"_item_class": item_class, "__module__": item_class.__module__}
    return type(item_class.__name__, (_ItemMembers, item_class), members)


def _restore(item_class: type, attributes: dict[str, Any], members: Any) -> Any:
    sample = dict.__new__(_sample_class(item_class))
    vars(sample).update(attributes)
    dict.update(sample, members)
    return sample


def as_sample(item: Any, url: str | None) -> Any:
    """Return the item as one that is also a dict. Views are a dict already, and stay as they are."""
    if not isinstance(item, Item):
        return item
    return _restore(getattr(item, "_item_class", type(item)), vars(item), _listed_members(item, url or ""))


def _listed_members(item: Item[Any], url: str) -> dict[str, Any]:
    unread = dict.fromkeys(("image", "height", "width", sample_kind(item).column, *item._rasters, "extras"), _UNREAD)
    return {"__key__": item.key, "__url__": url, "key": item.key} | unread
