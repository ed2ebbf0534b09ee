"""What a user states about a dataset that others made, and which of its columns hold what."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from datasets import ClassLabel, Features, Image, Value

from hfvision.errors import DataError, choices
from hfvision.validation import one_of

BOX_FORMATS = ("xywh", "xyxy", "cxcywh")
_TARGETS = ("objects", "mask", "label")
_NAMES = {
    "image": ("image", "img"),
    "objects": ("objects",),
    "mask": ("mask", "semantic", "annotation", "segmentation", "segmentation_mask", "label", "labels"),
    "label": ("label", "labels", "cls"),
    "bbox": ("bbox", "bboxes", "box", "boxes"),
    "category": ("category", "categories", "category_id", "label", "labels", "class", "class_id"),
}


@dataclass(frozen=True)
class Layout:
    """The arguments of the same names of `hfvision.map_dataset`."""

    box_format: str | None = None
    normalized_boxes: bool = False
    columns: Mapping[str, str | None] | None = None
    classes: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.box_format is not None:
            one_of(self.box_format, "box_format", BOX_FORMATS)
        for role in self.columns or ():
            if role not in _NAMES:
                raise ValueError(f"columns has the key {role!r}, which is no role. {choices(str(role), _NAMES)}")
        if len(self._chosen_targets) > 1:
            raise ValueError(f"columns chooses {' and '.join(self._chosen_targets)}. An item has one target: give one.")
        names = self.classes
        if names is not None and (
            isinstance(names, str)
            or not isinstance(names, Sequence)
            or not all(isinstance(name, str) for name in names)
            or len(set(names)) != len(names)
        ):
            raise ValueError(f"classes is a list of distinct names, in the order of their labels, not {names!r}.")

    @property
    def fits_our_rows(self) -> bool:
        return self.box_format in (None, "xywh") and not (self.normalized_boxes or self.columns or self.classes)

    @property
    def _chosen_targets(self) -> list[str]:
        return [role for role in _TARGETS if role in (self.columns or ())]

    def image_column(self, features: Features) -> str:
        images = [name for name, feature in features.items() if isinstance(feature, Image)]
        chosen = (self.columns or {}).values()
        return self.choose("image", features, [name for name in images if name not in chosen])

    def target_column(self, features: Features, image: str) -> tuple[str, str | None]:
        """Its role and its name, which is None for images without labels."""
        if self._chosen_targets:
            (role,) = self._chosen_targets
            unlabelled = role == "label" and (self.columns or {})[role] is None
            return role, None if unlabelled else self.choose(role, features)
        others = {name: feature for name, feature in features.items() if name != image}
        labels = [name for name in _NAMES["label"] if isinstance(others.get(name), ClassLabel | Value)]
        found = [
            *(("objects", name) for name in others if object_fields(others[name]).keys() & _NAMES["bbox"]),
            *(("mask", name) for name in _NAMES["mask"] if isinstance(others.get(name), Image)),
            *(("label", name) for name in labels or [n for n in others if isinstance(others[n], ClassLabel)]),
        ]
        if len(found) == 1:
            return found[0]
        if found:
            ways = " or ".join(f"columns={dict([pair])}" for pair in found)
            raise DataError(f"The dataset has several columns that could be the target. Choose with {ways}.")
        raise DataError(
            f"None of the dataset's columns ({', '.join(features)}) is known to hold objects, a mask or a label. Name "
            "one, as in columns={'mask': NAME}, or take the images alone with columns={'label': None}."
        )

    def choose(self, role: str, among: Mapping[str, Any], otherwise: Sequence[str] = ()) -> str:
        """The stated name for `role`, or else the only usual one, or else the only one of `otherwise`."""
        if role in (self.columns or ()):
            if (name := str((self.columns or {})[role])) not in among:
                raise DataError(f"The dataset has no {name!r} to take as {role}. {choices(name, among)}")
            return name
        found = [name for name in _NAMES[role] if name in among] or otherwise
        if len(found) != 1:
            problem = f"Each of {', '.join(found)} could be" if found else f"None of {', '.join(among)} is known as"
            raise DataError(f"{problem} the dataset's {role}. Choose with columns={{{role!r}: NAME}}.")
        return found[0]


def object_fields(feature: Any) -> dict[str, Any]:
    """The features of one object, from a dict of lists or a list of dicts. Empty for any other column."""
    if isinstance(feature, dict):
        return {name: field.feature for name, field in feature.items() if hasattr(field, "feature")}
    one = getattr(feature, "feature", None)
    return dict(one) if isinstance(one, dict) else {}
