"""The samples of a WebDataset tar that others wrote, raw or decoded, as the values of columns."""

import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from datasets import Features, Image, List, Value

from hfvision.errors import DataError
from hfvision.sources.hf_datasets.layout import Layout
from hfvision.sources.hf_datasets.roles import IMAGE_SUFFIX

_IMAGE = "image"
_NUMBERS = ("cls", "cls2", "class", "count", "index", "inx", "id")  # as for webdataset's decoder
_TEXTS = ("txt", "text", "transcript")
_SCALARS = {bool: "bool", int: "int64", float: "float64", str: "string", bytes: "binary"}


class TarSamples:
    """The member that is the image becomes the column "image", since its suffix may change from sample to sample.

    Attributes:
        layout: The user's, for those columns.
    """

    def __init__(self, layout: Layout) -> None:
        stated = dict(layout.columns or {})
        self._images = str(stated.pop(_IMAGE)).split(";") if _IMAGE in stated else []
        self._others, self.layout = set(stated.values()), replace(layout, columns=stated)

    def image_member(self, members: Mapping[str, Any], where: str) -> str:
        pictures = [name for name in members if IMAGE_SUFFIX.search(name) and name not in self._others]
        usual = [name for name in pictures if IMAGE_SUFFIX.sub("", name) in ("", "image", "img")]
        found = [name for name in self._images if name in members][:1] if self._images else usual or pictures
        if len(found) == 1:
            return found[0]
        listed = ", ".join(name for name in members if not name.startswith("__"))
        if found:
            example = f"columns={{'image': {found[0]!r}}}, or {{'image': {found[0]!r}, 'mask': {found[1]!r}}}"
            raise DataError(f"The {where} has the members {listed}, and so several images. Choose, as in {example}.")
        raise DataError(
            f"The {where} has the members {listed}, and no {' or '.join(self._images) or 'image'}. The members of a "
            "sample must follow one another in the tar, as after `tar --sort=name`."
        )

    def values(self, members: Mapping[str, Any], where: str) -> dict[str, Any]:
        image = self.image_member(members, where)
        values = {name: _decoded(name, value, where) for name, value in members.items() if name != image}
        return values | {_IMAGE: members[image]}


def sample_features(samples: Sequence[Mapping[str, Any]]) -> Features:
    """Of the values of some samples."""
    features: dict[str, Any] = {}
    for values in samples:
        for name, value in values.items():
            is_picture = name == _IMAGE or IMAGE_SUFFIX.search(name)
            features[name] = Image() if is_picture else _wider(features.get(name), feature_of(value))
    return Features(features)


def feature_of(value: Any) -> Any:
    """Near enough to tell a column's role."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {name: feature_of(own) for name, own in value.items()}
    if isinstance(value, list | tuple):
        one = Value("null")
        for own in value:
            one = _wider(one, feature_of(own))
        return List(one)
    return Value("null" if value is None else _SCALARS.get(type(value), "binary"))


def _wider(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {name: _wider(old.get(name), own) for name, own in new.items()}
    if isinstance(old, List) and isinstance(new, List):
        return List(_wider(old.feature, new.feature))
    kinds = getattr(old, "dtype", None), getattr(new, "dtype", None)
    return new if old is None or kinds[0] == "null" or kinds == ("int64", "float64") else old


def _decoded(name: str, value: Any, where: str) -> Any:
    """What is not known to be harmless, such as a pickle, stays bytes."""
    if not isinstance(value, bytes):
        return value
    suffix = name.rpartition(".")[2]
    try:
        if suffix == "json":
            return json.loads(value)
        if suffix == "npy":
            return np.load(io.BytesIO(value), allow_pickle=False)
        if suffix in _NUMBERS:
            return int(value.decode("utf-8-sig"))
        return value.decode("utf-8-sig") if suffix in _TEXTS else value
    except (ValueError, EOFError, RecursionError) as error:
        what = f"{value!r:.40}, which is no whole number" if suffix in _NUMBERS else f"member damaged: {error}"
        raise DataError(f"The {where} has the {name} {what}. Correct it.") from None
