"""The versions of the code that the bytes of a shard depend on."""

from functools import cache
from importlib.metadata import version
from pathlib import Path

import cv2
import xxhash

_LIBRARIES = ("datasets", "imagecodecs", "msgspec", "pillow", "pyarrow", "pycocotools", "tifffile")


@cache
def code_digest() -> str:
    """Hash every module of hfvision."""
    digest = xxhash.xxh3_128()
    for module in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(module.read_bytes())
    return digest.hexdigest()


def software_versions() -> dict[str, str]:
    return {"hfvision": code_digest(), "opencv": cv2.__version__} | {name: version(name) for name in _LIBRARIES}
