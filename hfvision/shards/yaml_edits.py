"""Changes values in YAML text, and leaves its comments and its layout as they are."""

import json
import re
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import yaml


class _Edit(NamedTuple):
    start: int
    stop: int
    text: str


def edit_yaml(text: str, new: dict[str, Any]) -> str:
    """Return `text` with as few changes as make it load as `new`."""
    old, root = yaml.safe_load(text), yaml.compose(text)
    if root and text != _block(old):
        edited = text
        for edit in reversed(list(_edits(text, root, old, new))):
            edited = edited[: edit.start] + edit.text + edited[edit.stop :]
        with suppress(yaml.YAMLError):  # anchors can tie a value to one that changes
            if yaml.safe_load(edited) == new:
                return edited
    return "".join(re.findall(r"^ *#.*\n", text, re.MULTILINE)) + _block(new)


def _edits(text: str, node: yaml.Node, old: Any, new: Any) -> Iterator[_Edit]:
    """Yield the edits in the order of the text."""
    if old == new:
        return
    start, stop, indent = node.start_mark.index, _end(text, node), " " * node.start_mark.column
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
        yield _Edit(start, stop, textwrap.indent(_block(new), indent).strip())
        return
    if added:
        next_line = text.index("\n", stop) + 1
        yield _Edit(next_line, next_line, textwrap.indent(_block(added), indent))


def _end(text: str, node: yaml.Node) -> int:
    """Find where a node's last value ends. Its own end mark lies beyond the comments that follow."""
    while _is_block(node):
        node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
    return max(node.start_mark.index, len(text[: node.end_mark.index].rstrip()))


def _is_block(node: yaml.Node) -> bool:
    return isinstance(node, yaml.CollectionNode) and not node.flow_style


def _block(value: Any) -> str:
    # Sorted keys would change the meaning: `datasets` takes a feature's type from its first key.
    return yaml.safe_dump(value, sort_keys=False)
