"""A contact sheet: items with their annotations, each above its key."""

import textwrap
from collections.abc import Iterable
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont

from hfvision.draw.annotations import write_tag
from hfvision.draw.canvas import class_color, class_name, drawable_pixels, metainfo_of
from hfvision.draw.sheets import draw_grid, draw_item
from hfvision.errors import printable
from hfvision.items.item import Clip, ImageWithCaptions, Item
from hfvision.items.semantic import MaskTarget

_FONT_SIZE, _LINE_HEIGHT, _LETTER_WIDTH = 12, 16, 6.5
_LEGEND_LINES = 8


def contact_sheet(items: Iterable[Item[Any]], width: int) -> np.ndarray:
    """(H, W, 3) uint8, of cells that are `width` pixels wide. Larger pictures are shrunk."""
    return draw_grid([_cell(item, width) for item in items], padding=6)


def _cell(item: Item[Any], width: int) -> PIL.Image.Image:
    letters, key = int(width / _LETTER_WIDTH), printable(item.key)
    lines = [key if len(key) <= letters else f"{key[: letters // 2 - 2]}...{key[-letters // 2 + 2 :]}"]
    if isinstance(item, ImageWithCaptions):  # a caption is too long for a tag on the picture
        lines += textwrap.wrap(printable(item.target[0].strip()), letters, max_lines=3) if item.target else []
        pixels = drawable_pixels(item)
    else:
        pixels = draw_grid(item.frames) if isinstance(item, Clip) else draw_item(item)
    picture = PIL.Image.fromarray(pixels)
    picture.thumbnail((width, width))
    if isinstance(item.target, MaskTarget):
        _draw_legend(picture, item)
    cell = PIL.Image.new("RGB", (width, picture.height + len(lines) * _LINE_HEIGHT + 2), "white")
    cell.paste(picture)
    font = PIL.ImageFont.load_default(_FONT_SIZE)
    for number, line in enumerate(lines):
        PIL.ImageDraw.Draw(cell).text((0, picture.height + number * _LINE_HEIGHT + 1), line, "black", font)
    return cell


def _draw_legend(picture: PIL.Image.Image, item: Item[Any]) -> None:
    """The classes with the most pixels, in their colours."""
    metainfo, semantic = metainfo_of(item, None), item.target.semantic
    labels, counts = np.unique(semantic[semantic != item.target.ignore_index], return_counts=True)
    for number, label in enumerate(labels[np.argsort(-counts)][:_LEGEND_LINES].tolist()):
        name, color = printable(class_name(label, metainfo)), class_color(label, metainfo)
        write_tag(PIL.ImageDraw.Draw(picture), (0, (number + 1) * _LINE_HEIGHT), name, color, _FONT_SIZE)
