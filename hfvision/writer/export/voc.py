"""Pascal VOC: an XML file and maybe masks for each image, and a list for each split."""

import math
import re
import xml.etree.ElementTree as ElementTree
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import PIL.Image

from hfvision.data.masks import as_patch
from hfvision.data.metainfo import IGNORE_INDEX, Color, Metainfo
from hfvision.data.raster import present_values
from hfvision.errors import printable
from hfvision.formats.voc import FIELDS, label_color
from hfvision.shards.schema import Row
from hfvision.targets.base import stored_mask
from hfvision.writer.export.common import (
    ExportedSplit,
    ExportReport,
    FileNames,
    StoredObject,
    is_region,
    mask_of,
    single_objects,
    stored_objects,
)

# Where torchvision looks.
_ROOT = "VOCdevkit/VOC2012"
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ufffe\uffff]")
_COLORS = tuple(map(label_color, range(256)))


def write(splits: Sequence[ExportedSplit], out: Path, report: ExportReport) -> None:
    splits[0].require("VOC", "objects", "semantic")
    root = out / _ROOT
    names = FileNames()
    metainfo = splits[0].metainfo
    classes = _class_names(metainfo, report)
    for split in splits:
        lists: dict[str, list[str]] = {"Main": [], "Segmentation": []}
        for number, row, image in split.write_images(root / "JPEGImages", names):
            objects = single_objects(row, report)
            segmented = "semantic" in row
            masks = ("polygons", "rle") if segmented else ()
            report.add_others(row, ("semantic", "instance") if segmented else (), (*FIELDS, *masks))
            if segmented:
                _write_masks(root, f"{image.stem}.png", row, objects, metainfo, report)
                lists["Segmentation"].append(image.stem)
            else:
                report.add_ids(row, number, split.metainfo)
            if "objects" in row:
                xml = _xml(row, objects, image, classes, report)
                _make_parent(root / "Annotations" / f"{image.stem}.xml").write_bytes(xml)
                lists["Main"].append(image.stem)
        for folder, stems in lists.items():
            _write_lines(root / "ImageSets" / folder / f"{split.word}.txt", stems)
    _write_lines(root / "class_names.txt", classes)
    if not classes:
        report.add("the classes have no names, so a reader needs `classes`", "class_names.txt")


def _class_names(metainfo: Metainfo, report: ExportReport) -> list[str]:
    """Escape the class names, so that both XML and a text file of lines can hold them."""
    skipped = ("__ignore__",) if metainfo.task == "segmentation" else ("__ignore__", "_background_")
    names: list[str] = []
    for name in metainfo.classes:
        plain = _escape_controls(f"\\{name}" if name.startswith("#") or name in skipped else name)
        while plain != name and (plain in names or plain in metainfo.classes):
            plain += "_"
        if plain != name:
            report.add("a class name that XML or class_names.txt cannot hold is escaped", name)
        names.append(plain)
    return names


def _escape_controls(text: str) -> str:
    return _CONTROLS.sub(lambda found: printable(found[0]), text)


def _xml(row: Row, objects: list[StoredObject], image: Path, classes: list[str], report: ExportReport) -> bytes:
    root = ElementTree.Element("annotation")
    size = {"width": row["width"], "height": row["height"], "depth": 3}
    head = {"folder": "VOC2012", "filename": image.name, "path": f"JPEGImages/{image.name}"}
    _add_elements(root, head | {"source": {"database": "Unknown"}, "size": size, "segmented": int("semantic" in row)})
    for found in objects:
        left, top, width, height = found["bbox"]
        if min(left, top) < 0:
            report.add("a box starts before the first pixel, where readers cut it off", row["key"])
        if (difficulty := _read_flag(found.get("difficult"))) > 1:
            report.add("a difficulty above 1 becomes 1", row["key"])
        pose = str(found.get("pose") or "Unspecified")
        if _escape_controls(pose) != pose:
            report.add("control characters in a pose are escaped", row["key"])
        # VOC counts pixels from 1 and includes both ends, so only the minima change.
        xmin, xmax = _whole_pixels(left, width)
        ymin, ymax = _whole_pixels(top, height)
        if not np.allclose((xmin, ymin, xmax, ymax), (left, top, left + width, top + height), rtol=0, atol=1e-6):
            report.add("a box is rounded to whole pixels, as VOC's readers need", row["key"])
        corners = {"xmin": xmin + 1, "ymin": ymin + 1, "xmax": xmax, "ymax": ymax}
        tags = {
            "name": classes[found["category"]],
            "pose": _escape_controls(pose),
            "truncated": int(bool(_read_flag(found.get("truncated")))),
            "difficult": int(bool(difficulty)),
            "bndbox": corners,
        }
        _add_elements(root, {"object": tags})
    ElementTree.indent(root)
    return ElementTree.tostring(root, "utf-8") + b"\n"


