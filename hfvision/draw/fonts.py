"""Chooses a font that has the letters of a text. Pillow's own has little beyond ASCII."""

import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

import PIL.ImageFont

# Of Linux, macOS and Windows. Pillow looks for them in the system's folders.
_SYSTEM_FONTS = ("DejaVuSans.ttf", "NotoSans-Regular.ttf", "NotoSansCJK-Regular.ttc", "Arial Unicode.ttf", "arial.ttf")
_NO_LETTER = "\U0010ffff"


def legible(text: str, size: int) -> tuple[str, Any]:
    """The text with a font for it. Where the system has none, accents are taken off and other letters escaped."""
    default = PIL.ImageFont.load_default(size)
    if text.isascii():
        return text, default
    text = unicodedata.normalize("NFC", text)
    for font in _system_fonts(size):
        if all(_has_letter(font, letter) for letter in set(text)):
            return text, font
    bare = "".join(letter for letter in unicodedata.normalize("NFKD", text) if not unicodedata.combining(letter))
    return bare.encode("ascii", "backslashreplace").decode(), default


def _system_fonts(size: int) -> Iterator[Any]:
    return filter(None, (_system_font(name, size) for name in _SYSTEM_FONTS))


@lru_cache(256)
def _system_font(name: str, size: int) -> Any:
    with suppress(OSError):
        return PIL.ImageFont.truetype(name, size)
    return None


def _has_letter(font: Any, letter: str) -> bool:
    return bytes(font.getmask(letter)) != bytes(font.getmask(_NO_LETTER))
