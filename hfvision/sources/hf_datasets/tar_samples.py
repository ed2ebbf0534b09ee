"""The samples of a WebDataset tar that others wrote, raw or decoded, as the values of columns."""

import io
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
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
_PICTURE, _NULL, _BINARY = Image(), Value("null"), Value("binary")
_SCALARS = {bool: Value("bool"), int: Value("int64"), float: Value("float64"), str: Value("string")}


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


def sample_features(samples: Iterable[Mapping[str, Any]], known: Features | None = None) -> Features:
    """Features that hold the values of all these samples, and whatever the `known` ones hold."""
    features = dict(known or {})
    for values in samples:
        for name, value in values.items():
            is_picture = name == _IMAGE or IMAGE_SUFFIX.search(name)
            features[name] = _PICTURE if is_picture else _wider(features.get(name), feature_of(value))
    return Features(features)


def feature_of(value: Any) -> Any:
    """An approximate feature type of a value, which is enough to find its column's role."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {name: feature_of(own) for name, own in value.items()}
    if isinstance(value, list | tuple):
        one = _NULL
        for own in value:
            one = _wider(one, feature_of(own))
        return List(one)
    return _NULL if value is None else _SCALARS.get(type(value), _BINARY)


def _wider(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {name: _wider(old.get(name), own) for name, own in new.items()}
    if isinstance(old, List) and isinstance(new, List):
        return List(_wider(old.feature, new.feature))
    kinds = getattr(old, "dtype", None), getattr(new, "dtype", None)
    is_wider = kinds in (("bool", "int64"), ("bool", "float64"), ("int64", "float64"))
    return new if old is None or kinds[0] == "null" or is_wider else old


def _decoded(name: str, value: Any, where: str) -> Any:
    """Decode a tar member. A member that may be unsafe to decode, such as a pickle, stays bytes."""
    suffix = name.rpartition(".")[2]
    if suffix in _TEXTS and isinstance(value, bytes | str):
        return _text(value, name, where)
    if not isinstance(value, bytes):
        return value
    if suffix in _NUMBERS:
        return _number_or_name(_text(value, name, where).strip())
    try:
        if suffix == "json":
            return json.loads(value)
        return np.load(io.BytesIO(value), allow_pickle=False) if suffix == "npy" else value
    except (ValueError, EOFError, RecursionError) as error:
        raise DataError(f"The {where} has the {name} member damaged: {error}. Correct it.") from None


def _text(value: bytes | str, name: str, where: str) -> str:
    """Decode text, without the byte-order mark and the final newline that editors add."""
    with suppress(UnicodeDecodeError):
        text = value.decode() if isinstance(value, bytes) else value
        if "\0" not in text:  # or it is UTF-16, which would pass as UTF-8
            return text.removeprefix("\ufeff").replace("\r\n", "\n").rstrip("\n")
    raise DataError(f"The {where} has a {name} member that is not UTF-8 text. Save it as UTF-8.")


def _number_or_name(text: str) -> float | str | None:
    for number in (int, float):
        with suppress(ValueError):
            return number(text) if re.fullmatch(r"[-+]?[\d.]+", text) else text or None
    return text