def _read_flag(flag: object) -> float:
    """Read a flag as a number. A labelling tool's attribute may be text, and is below 0 where an object lacks it."""
    return max(flag, 0) if isinstance(flag, int | float) else int(str(flag).lower() in ("1", "true", "yes"))


def _whole_pixels(start: float, length: float) -> tuple[int, int]:
    """Round the start and the end of a box's side. One that has any length keeps the pixel that it lies in."""
    first = round(start)
    last = round(start + length)
    if first == last and length > 0:
        first = math.floor(start + length / 2)
        return first, first + 1
    return first, last


def _add_elements(parent: ElementTree.Element, tags: Mapping[str, object]) -> None:
    for tag, value in tags.items():
        child = ElementTree.SubElement(parent, tag)
        if isinstance(value, Mapping):
            _add_elements(child, value)
        else:
            child.text = str(value)


def _write_masks(
    root: Path, name: str, row: Row, objects: list[StoredObject], metainfo: Metainfo, report: ExportReport
) -> None:
    semantic = stored_mask("semantic", row, metainfo).to_plane()
    _write_mask(root / "SegmentationClass" / name, semantic, metainfo.palette)
    ids = stored_mask("instance", row, metainfo).to_plane() if "instance" in row else None
    # In VOC every value but 0 and 255 is an object. Cityscapes' ids also number what is none.
    if ids is None or set(present_values(ids).tolist()) - {0, IGNORE_INDEX} != {found["id"] for found in objects}:
        if "rle" not in row.get("objects", ()):
            if ids is not None:
                report.add("the column 'instance' is left out", row["key"])
            return
        report.add("the object mask is drawn anew, with the objects numbered from 1", row["key"])
        ids = _draw_object_ids(stored_objects(row), (row["height"], row["width"]))
    _write_mask(root / "SegmentationObject" / name, ids, ())


def _draw_object_ids(objects: list[StoredObject], size: tuple[int, int]) -> np.ndarray:
    """Draw the objects with their numbers from 1, over crowds and ignored regions as void."""
    ids = np.zeros(size, np.uint16)
    for found in filter(is_region, objects):
        patch = as_patch(mask_of(found), size)
        ids[patch.window.slices][patch.pixels > 0] = IGNORE_INDEX
    for number, found in enumerate((found for found in objects if not is_region(found)), 1):
        patch = as_patch(mask_of(found), size)
        ids[patch.window.slices][patch.pixels > 0] = number if number < IGNORE_INDEX else number + 1
    return ids


def _write_mask(path: Path, values: np.ndarray, palette: Sequence[Color]) -> None:
    """Write a palette PNG, or a 16-bit grey one for values above 255."""
    fits = values.max() < len(_COLORS)
    picture = PIL.Image.fromarray(values.astype(np.uint8) if fits else values)
    if fits:
        picture.putpalette([level for rgb in (*palette, *_COLORS[len(palette) :])[:256] for level in rgb])
    picture.save(_make_parent(path))


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    if text := "".join(f"{line}\n" for line in lines):
        _make_parent(path).write_bytes(text.encode())


def _make_parent(path: Path) -> Path:
    """Create the folder of a file, and return the file's path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
