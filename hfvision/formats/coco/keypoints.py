"""COCO's keypoints, in one list of named slots for all categories."""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any

import msgspec

from hfvision.errors import DataError
from hfvision.formats.coco.document import Annotation, Category, Id, plain_id
from hfvision.formats.coco.layout import SplitFile
from hfvision.formats.files import limits
from hfvision.formats.records.findings import remark
from hfvision.formats.records.objects import sides_by_name, visibilities
from hfvision.items.metainfo import Metainfo

_Number = Annotated[float, msgspec.Meta(gt=-limits.NUMBER, lt=limits.NUMBER)]
_DECODER = msgspec.json.Decoder(list[_Number | list[_Number]] | None, strict=False)


class Keypoints:
    """Categories that name the same keypoint share its slot. An object has visibility 0 in the others' slots."""

    def __init__(self, splits: Iterable[SplitFile]) -> None:
        self._slots: dict[str, int] = {}
        self._skeleton: dict[tuple[int, int], None] = {}
        self._of_category: dict[tuple[object, Id], list[int]] = {}
        for split in splits:
            counts = _usual_counts(split)
            for category in split.document.categories or ():
                category_id = plain_id(category.id)
                self._of_category[split.file, category_id] = self._add(split, category, counts.get(category_id))
        if not self._slots:
            raise DataError(
                f"No annotation in {', '.join(dict.fromkeys(str(file) for file, _ in self._of_category))} has "
                "keypoints. Use coco_detection."
            )

    def __len__(self) -> int:
        return len(self._slots)

    def described(self, metainfo: Metainfo) -> Metainfo:
        names = tuple(self._slots)
        facts = {"keypoint_names": names, "skeleton": tuple(self._skeleton)} | sides_by_name(names)
        return msgspec.structs.replace(metainfo, **facts)

    def of(self, split: SplitFile, number: int) -> list[float]:
        """Flat x, y, visibility of an annotation. Raises ValueError, saying what is wrong."""
        annotation = split.annotations[number]
        slots = self._of_category[split.file, plain_id(annotation.category_id)]
        values, flat = _values(annotation), [0.0] * (3 * len(self))
        if values and len(values) != 3 * len(slots):
            raise ValueError(
                f"its keypoints must be x, y and a visibility for each of its category's {len(slots)}, "
                f"not these {len(values)} numbers"
            )
        values[2::3] = visibilities(values[2::3], split.place(number))
        for position, slot in enumerate(slots if values else ()):
            flat[3 * slot : 3 * slot + 3] = values[3 * position : 3 * position + 3]
        return flat

    def _add(self, split: SplitFile, category: Category, count: int | None) -> list[int]:
        """`count` is how many keypoints its annotations have. Their names and skeleton are not relied on."""
        subject = f"{split.file}: the category {category.name!r}"
        names = _names(category.keypoints, count, subject, split.file)
        slots = [self._slots.setdefault(name, len(self._slots)) for name in names]
        if len(self._slots) > limits.KEYPOINTS:
            raise DataError(f"{split.file} names more than the limit of {limits.KEYPOINTS:,} keypoints. Correct it.")
        given = category.skeleton if isinstance(category.skeleton, list) else []
        bones = [bone for bone in map(_bone, given) if bone]
        first = 0 if any(0 in bone for bone in bones) else 1  # COCO counts from 1, some tools from 0
        bones = [(start - first, end - first) for start, end in bones if max(start, end) - first < len(slots)]
        if len(bones) < len(given) or (category.skeleton and not given):
            message = f"{subject} has entries in its skeleton that are no pairs of its keypoints. They are not drawn."
            remark("bad_annotation", split.file, message, "skeleton")
        self._skeleton |= dict.fromkeys((slots[start], slots[end]) for start, end in bones)
        return slots


def _values(annotation: Annotation) -> list[float]:
    """Flat, also where the file has a list for each keypoint."""
    values = _DECODER.decode(annotation.keypoints) or []
    return [number for value in values for number in (value if isinstance(value, list) else (value,))]


def _usual_counts(split: SplitFile) -> dict[Id, int]:
    """For each category, how many keypoints most of its annotations have. Commas are quicker to count than numbers."""
    commas = ((plain_id(a.category_id), bytes(a.keypoints).count(b",")) for a in split.annotations)
    counts = Counter((category, (count + 1) // 3) for category, count in commas if count % 3 == 2)
    return dict(key for key, _ in reversed(counts.most_common()))


def _names(given: Any, count: int | None, subject: str, file: object) -> list[str]:
    names = [str(name).strip() for name in given] if isinstance(given, list) else []
    if count not in (None, len(names)):
        message = f"{subject} names {len(names)} keypoints, but its annotations have {count}, so they are numbered."
        remark("bad_annotation", file, f"{message} Name each.", "keypoint names")
        return list(map(str, range(count or 0)))
    if repeated := {name for name, uses in Counter(names).items() if uses > 1}:
        message = f"{subject} has several keypoints named {min(repeated)!r}, so their numbers are added."
        remark("bad_annotation", file, message, "repeated keypoint names")
    return [f"{name} ({slot})" if name in repeated else name for slot, name in enumerate(names)]


def _bone(entry: Any) -> tuple[int, int] | None:
    try:
        start, end = msgspec.convert(entry, tuple[int, int], strict=False)
    except msgspec.ValidationError:
        return None
    return (start, end) if min(start, end) >= 0 else None
