"""The YOLO format: a YAML file of classes and splits, and a text file of objects for each image."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
import yaml
from datasets import Value

from hfvision.data.metainfo import with_classes
from hfvision.errors import DataError
from hfvision.formats.common import limits
from hfvision.formats.common.class_names import ClassesOption, distinct_names, given_classes
from hfvision.formats.common.declaration import Declaration
from hfvision.formats.common.driver import find_label_files
from hfvision.formats.common.file import File, single_file, split_path
from hfvision.formats.common.file_tree import FileTree, by_text
from hfvision.formats.common.images import RowImage, Sample, image_contents, is_image_name
from hfvision.formats.common.objects import (
    ObjectFields,
    box_object,
    box_ring,
    check_outline,
    detection_features,
    object_column,
    ring_object,
    sides_by_name,
    visibilities,
)
from hfvision.formats.common.pairs import MAX_PARTS, FilePairs, Pair, fold_name
from hfvision.formats.common.parsers import (
    Line,
    convert_json,
    number,
    read_json,
    read_label_lines,
    read_text,
    whole_number,
)
from hfvision.formats.common.records import Contents
from hfvision.formats.common.report import Reporter
from hfvision.formats.common.split_lists import read_lists, read_optional_list, split_lists, warn_of_unlisted
from hfvision.formats.common.splits import HELD_OUT, PathOption, split_of
from hfvision.shards.schema import Row, corner_fields, keypoint_fields, mask_fields
from hfvision.window import Size

_PASTED_SPACE = re.compile("^[ \xa0]+|(?<=:)\xa0", re.MULTILINE)
_CONFIG_KEY = re.compile(rb"names|train", re.IGNORECASE)
_MAX_DEPTH = 100
# A label, and four or more normalised coordinates.
_ROW = r"\A\s*\d+(\.0+)?([ \t]+-?([01]?\.\d+|[01]|[\d.]+e-\d+)){4}(\s|$)"

STAND_INS = "stand_ins"
"""The YAML key that lists the splits which an export repeats only because Ultralytics needs them."""

YoloLabelType = Literal["box", "polygon", "oriented", "pose"]
_Label = Annotated[int, msgspec.Meta(ge=0, lt=limits.CLASSES)]
_EXPECTED = {"box": "4, or x, y pairs", "polygon": "4, or 3 or more x, y pairs", "oriented": "8"}
_SLACK = 0.01
_FEWEST_TURNED = 20
_LAST_COLUMNS = {"track_id": Value("int64"), "score": Value("float64")}


class _YoloConfig(NamedTuple):
    """A dataset's YAML file. All values are text, so that classes such as `no`, `on` or `007` stay as written."""

    file: File
    entries: dict[str, Any]
    report: Reporter

    def classes(self) -> tuple[str, ...]:
        """Return the class names. They are empty if the file gives neither names nor their number."""
        count = whole_number(str(self.entries["nc"]), f"{self.file}, nc") if self.entries.get("nc") else None
        names = self.entries.get("names")
        if names in (None, "", "null", "~"):
            if (count or 0) > limits.CLASSES:
                raise DataError(f"{self.file} has nc: {count}, and the limit is {limits.CLASSES:,}. Correct it.")
            return tuple(f"class_{label}" for label in range(count or 0))
        if isinstance(names, dict):
            by_label = {whole_number(label, f"{self.file}, names"): name for label, name in names.items()}
            names = [by_label.get(label) for label in range(len(names))]
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise DataError(
                f"{self.file}: names must list the classes, or number them from 0 without gaps. Correct it."
            )
        if count not in (None, len(names)):
            raise DataError(f"{self.file} has nc: {self.entries['nc']}, but {len(names)} names. Correct one of them.")
        return distinct_names(names, self.file, self.report)

    def keypoint_metainfo(self, count: int) -> dict[str, Any]:
        """Return the metainfo's keypoint names and flip pairs. A flaw only warns, since labels need neither."""
        listed = self.entries.get("kpt_names")
        lists = [value for value in listed.values() if isinstance(value, list)] if isinstance(listed, dict) else []
        names = tuple(map(str, lists[0])) if lists and all(other == lists[0] for other in lists) else ()
        if len(set(names)) != count or len(names) != count:
            if listed:
                message = f"Left out kpt_names of {self.file}, which is not one list of {count} names for all classes."
                self.report.warning("left_out", self.file, message)
            names = tuple(map(str, range(count)))
        pairs = self._flip_pairs(count)
        if pairs is None:
            return {"keypoint_names": names} | sides_by_name(names)
        return {"keypoint_names": names, "flip_pairs": pairs}

    def _flip_pairs(self, count: int) -> tuple[tuple[int, int], ...] | None:
        if not self.entries.get("flip_idx"):
            return None
        with suppress(DataError):
            mirrored = self.numbers("flip_idx")
            slots = list(range(count))
            if sorted(mirrored) == slots and [mirrored[slot] for slot in mirrored] == slots:
                return tuple((slot, other) for slot, other in enumerate(mirrored) if slot < other)
        problem = f"flip_idx must have each number from 0 to {count - 1} once, and swap them in pairs"
        self.report.warning("bad_annotation", self.file, f"{self.file}: {problem}. It is left out.")
        return None

    @property
    def split_paths(self) -> dict[str, list[str]]:
        paths: dict[str, list[str]] = defaultdict(list)
        for key, given in self.entries.items():
            if key in self.entries.get(STAND_INS, ()):
                continue
            if (split := split_of(key, alone=True)) and given not in ("", "null", "~", []):
                paths[split] += map(str, given if isinstance(given, list) else [given])
        return paths

    def numbers(self, key: str) -> list[int]:
        if not isinstance(texts := self.entries.get(key) or [], list):
            raise DataError(f"{self.file}: {key} must be a list of numbers, in square brackets. Correct it.")
        return [whole_number(str(text), f"{self.file}, {key}") for text in texts]

    def splits(self, files: FileTree, pairs: FilePairs) -> dict[str, list[Pair]]:
        """Return each split's pairs, preferring those in the file's folder. Empty if no path leads to images."""
        home = f"{self.file.folder}/".lstrip("/")
        near = [pair for pair in pairs if pair.image.path.startswith(home)]
        if not near:
            home = ""
            near = list(pairs)
        splits: dict[str, list[Pair]] = {}
        absent = []
        for split, paths in self.split_paths.items():
            found = [self._pairs_at(path, home, files, near) for path in paths]
            if all(found):
                splits[split] = [pair for listed in found for pair in listed]
            elif any(found):
                raise DataError(f"{self.file}: there are no images at {paths[found.index([])]}. Correct the path.")
            else:
                absent.append(f"{split}: {', '.join(paths)}")
        if splits and absent:
            message = f"Left out a split of {self.file}, since there are no images at {' or '.join(absent)}."
            self.report.warning("left_out", self.file, message)
        return warn_of_unlisted(splits, near, self.file, self.report)

    def _pairs_at(self, path: str, home: str, files: FileTree, pairs: list[Pair]) -> list[Pair]:
        """Return the pairs in a folder or list. Paths come from other machines, so the longest end found counts."""
        parts = split_path(path)[-MAX_PARTS:]
        for end in ("/".join(parts[start:]) for start in range(len(parts))):
            if split_of(end) != split_of("/".join(parts[-2:])) and "/" not in end:
                break  # what is left, such as "images", would be every split's
            end = fold_name(end)
            lists = [f for f in files if f.path.startswith(home) and f"/{fold_name(f.path)}".endswith(f"/{end}")]
            at_home = [file for file in lists if fold_name(file.path) == fold_name(home) + end]
            if listed := single_file(at_home or lists, f"the list {end}"):
                if is_image_name(listed.name):
                    return [pair for pair in pairs if pair.image == listed]
                return read_optional_list(listed, pairs, self.report)
            by_start = defaultdict(list)
            for pair in pairs:
                start, found, _ = f"/{fold_name(pair.image.path.removeprefix(home))}".partition(f"/{end}/")
                if found:
                    by_start[start].append(pair)
            if by_start:
                rivals = [group[0].image for start, group in by_start.items() if not start or "" not in by_start]
                single_file(rivals, f"in the folder {path} of {self.file}", "Write more of the path.")
                return by_start.get("") or next(iter(by_start.values()))
        return []


