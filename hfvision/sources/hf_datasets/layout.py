"""What a user states about a dataset that others made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hfvision.errors import choices
from hfvision.items.metainfo import Pixels
from hfvision.validation import one_of

BOX_FORMATS = ("xywh", "xyxy", "cxcywh")
TARGETS = ("objects", "mask", "label", "labels", "values", "captions")
_ROLES = ("image", *TARGETS, "bbox", "category", "key")


@dataclass(frozen=True)
class Layout:
    """The arguments of the same names of `hfvision.stream`."""

    box_format: str | None = None
    normalized_boxes: bool = False
    columns: Mapping[str, str | None] | None = None
    classes: Sequence[str] | None = None
    pixels: Pixels | None = None

    def __post_init__(self) -> None:
        if self.pixels is not None:
            one_of(self.pixels, "pixels", Pixels)
        if self.box_format is not None:
            one_of(self.box_format, "box_format", BOX_FORMATS)
        for role in self.columns or ():
            if role not in _ROLES:
                raise ValueError(f"columns has the key {role!r}, which is no role. {choices(str(role), _ROLES)}")
        if len(self.chosen_targets) > 1:
            raise ValueError(f"columns chooses {' and '.join(self.chosen_targets)}. An item has one target: give one.")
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
    def chosen_targets(self) -> list[str]:
        return [role for role in TARGETS if role in (self.columns or ())]
