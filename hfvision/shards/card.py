"""The dataset card, which makes a shard folder a dataset repository for stock `datasets`."""

import json
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import yaml
from datasets import ClassLabel, Features, Image, List

from hfvision.errors import DataError
from hfvision.shards.containers import stock_features
from hfvision.shards.index import Index
from hfvision.shards.manifest import CARD_NAME, Format, Manifest
from hfvision.shards.schema import for_stock_readers, with_metainfo, with_replaced

_BEGIN = "<!-- Written by hfvision, and replaced by each build. -->\n"
_END = "<!-- End of hfvision's part. -->\n"

CardFeatures = list[dict[str, Any]]
"""Features in the Hub's notation."""

_DIGEST = re.compile(r" ?sha256:[0-9a-f]{64}")
_NUMBER = re.compile(r"u?int\d+|float\d+")


class _Edit(NamedTuple):
    start: int
    stop: int
    text: str


def edit_yaml(text: str, new: dict[str, Any]) -> str:
    """Return `text` with as few changes as make it load as `new`."""
    old = yaml.safe_load(text)
    root = yaml.compose(text)
    if root and text != _dump_block(old):
        edited = text
        for edit in reversed(list(_edits(text, root, old, new))):
            edited = edited[: edit.start] + edit.text + edited[edit.stop :]
        with suppress(yaml.YAMLError):  # anchors can tie a value to one that changes
            if yaml.safe_load(edited) == new:
                return edited
    return "".join(re.findall(r"^ *#.*\n", text, re.MULTILINE)) + _dump_block(new)


def _edits(text: str, node: yaml.Node, old: Any, new: Any) -> Iterator[_Edit]:
    """Yield the edits in the order of the text."""
    if old == new:
        return
    start = node.start_mark.index
    stop = _find_end(text, node)
    indent = " " * node.start_mark.column
    if not _is_block(node) or not isinstance(new, dict | list) or not new:
        gap = "  " if start == stop or _is_block(node) else ""
        yield _Edit(start, stop, gap + json.dumps(new, ensure_ascii=False))  # JSON is YAML on one line
        return
    added: Any
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() <= new.keys() and len(old) == len(node.value):
        for (_, child), name in zip(node.value, old, strict=True):
            yield from _edits(text, child, old[name], new[name])
        added = {name: value for name, value in new.items() if name not in old}
    elif isinstance(old, list) and isinstance(new, list) and len(old) <= len(new):
        for child, before, after in zip(node.value, old, new, strict=False):
            yield from _edits(text, child, before, after)
        added = new[len(old) :]
    else:
        yield _Edit(start, stop, textwrap.indent(_dump_block(new), indent).strip())
        return
    if added:
        next_line = text.index("\n", stop) + 1
        yield _Edit(next_line, next_line, textwrap.indent(_dump_block(added), indent))


def _find_end(text: str, node: yaml.Node) -> int:
    """Find where a node's last value ends. Its own end mark lies beyond the comments that follow."""
    while _is_block(node):
        node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
    return max(node.start_mark.index, len(text[: node.end_mark.index].rstrip()))


def _is_block(node: yaml.Node) -> bool:
    return isinstance(node, yaml.CollectionNode) and not node.flow_style


def _dump_block(value: Any) -> str:
    # Sorted keys would change the meaning: `datasets` takes a feature's type from its first key.
    return yaml.safe_dump(value, sort_keys=False)


class Card(NamedTuple):
    """A card as its user left it: the YAML header with its text, and the text before and after ours."""

    header: dict[str, Any]
    header_text: str = ""
    before: str = "\n"
    after: str = ""

    @property
    def columns(self) -> CardFeatures | None:
        return _default_entry(self.header.get("dataset_info")).get("features")


def parse_card(data: bytes | None, path: str = CARD_NAME) -> Card:
    if data is None:
        return Card({})
    try:
        text = re.sub(r"\r\n?", "\n", data.decode("utf-8-sig"))
        text = re.sub(r"^(---|<!--.*-->)[ \t]+$", r"\1", text, flags=re.MULTILINE)
        parts = re.fullmatch(r"(?:---\n(.*?)^---\n)?(.*)", text, re.DOTALL | re.MULTILINE)
        assert parts
        header = dict(yaml.safe_load(parts[1] or "") or {})
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise DataError(f"{path} has edits that cannot be kept: {error}. Correct the file, or delete it.") from None
    before, _, rest = parts[2].partition(_BEGIN)
    return Card(header, parts[1] or "", before, rest.partition(_END)[2] if _END in rest else rest)