def _find_config(files: FileTree, ann_file: str | None) -> _YoloConfig | None:
    """Find the dataset's YAML file, and pass over others, such as those of a training run."""
    if ann_file:
        file = files.file_option("ann_file", ann_file)
        if not (config := _read_config(file, files.report)):
            raise DataError(f"{file} has neither `names`, which lists the classes, nor `train` and `val`. Add them.")
        return config
    candidates = (file for file in files if file.suffix in (".yaml", ".yml") and _may_be_config(file))
    found = {file: config for file in candidates if (config := _read_config(file, files.report))}
    named = [file for file, config in found.items() if "names" in config.entries]
    chosen = single_file(named or list(found), "the dataset's YAML file", "Name one with ann_file.")
    return found[chosen] if chosen else None


def _may_be_config(file: File) -> bool:
    """Look for the keys before parsing, so that a file for another tool need not be valid."""
    return file.size > limits.YAML or bool(_CONFIG_KEY.search(file.read().replace(b"\0", b"")))


def _read_config(file: File, report: Reporter) -> _YoloConfig | None:
    """Parse a YAML file. Return None if it has neither class names nor the paths of splits."""
    entries = _read_yaml(file)
    entries = {key.lower(): value for key, value in entries.items()} if isinstance(entries, dict) else {}
    given = (key for key, value in entries.items() if isinstance(value, str | list))
    splits = {split_of(key, alone=True) for key in given if str(entries[key]).lower() not in ("true", "false")}
    has_paths = "train" in splits and ("nc" in entries or not splits.isdisjoint(HELD_OUT))
    return _YoloConfig(file, entries, report) if "names" in entries or has_paths else None


