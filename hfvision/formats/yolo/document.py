"""A YAML file as lists, dicts and text."""

import re
from typing import Any

import yaml

from hfvision.errors import DataError
from hfvision.formats.files import limits
from hfvision.formats.files.file import File
from hfvision.formats.files.text import read_text

_PASTED_SPACE = re.compile("^[ \xa0]+|(?<=:)\xa0", re.MULTILINE)
_MAX_DEPTH = 100


class _Loader(yaml.BaseLoader):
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
        document = yaml.load(text, _Loader)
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
