"""Which columns of a table of boxes hold what, and how its coordinates are meant."""

from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple

from hfvision.errors import DataError, choices
from hfvision.formats.files.text import column_name

BoxFormat = Literal["xyxy", "xywh", "cxcywh"]
Columns = dict[str, str] | list[str] | None
"""The column for some of `ROLES`, or the names of all columns of a table that has no header."""

ROLES = {
    "image": (
        "filename",
        "file_name",
        "image",
        "imageid",
        "image_id",
        "image_name",
        "image_path",
        "path",
        "file",
        "frame",
    ),
    "label": (
        "class",
        "label",
        "classname",  # where it stands beside Open Images' ids, it has the names
        "labelname",
        "label_name",
        "class_name",
        "category",
        "name",
        "class_id",
        "category_id",
    ),
    "xmin": ("xmin", "x_min", "x1", "left", "xtl"),
    "ymin": ("ymin", "y_min", "y1", "top", "ytl"),
    "xmax": ("xmax", "x_max", "x2", "right", "xbr"),
    "ymax": ("ymax", "y_max", "y2", "bottom", "ybr"),
    "cx": ("cx", "x_center", "center_x", "xc"),
    "cy": ("cy", "y_center", "center_y", "yc"),
    "x": ("x", "bbox_x"),
    "y": ("y", "bbox_y"),
    "w": ("w", "bbox_width", "bbox_w", "box_width"),
    "h": ("h", "bbox_height", "bbox_h", "box_height"),
    "bbox": ("bbox", "box"),
    "width": ("width", "image_width", "img_width"),
    "height": ("height", "image_height", "img_height"),
}
KNOWN = frozenset(name for names in ROLES.values() for name in names)
RETINANET = ["image", "xmin", "ymin", "xmax", "ymax", "label"]
_BOXES: tuple[tuple[tuple[str, ...], BoxFormat | None], ...] = (
    (("xmin", "ymin", "xmax", "ymax"), "xyxy"),
    (("cx", "cy", "w", "h"), "cxcywh"),
    (("xmin", "ymin", "w", "h"), "xywh"),
    (("x", "y", "w", "h"), None),
    (("bbox",), None),
)


class Layout(NamedTuple):
    """The names of columns. `box` are four, or one that lists four numbers. `size` are the image's height and width."""

    image: str
    label: str | None
    box: tuple[str, ...]
    box_format: BoxFormat
    size: tuple[str, ...]

    @property
    def used(self) -> set[str | None]:
        return {self.image, self.label, *self.box, *self.size, ""}


def is_header_of_boxes(names: Collection[str]) -> bool:
    """Three coordinates are enough, so that a table that lacks the fourth is refused rather than passed over."""
    roles = {role for role, usual in ROLES.items() if any(name in names for name in usual)}
    has_box = bool(roles & {"xmin", "cx", "x"}) and len(roles - {"image", "label"}) >= 3
    return "image" in roles and (has_box or "bbox" in roles)


def find_layout(header: Sequence[str], chosen: Mapping[str, str], box_format: BoxFormat | None, file: object) -> Layout:
    found = _roles(header, chosen, file)
    if "x3" in header and "xmax" not in chosen:
        raise DataError(
            f"{file} has four corners for each object. Use the format dota, or name two corners with columns."
        )
    if not {"xmax", "bbox", "w"} & found.keys() and {"width", "height"} <= found.keys():  # then they are the box's
        found["w"], found["h"] = found.pop("width"), found.pop("height")
    roles, stated = next((own for own in _BOXES if set(own[0]) <= found.keys()), ((), None))
    if not roles or "image" not in found:
        raise DataError(
            f"{file} has the columns {', '.join(header)}, among which no {'box' if not roles else 'image'} is known. "
            "Name them with columns, as in {'image': 'photo', 'label': 'kind', 'xmin': 'a', ...}."
        )
    box = tuple(found[role] for role in roles)
    if not (box_format := box_format or stated):
        raise DataError(
            f"{file}: {', '.join(box)} may be two corners, a corner with a size, or a centre with a size. "
            "Say which with box_format: xyxy, xywh or cxcywh."
        )
    size = (found["height"], found["width"]) if {"width", "height"} <= found.keys() else ()
    return Layout(found["image"], found.get("label"), box, box_format, size)


def _roles(header: Sequence[str], chosen: Mapping[str, str], file: object) -> dict[str, str]:
    named = {role: column_name(name) for role, name in chosen.items()}
    for role, name in named.items():
        if role not in ROLES:
            raise DataError(f"columns has the key {role!r}, which is no role. {choices(role, ROLES)}")
        if name not in header:
            raise DataError(f"{file} has no column {name!r}. {choices(name, header)}")
    free = set(header) - set(named.values())
    usual = {role: next((name for name in names if name in free), None) for role, names in ROLES.items()}
    return {role: name for role, name in usual.items() if name} | named
