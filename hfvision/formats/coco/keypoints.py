"""COCO's keypoints, in one list of named slots for all categories."""

import re
from collections.abc import Iterable, Sequence
from typing import Annotated

import msgspec

from hfvision.errors import DataError
from hfvision.formats.coco.document import Annotation, Category, plain_id
from hfvision.formats.coco.layout import SplitFile
from hfvision.formats.files import limits
from hfvision.items.metainfo import Metainfo, Pairs

_Number = Annotated[float, msgspec.Meta(gt=-limits.NUMBER, lt=limits.NUMBER)]
_DECODER = msgspec.json.Decoder(list[_Number] | None, strict=False)
_LEFT = re.compile(r"(?i:left)|(?<![A-Za-z])(?:l(?![A-Za-z])|L(?![a-z]))")


class Keypoints:
    """Categories that name the same keypoint share its slot. An object has visibility 0 in the others' slots."""

    def __init__(self, splits: Iterable[SplitFile]) -> None:
        self._slots: dict[str, int] = {}
        self._skeleton: dict[tuple[int, int], None] = {}
        self._of_category = {
            (split.file, plain_id(category.id)): self._add(split, category)
            for split in splits
            for category in split.document.categories or ()
        }
        if not self._slots:
            raise DataError(
                f"No category in {', '.join(str(file) for file, _ in self._of_category)} names its keypoints. "
                "Add their names as `keypoints`, or use coco_detection."
            )

    def __len__(self) -> int:
        return len(self._slots)

    def described(self, metainfo: Metainfo) -> Metainfo:
        names = tuple(self._slots)
        facts = {"keypoint_names": names, "skeleton": tuple(self._skeleton), "flip_pairs": mirrored_pairs(names)}
        return msgspec.structs.replace(metainfo, **facts)

    def of(self, split: SplitFile, annotation: Annotation) -> list[float]:
        """Flat x, y, visibility. Raises ValueError, saying what is wrong."""
        slots = self._of_category[split.file, plain_id(annotation.category_id)]
        values, flat = _DECODER.decode(annotation.keypoints) or [], [0.0] * (3 * len(self))
        if values and (len(values) != 3 * len(slots) or not set(values[2::3]) <= {0, 1, 2}):
            raise ValueError(
                f"its keypoints must be x, y and a visibility of 0, 1 or 2 for each of its category's {len(slots)}, "
                f"not these {len(values)} numbers"
            )
        for number, slot in enumerate(slots if values else ()):
            flat[3 * slot : 3 * slot + 3] = values[3 * number : 3 * number + 3]
        return flat

    def _add(self, split: SplitFile, category: Category) -> list[int]:
        names = [str(name).strip() for name in category.keypoints or ()]
        slots = [self._slots.setdefault(name, len(self._slots)) for name in names]
        if len(self._slots) > limits.KEYPOINTS:
            raise DataError(f"{split.file} names more than the limit of {limits.KEYPOINTS:,} keypoints. Correct it.")
        bones = category.skeleton or []
        first = 0 if any(0 in bone for bone in bones) else 1  # COCO counts from 1, some tools from 0
        if len(set(names)) < len(names) or any(
            len(b) != 2 or min(b) < 0 or max(b) - first >= len(slots) for b in bones
        ):
            raise DataError(
                f"{split.file}: the category {category.name!r} needs distinct keypoints, and a skeleton of pairs of "
                "their numbers. Correct it."
            )
        self._skeleton |= dict.fromkeys((slots[start - first], slots[end - first]) for start, end in bones)
        return slots


def mirrored_pairs(names: Sequence[str]) -> Pairs:
    """From names such as left_eye and right_eye, L_ear and R_ear, or wristLeft and wristRight."""
    slots = {name.lower(): slot for slot, name in enumerate(names)}
    mirrored = (_LEFT.sub(lambda side: "r" if len(side[0]) == 1 else "right", name).lower() for name in names)
    return tuple((slot, slots[other]) for slot, other in enumerate(mirrored) if slots.get(other, slot) != slot)