def render_card(manifest: Manifest, columns: CardFeatures, earlier: Card) -> str:
    """Return the card's text for a manifest, with all that the user has added to the `earlier` card."""
    splits = manifest.splits.items()
    sizes = [{"name": name, "num_bytes": split.bytes, "num_examples": split.rows} for name, split in splits]
    info = _default_entry(earlier.header.get("dataset_info"))
    config = _default_entry(earlier.header.get("configs"))
    description = with_metainfo(str(info.get("description") or ""), manifest.metainfo)
    info = info | {"features": columns, "splits": sizes, "description": description}
    # `datasets` would serve a rebuilt folder's old rows from its cache if nothing in the config changed.
    description = f"{_DIGEST.sub('', str(config.get('description') or ''))} sha256:{manifest.digest()}".strip()
    files = [{"split": name, "path": f"{name}-[0-9]*.{manifest.format}"} for name in manifest.splits]
    config = config | {"config_name": "default", "description": description, "data_files": files}
    header = earlier.header | {
        "dataset_info": _with_default_entry(earlier.header.get("dataset_info"), info),
        "configs": _with_default_entry(earlier.header.get("configs") or [], config),
    }
    table = "".join(f"| {name} | {split.rows} | {len(split.shards)} | {split.bytes} |\n" for name, split in splits)
    return (
        f"---\n{edit_yaml(earlier.header_text, header)}---\n{earlier.before}{_BEGIN}"
        f"# {manifest.source.name}\n\n"
        f"{manifest.format.capitalize()} shards built by hfvision. Read them with `datasets.load_dataset(folder)` "
        "or `hfvision.stream(folder)`.\nThe images and annotations keep the terms of their source.\n\n"
        f"| Split | Rows | Shards | Bytes |\n|---|---|---|---|\n{table}\n{_END}{earlier.after}"
    )


def _default_entry(entries: Any) -> dict[str, Any]:
    """Find the part of `dataset_info` or `configs` that is about our shards. A list has one for each config."""
    if isinstance(entries, list):
        named = (entry for entry in entries if isinstance(entry, dict))
        return next((entry for entry in named if entry.get("config_name", "default") == "default"), {})
    return entries if isinstance(entries, dict) else {}


def _with_default_entry(entries: Any, new: dict[str, Any]) -> Any:
    if not isinstance(entries, list):
        return new
    old = _default_entry(entries)
    if not old:
        return [*entries, {"config_name": "default"} | new]
    return [new if entry is old else entry for entry in entries]


def with_class_labels(columns: CardFeatures, old: Sequence[str], new: Sequence[str]) -> CardFeatures:
    """Give the class labels that have the `old` names the `new` ones."""
    labels = (_yaml_type(ClassLabel(names=list(names)))["dtype"] for names in (old, new))
    return with_replaced(columns, *labels)


def card_columns(features: Features, container: Format, frames: int) -> CardFeatures:
    """Describe a shard's columns as stock `datasets` sees them. `frames` is the length of the longest clip."""
    return _yaml_fields(stock_features(features, container, frames))


def indexed_columns(indexes: Iterable[Index], manifest: Manifest) -> CardFeatures:
    """Work the columns of shards out from their indexes, for a folder whose card is gone."""
    columns: CardFeatures = []
    label = ClassLabel(names=list(manifest.metainfo.classes))
    for index in indexes:
        features = Features.from_arrow_schema(index.schema)
        features |= {name: List(Image()) if name == "frames" else Image() for name in index.image_columns}
        features |= {name: kind for name, kind in (("label", label), ("labels", List(label))) if name in features}
        if "objects" in features and label.names:
            features["objects"]["category"] = List(label)
        frames = int(np.max(index.column("frames").value_lengths())) if "frames" in index.image_columns else 0
        features = for_stock_readers(features, manifest.metainfo)
        columns = merge_columns(columns, card_columns(features, manifest.format, frames))
    return columns


def merge_columns(old: CardFeatures, new: CardFeatures) -> CardFeatures:
    """Return columns to which `datasets` can cast shards that have either. Raise ValueError if there are none."""
    merged = {column["name"]: column for column in old}
    for column in new:
        try:
            merged[column["name"]] = _merge_types(merged.get(column["name"], column), column)
        except ValueError as error:
            raise ValueError(f"{column['name']!r} {error}") from None
    return list(merged.values())


def _merge_types(old: Any, new: Any) -> Any:
    """Return a feature type that holds the values of both types. Classes are only ever added."""
    if _is_null(old):
        return new
    if old == new or _is_null(new):
        return old
    if old == "int64" and isinstance(new, dict) and "class_label" in new:  # an index knows no names
        return new
    if isinstance(old, list) and isinstance(new, list):
        return merge_columns(old, new)
    if isinstance(old, str) and isinstance(new, str) and _NUMBER.fullmatch(old) and _NUMBER.fullmatch(new):
        return np.promote_types(old, new).name
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        if "names" in old:
            return max(old, new, key=lambda kind: len(kind["names"]))
        return {part: _merge_types(old[part], new[part]) for part in old}
    raise ValueError(f"is {str(old)[:80]} in some rows and {str(new)[:80]} in others")


def _is_null(kind: Any) -> bool:
    return kind == "null" or (isinstance(kind, dict) and kind.get("dtype") == "null")


def _yaml_fields(features: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Convert features to the Hub's YAML notation. `datasets` has only a private function for this."""
    return [{"name": name, **_yaml_type(feature)} for name, feature in features.items()]


def _yaml_type(feature: Any) -> dict[str, Any]:
    if isinstance(feature, dict):
        return {"struct": _yaml_fields(feature)}
    if isinstance(feature, List):
        element = _yaml_type(feature.feature)
        listed = {"list": element.get("dtype") or element.get("struct") or element}
        return listed if feature.length < 0 else listed | {"length": feature.length}
    if isinstance(feature, ClassLabel):
        return {"dtype": {"class_label": {"names": {str(label): name for label, name in enumerate(feature.names)}}}}
    return {"dtype": "image" if isinstance(feature, Image) else feature.dtype}
