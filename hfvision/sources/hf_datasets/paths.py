"""Names such as "json.label", which lead into a column. Through a list of dicts they give a list."""

from collections.abc import Mapping
from typing import Any

from datasets import List

JSON = "json"
"""The member of a tar's sample whose fields count as columns."""


def spread(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Features or values, with the fields of the JSON member in its place."""
    if not isinstance(columns.get(JSON), Mapping):
        return dict(columns)
    others = {name: own for name, own in columns.items() if name != JSON}
    return others | {f"{JSON}.{name}": own for name, own in columns[JSON].items()}


def feature_at(feature: Any, path: str) -> Any:
    """The feature at a dotted path, or None if there is none."""
    if hasattr(feature, "feature"):
        inner = feature_at(feature.feature, path)
        return None if inner is None else List(inner)
    if not isinstance(feature, Mapping):
        return None
    if path in feature:
        return feature[path]
    head, rest = _first_step(feature, path)
    return None if head is None else feature_at(feature[head], rest)


def value_at(value: Any, path: str) -> Any:
    """The value at a dotted path, or None if there is none."""
    if isinstance(value, list):
        return [value_at(own, path) for own in value]
    if not isinstance(value, Mapping):
        return None
    if path in value:
        return value[path]
    head, rest = _first_step(value, path)
    return None if head is None else value_at(value[head], rest)


def _first_step(columns: Mapping[str, Any], path: str) -> tuple[str | None, str]:
    """A name may have dots of its own, as "meta.json" has."""
    head = next((path[:end] for end, mark in enumerate(path) if mark == "." and path[:end] in columns), None)
    return head, path[len(head or "") + 1 :]
