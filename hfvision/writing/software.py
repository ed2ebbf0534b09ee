"""The code that the bytes of a shard depend on."""

import socket
from collections.abc import Mapping
from importlib.metadata import version

import cv2

from hfvision.errors import DataError
from hfvision.formats.registry.source import code_digest

_LIBRARIES = ("datasets", "imagecodecs", "msgspec", "pillow", "pyarrow", "pycocotools", "tifffile")


def software() -> dict[str, str]:
    return {"hfvision": code_digest(), "opencv": cv2.__version__} | {name: version(name) for name in _LIBRARIES}


def this_node() -> str:
    return f"The Ray node {socket.gethostname()}"


def check_software(drivers: Mapping[str, str]) -> None:
    if other := sorted(name for name, _ in drivers.items() - software().items()):
        raise DataError(f"{this_node()} has another version of {', '.join(other)}. Install the same on every node.")