class _UniqueKeys(yaml.BaseLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        """Refuse a repeated key. PyYAML would keep the last of two classes with one number."""
        mapping = super().construct_mapping(node, deep)
        seen = set()
        for key, _ in node.value:
            if key.value in seen:
                raise ValueError(f"line {key.start_mark.line + 1} repeats the key {key.value!r}")
            seen.add(key.value)
        return mapping


def _read_yaml(file: File) -> Any:
    text = _PASTED_SPACE.sub(lambda space: " " * len(space[0]), read_text(file, limits.YAML))
    try:
        document = yaml.load(text, _UniqueKeys)
        _check_size(document)
    except RecursionError:
        raise DataError(f"{file} is not valid YAML: it is nested more than {_MAX_DEPTH} deep. Correct it.") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        problem = " ".join(str(error).replace('in "<unicode string>",', "in").split())
        raise DataError(f"{file} is not valid YAML: {problem}. Correct it.") from None
    return document


def _check_size(document: Any) -> None:
    """Refuse a document that its aliases make too large: a few lines of them can stand for billions of values."""
    waiting = [(document, 0)]
    size = 0
    while waiting:
        value, depth = waiting.pop()
        size += 1 + len(value or "")
        if depth > _MAX_DEPTH:
            raise RecursionError
        if size > 2 * limits.YAML:
            raise ValueError(f"with its aliases written out, it is beyond the limit of {limits.YAML:,} bytes")
        if isinstance(value, str):
            value.encode()  # an escape such as \ud800 is no character
        elif value:
            waiting += [(part, depth + 1) for part in ([*value, *value.values()] if isinstance(value, dict) else value)]


def _make_parser(
    files: list[File], label_type: YoloLabelType | None, classes: int, points: int, numbers: int, report: Reporter
) -> "_LabelParser":
    """Choose a parser from all label files, since one row does not tell what its numbers are."""
    parser = _LabelParser(label_type or ("pose" if points else "box"), classes, points, numbers)
    by_count: dict[int, Line] = {}
    longer: list[Line] = []
    are_whole = True
    for file in files:
        with suppress(DataError):  # reported when its row is read
            lines = read_label_lines(file)
            has_last_column = parser.has_last_column(lines)
            by_count |= {len(line.text.split()) - 1 - has_last_column: line for line in lines}
            if has_last_column:
                are_whole &= all(number(line.text.split()[-1], line).is_integer() for line in lines)
                longer.append(lines[0])
    if not (label_type or points) and len(by_count) == 1 and min(by_count) > 5 and (shape := _likely_keypoints(files)):
        raise DataError(
            f"{next(iter(by_count.values()))} and the other rows look like a box with keypoints. Add a data.yaml with "
            f"kpt_shape: {shape}, or give label_type='polygon' if they are outlines."
        )
    if longer:
        parser = replace(parser, last_column="track_id" if are_whole else "score")
        message = (
            f"The rows of {len(longer)} label file(s) have one number more than their shapes need, such as "
            f"{longer[0]}. The last is read as the objects' {parser.last_column}. If it is another, take it out."
        )
        report.warning("bad_annotation", longer[0], message)
    if not (label_type or points) and set(by_count) == {8} and _are_turned_boxes(files):
        return replace(parser, label_type="oriented")
    return parser if label_type or points else replace(parser, label_type=_detect_label_type(by_count, report))


def _likely_keypoints(files: list[File]) -> list[int] | None:
    """Return the count of keypoints and the numbers for each, if all rows look like a box that is followed by those."""
    try:
        rows = np.array([line.text.split()[1:] for file in files for line in read_label_lines(file)], float)
    except ValueError:  # reported when its row is read
        return None
    centres = rows[:, None, :2]
    sides = rows[:, 2:4]
    rest = rows[:, 4:]
    if rest.shape[1] % 3 == 0 and np.isin(rest[:, 2::3], (0, 1, 2)).all() and rest[:, 2::3].any():
        return [rest.shape[1] // 3, 3]
    if rest.shape[1] <= 4 or rest.shape[1] % 2:
        return None
    points = rest.reshape(len(rows), -1, 2)
    offsets = np.where(points.any(axis=2, keepdims=True), points - centres, 0)  # 0, 0 is a missing point
    are_inside = (np.abs(offsets) <= 0.55 * sides[:, None]).all(axis=(1, 2))
    are_spread = (np.ptp(offsets, axis=1) >= 0.4 * sides).all(axis=1) & (offsets.min(axis=1) < 0).all(axis=1)
    return [points.shape[1], 2] if (are_inside & are_spread).mean() > 0.8 else None


def _are_turned_boxes(files: list[File]) -> bool:
    """Tell whether rows of four corners are turned boxes. Many polygons that people draw are not all parallelograms."""
    try:
        rows = [line.text.split()[1:9] for file in files for line in read_label_lines(file)]
        first, second, third, fourth = np.array(rows, float).reshape(-1, 4, 2).swapaxes(0, 1)
    except ValueError:  # reported when its row is read
        return False
    is_any_turned = (np.abs(second - first).min(axis=1) > _SLACK).any()
    return len(rows) >= _FEWEST_TURNED and is_any_turned and np.allclose(first + third, second + fourth, 0, 1e-4)


def _detect_label_type(by_count: dict[int, Line], report: Reporter) -> YoloLabelType:
    """Tell boxes from polygons. `by_count` has an example row for each count of coordinates."""
    if set(by_count) - {4} == {8}:
        raise DataError(
            f"{by_count[8]} and the other rows have four corners, which may be oriented boxes or polygons. "
            "Say which with label_type='oriented' or 'polygon'."
        )
    if not any(count >= 6 and count % 2 == 0 for count in by_count):
        return "box"
    if 4 in by_count:
        message = f"{by_count[4]} and others are boxes among polygons, so each has its box as its mask."
        report.warning("bad_polygon", by_count[4], f"{message} Or set label_type='box'.")
    return "polygon"


@dataclass(frozen=True)
class _LabelParser:
    """A parser of label files. A pose has `points` keypoints of `numbers` numbers. `last_column` may follow."""

    label_type: YoloLabelType
    classes: int
    points: int
    numbers: int
    last_column: str | None = None

    @property
    def fields(self) -> Row:
        fields = {"polygon": mask_fields(), "oriented": corner_fields(), "pose": keypoint_fields(self.points)}
        last = {self.last_column: _LAST_COLUMNS[self.last_column]} if self.last_column else {}
        return fields.get(self.label_type, {}) | last

    def has_last_column(self, lines: list[Line]) -> bool:
        """Tell whether all rows end in an extra number, the score or track id of Ultralytics' predictions."""
        counts = {len(line.text.split()) - 1 for line in lines}
        return bool(counts) and all(self._fits(count - 1) and not self._fits(count) for count in counts)

    def columns(self, file: File | None, image: RowImage) -> Row:
        lines = read_label_lines(file)
        has_last_column = self.has_last_column(lines)
        objects = image.report.read_all(lines, lambda line: self._parse_object(line, image, has_last_column))
        return object_column(objects, self.fields)

    def _parse_object(self, line: Line, image: RowImage, has_last_column: bool) -> ObjectFields:
        first, *cells = line.text.split()
        if (label := whole_number(first, line)) not in range(self.classes):
            raise DataError(
                f"{line} has the class {label}, but the names run from 0 to {self.classes - 1}. Correct it."
            )
        last = number(cells.pop(), line) if has_last_column else -1.0
        if not self._fits(len(cells)):
            expected = _EXPECTED.get(self.label_type, 4 + self.points * self.numbers)
            raise DataError(f"{line} has {len(cells)} numbers after its class, not {expected}. Correct it.")
        shape = self._parse_shape(np.array([number(cell, line) for cell in cells]), label, line, image)
        return shape | {"track_id": int(last), "score": last}

    def _parse_shape(self, values: np.ndarray, label: int, line: Line, image: RowImage) -> ObjectFields:
        size = image.size
        if len(values) > 4 and not self._is_pose(len(values)):
            ring = self._to_pixels(values, line, size).ravel().tolist()
            try:
                check_outline([ring])
            except ValueError as error:
                raise DataError(f"{line}: {error}. Correct it.").about("bad_polygon") from None
            return ring_object(ring, label, polygons=[ring], rle="", corners=ring)
        centre, sides = self._to_pixels(values[:4], line, size)
        box = box_object([*(centre - sides / 2), *(centre + sides / 2)], label, rle="")
        box["polygons"] = [box_ring(box["bbox"])] if sides.min() > 0 else []
        return box | {"keypoints": self._parse_keypoints(values[4:], line, image)} if self.label_type == "pose" else box

    def _is_pose(self, count: int) -> bool:
        return self.label_type in ("pose", "box") and bool(self.points) and count == 4 + self.points * self.numbers

    def _fits(self, count: int) -> bool:
        """Tell whether a row of this label type may have `count` numbers after its class."""
        if self.label_type == "pose" or self._is_pose(count):
            return self._is_pose(count)
        return count == 8 if self.label_type == "oriented" else count >= 4 and count % 2 == 0

    def _parse_keypoints(self, values: np.ndarray, line: Line, image: RowImage) -> list[float]:
        """Return flat x, y, visibility. Without a stated one, a keypoint at 0, 0 or below 0 is unlabelled."""
        rows = values.reshape(self.points, self.numbers)
        if self.numbers == 3:
            visibility = np.array(visibilities(rows[:, 2].tolist(), line, image.report))
        else:
            visibility = np.where(rows.any(axis=1) & (rows >= 0).all(axis=1), 2.0, 0.0)
        points = self._to_pixels(np.where(visibility[:, None] > 0, rows[:, :2], 0), line, image.size)
        return np.column_stack((points, visibility)).ravel().tolist()

    def _to_pixels(self, normalized: np.ndarray, line: Line, size: Size) -> np.ndarray:
        """Scale normalised coordinates to (K, 2) x, y in pixels. A turned box may reach outside the image."""
        slack = 1 if self.label_type == "oriented" else _SLACK
        if normalized.min() < -slack or normalized.max() > 1 + slack:
            message = f"{line} has coordinates outside 0 to 1. Divide pixels by the image's width and height."
            raise DataError(message).about("box_outside")
        return normalized.reshape(-1, 2) * size[::-1]


def read(
    files: FileTree,
    *,
    label_type: YoloLabelType | None = None,
    ann_file: str | None = None,
    classes: ClassesOption = None,
    image_dir: PathOption = None,
    ann_dir: PathOption = None,
) -> Contents:
    """Read the images and their label files. Only the kind of the rows is found now, and each is parsed later."""
    report = files.report
    config = _find_config(files, ann_file)
    names = _find_classes(files, config, classes)
    pairs = find_label_files(files, image_dir, ann_dir)
    for file, message in pairs.orphan_messages():  # Ultralytics passes over them
        if report.mode == "raise":
            report.warning("missing_image", file, message, "")
        else:
            report.error("missing_image", file, message)
    splits = _find_splits(files, config, pairs, image_dir)
    _warn_if_mostly_unlabelled(splits, report)
    points, numbers = _keypoint_shape(config)
    if label_type == "pose" and not points:
        raise DataError("label_type='pose' needs kpt_shape in the dataset's YAML file. Add it.")
    label_files = [pair.annotation for found in splits.values() for pair in found if pair.annotation]
    parser = _make_parser(label_files, label_type, len(names), points, numbers, report)
    pose_fields = config.keypoint_metainfo(points) if config and parser.label_type == "pose" else {}
    task = "rotated_detection" if parser.label_type == "oriented" else "detection"
    metainfo = with_classes(task, names, (), **pose_fields)
    samples = {
        split: [Sample(p.image, partial(parser.columns, p.annotation), annotation=p.annotation) for p in found]
        for split, found in splits.items()
    }
    return image_contents(files, metainfo, samples, detection_features(names, parser.fields))


def _find_classes(files: FileTree, config: _YoloConfig | None, classes: ClassesOption) -> tuple[str, ...]:
    """Take the classes from the option, or else from the YAML file, Label Studio's notes or a list."""
    if config and classes is None and config.entries.get("names"):
        return config.classes()
    if classes is None and (noted := _read_notes(files)):
        return noted
    names = given_classes(files, classes, "classes.txt", "obj.names", "_darknet.labels")
    if not (names := names or (config.classes() if config else ())):
        raise DataError(
            f"{files.root} holds no YAML file with `names`, and no classes.txt. Add one, or give `classes`. Poses need "
            "the YAML file, with `kpt_shape` too."
        )
    return names


def _read_notes(files: FileTree) -> tuple[str, ...]:
    """Read the classes of Label Studio's notes.json. The rows have its ids, whatever the order of classes.txt."""
    if not (file := single_file(files.named("notes.json"), "Label Studio's notes", "Give `classes`.")):
        return ()
    notes = read_json(file, limit=limits.YAML)
    listed = convert_json(notes.get("categories", []) if isinstance(notes, dict) else [], list[dict[str, Any]], file)
    names = {convert_json(found.get("id"), _Label, file): found.get("name", "") for found in listed}
    return distinct_names((names.get(n, f"class_{n}") for n in range(max(names, default=-1) + 1)), file, files.report)


def _find_splits(
    files: FileTree, config: _YoloConfig | None, pairs: FilePairs, image_dir: PathOption
) -> dict[str, list[Pair]]:
    """Take the splits from the YAML file, or else from Darknet's lists, or else from the folders."""
    if config and not image_dir and (listed := config.splits(files, pairs)):
        return listed
    in_lists = {}
    if not image_dir:
        in_lists = read_lists(split_lists(files), list(pairs), "Name the right ones in a YAML file.", files.report)
        in_lists = warn_of_unlisted(in_lists, list(pairs), files.root, files.report)
    splits = in_lists or pairs.splits
    has_unnamed_images = any(split is None for split, _ in pairs.found)
    paths = config.split_paths if config and has_unnamed_images else {}
    lost = [split for split in paths if split not in splits and paths[split] != paths.get("train")]
    if config and lost:
        reason = "image_dir is given" if image_dir else "there are no images at its paths"
        problem = f"The splits of {config.file} are set aside, since {reason}"
        remedy = "Give image_dir a folder for each split." if image_dir else "Correct the paths."
        message = f"{problem}, so train may hold its {min(lost)} images. {remedy} If it has none, take that split out."
        files.report.error("unclear_split", config.file, message, whole_file=True)
    return splits


def _warn_if_mostly_unlabelled(splits: dict[str, list[Pair]], report: Reporter) -> None:
    """Warn of a split other than test where most images lack a label file, and refuse one where all do."""
    for split, pairs in splits.items():
        lacking = [pair.image for pair in pairs if not pair.annotation]
        if split != "test" and len(lacking) > max(len(pairs) / 2, 1):
            message = (
                f"{len(lacking)} of the {len(pairs)} images of {split} have no label file, such as {lacking[0]}, so "
                "they count as showing no object. Add the files, empty for a background, or take the images out."
            )
            if len(lacking) == len(pairs):
                report.error("no_annotation", lacking[0], message, whole_file=True)
            else:
                report.warning("no_annotation", lacking[0], message)


def _keypoint_shape(config: _YoloConfig | None) -> tuple[int, int]:
    """Return the count of keypoints and of the numbers for each, or zeros if there is no `kpt_shape`."""
    if not config or not (shape := config.numbers("kpt_shape")):
        return 0, 0
    if len(shape) != 2 or not 1 <= shape[0] <= limits.KEYPOINTS or shape[1] not in (2, 3):
        raise DataError(
            f"{config.file}: kpt_shape is [1 to {limits.KEYPOINTS} keypoints, 2 or 3], not {shape}. Correct it."
        )
    return shape[0], shape[1]


DATASETS = {
    "yolo": Declaration(
        read,
        "boxes, masks, keypoints, rotated boxes",
        config_option="label_type",
        sniff=by_text(".txt", _ROW),
        passes_over=r"\.npy$|(^|/)(notes\.json|(train|val|valid|test)\w*\.txt)$",
    )
}
