"""A YOLO dataset's YAML file: its classes, and the images of its splits."""

import re
from collections import defaultdict
from contextlib import suppress
from typing import Any, NamedTuple

import yaml

from hfvision.errors import DataError
from hfvision.formats.files import limits
from hfvision.formats.files.file import File, only, split_path
from hfvision.formats.files.text import read_text, whole_number
from hfvision.formats.files.tree import FileTree
from hfvision.formats.matching.image_finder import MAX_PARTS, folded
from hfvision.formats.matching.pairing import Pair, Pairs
from hfvision.formats.matching.split_lists import listed_if_there, read_lists, reporting_unlisted, split_lists
from hfvision.formats.matching.splits import HELD_OUT, split_of
from hfvision.formats.records.class_names import distinct_names
from hfvision.formats.records.findings import warn_or_note
from hfvision.formats.records.objects import sides_by_name

_PASTED_SPACE = re.compile("^[ \xa0]+|(?<=:)\xa0", re.MULTILINE)
_CONFIG_KEY = re.compile(rb"names|train", re.IGNORECASE)
_MAX_DEPTH = 100

STAND_INS = "stand_ins"
"""Lists the keys that an export has only because Ultralytics needs them. They repeat another split."""


class Config(NamedTuple):
    """All values of `entries` are text, so that classes such as `no`, `on` or `007` stay as they are written."""

    file: File
    entries: dict[str, Any]

    def classes(self) -> tuple[str, ...]:
        """Empty if the file tells neither their names nor their number."""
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
        return distinct_names(names, self.file)

    def keypoint_facts(self, count: int) -> dict[str, Any]:
        """For the metainfo. A flaw in them refuses nothing, since the labels can be read without."""
        listed = self.entries.get("kpt_names")
        lists = [own for own in listed.values() if isinstance(own, list)] if isinstance(listed, dict) else []
        names = tuple(map(str, lists[0])) if lists and all(own == lists[0] for own in lists) else ()
        if len(set(names)) != count or len(names) != count:
            if listed:
                message = f"Left out kpt_names of {self.file}, which is not one list of {count} names for all classes."
                warn_or_note("left_out", self.file, message)
            names = tuple(map(str, range(count)))
        pairs = self._flip_pairs(count)
        if pairs is None:
            return {"keypoint_names": names} | sides_by_name(names)
        return {"keypoint_names": names, "flip_pairs": pairs}

    def _flip_pairs(self, count: int) -> tuple[tuple[int, int], ...] | None:
        if not self.entries.get("flip_idx"):
            return None
        with suppress(DataError):
            mirrored, slots = self.numbers("flip_idx"), list(range(count))
            if sorted(mirrored) == slots and [mirrored[slot] for slot in mirrored] == slots:
                return tuple((slot, other) for slot, other in enumerate(mirrored) if slot < other)
        problem = f"flip_idx must have each number from 0 to {count - 1} once, and swap them in pairs"
        warn_or_note("bad_annotation", self.file, f"{self.file}: {problem}. It is left out.")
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

    def splits(self, files: FileTree, pairs: Pairs) -> dict[str, list[Pair]]:
        """Empty if none of the file's paths leads to images. Those in its own folder count, if there are any."""
        home = f"{self.file.folder}/".lstrip("/")
        near = [pair for pair in pairs if pair.image.path.startswith(home)]
        home, near = (home, near) if near else ("", list(pairs))
        splits: dict[str, list[Pair]] = {}
        absent = []
        for split, paths in self.split_paths.items():
            found = [self._at(path, home, files, near) for path in paths]
            if all(found):
                splits[split] = [pair for listed in found for pair in listed]
            elif any(found):
                raise DataError(f"{self.file}: there are no images at {paths[found.index([])]}. Correct the path.")
            else:
                absent.append(f"{split}: {', '.join(paths)}")
        if splits and absent:
            message = f"Left out a split of {self.file}, since there are no images at {' or '.join(absent)}."
            warn_or_note("left_out", self.file, message)
        return reporting_unlisted(splits, near, self.file)

    def _at(self, path: str, home: str, files: FileTree, pairs: list[Pair]) -> list[Pair]:
        """The paths come from other machines, so the longest end that exists here counts."""
        parts = split_path(path)[-MAX_PARTS:]
        for end in ("/".join(parts[start:]) for start in range(len(parts))):
            if split_of(end) != split_of("/".join(parts[-2:])) and "/" not in end:
                break  # what is left, such as "images", would be every split's
            end = folded(end)
            lists = [f for f in files if f.path.startswith(home) and f"/{folded(f.path)}".endswith(f"/{end}")]
            if listed := only([f for f in lists if folded(f.path) == folded(home) + end] or lists, f"the list {end}"):
                return listed_if_there(listed, pairs)
            by_start = defaultdict(list)
            for pair in pairs:
                start, found, _ = f"/{folded(pair.image.path.removeprefix(home))}".partition(f"/{end}/")
                if found:
                    by_start[start].append(pair)
            if by_start:
                rivals = [own[0].image for start, own in by_start.items() if not start or "" not in by_start]
                only(rivals, f"in the folder {path} of {self.file}", "Write more of the path.")
                return by_start.get("") or next(iter(by_start.values()))
        return []


def darknet_splits(files: FileTree, pairs: Pairs) -> dict[str, list[Pair]]:
    """From lists such as train.txt and valid.txt, which are all that Darknet has."""
    splits = read_lists(split_lists(files), list(pairs), "Name the right ones in a YAML file.")
    return reporting_unlisted(splits, list(pairs), files.root)


def find_config(files: FileTree, ann_file: str | None) -> Config | None:
    """Other YAML files, such as those of a training run, are passed over."""
    if ann_file:
        file = files.file_option("ann_file", ann_file)
        if not (config := _read(file)):
            raise DataError(f"{file} has neither `names`, which lists the classes, nor `train` and `val`. Add them.")
        return config
    candidates = (file for file in files if file.suffix in (".yaml", ".yml") and _may_be_config(file))
    found = {file: config for file in candidates if (config := _read(file))}
    named = [file for file, config in found.items() if "names" in config.entries]
    chosen = only(named or list(found), "the dataset's YAML file", "Name one with ann_file.")
    return found[chosen] if chosen else None


def _may_be_config(file: File) -> bool:
    """So that a file for another tool need not even be valid."""
    return file.size > limits.YAML or bool(_CONFIG_KEY.search(file.read().replace(b"\0", b"")))


def _read(file: File) -> Config | None:
    entries = read_yaml(file)
    entries = {key.lower(): value for key, value in entries.items()} if isinstance(entries, dict) else {}
    given = (key for key, value in entries.items() if isinstance(value, str | list))
    splits = {split_of(key, alone=True) for key in given if str(entries[key]).lower() not in ("true", "false")}
    has_paths = "train" in splits and ("nc" in entries or not splits.isdisjoint(HELD_OUT))
    return Config(file, entries) if "names" in entries or has_paths else None


class _UniqueKeys(yaml.BaseLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        """PyYAML would keep the last of two classes with one number."""
        mapping, seen = super().construct_mapping(node, deep), set()
        for key, _ in node.value:
            if key.value in seen:
                raise ValueError(f"line {key.start_mark.line + 1} repeats the key {key.value!r}")
            seen.add(key.value)
        return mapping


def read_yaml(file: File) -> Any:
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
    """Aliases cost nothing to load, but a few lines of them can stand for billions of values."""
    waiting, size = [(document, 0)], 0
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
