"""An item with all that it carries, and several side by side: in a grid, or on a contact sheet with their keys."""

import io
import math
import textwrap
from collections.abc import Iterable
from typing import Any, Protocol, runtime_checkable

import numpy as np
import PIL.Image
import PIL.ImageDraw

from hfvision.data.item import Clip, ClipWithTargets, ImageWithCaptions, Item
from hfvision.data.metainfo import Metainfo, distinct_color
from hfvision.data.targets import MaskTarget, objects_of
from hfvision.draw.annotations import (
    Colors,
    Drawable,
    choose_font,
    class_color,
    class_name,
    draw_bounding_boxes,
    draw_keypoints,
    draw_segmentation_masks,
    drawable_pixels,
    line_width,
    metainfo_of,
    stretch_contrast,
    write_tag,
)
from hfvision.errors import printable
from hfvision.targets.clips import Clips
from hfvision.targets.registry import KINDS, find_kind
from hfvision.utils import to_numpy

_SMALLEST_SIDE = 128
_LARGEST_PREVIEW = 1024
_FONT_SIZE = 12
_LINE_HEIGHT = 16
_LETTER_WIDTH = 6.5
_LEGEND_LINES = 8


@runtime_checkable
class BatchLike(Protocol):
    """The members by which a `Batch` is told from a list of pictures."""

    sizes: Any
    targets: Any


def draw_item(item: Item[Any]) -> np.ndarray:
    """Draw an item with all its annotations, using its own class names and colours.

    Masks, boxes and keypoints are drawn on the image. A label or the first caption is written on it, and an image that
    is too small for the text is enlarged. A clip is a strip of its frames, with one colour for each track.

    Args:
        item: An item of any class.

    Returns:
        A new (H, W, 3) uint8 array.
    """
    if not isinstance(item, Item):
        raise TypeError(f"draw_item takes an item, not a {type(item).__name__}.")
    if isinstance(item, Clip):
        return draw_grid(_draw_frames(item), columns=min(len(item.frames), 10))
    kind = find_kind(item)
    fields = kind.drawn(item.target) if kind else {}
    return _draw_fields(item, fields, metainfo_of(item))


def _draw_frames(clip: Clip) -> list[np.ndarray]:
    if not isinstance(kind := find_kind(clip), Clips):
        return list(clip.frames)
    pictures = []
    for frame in kind.frame_items(clip):
        objects = objects_of(frame.target)
        if objects is None or "track_id" not in objects.extras:
            pictures.append(draw_item(frame))
            continue
        colors = [distinct_color(track) for track in objects.extras["track_id"].tolist()]
        fields = kind.frame_kind(clip.target).drawn(frame.target)
        pictures.append(_draw_fields(frame, fields, metainfo_of(clip), colors))
    return pictures


def _draw_fields(image: Any, fields: dict[str, Any], metainfo: Metainfo, colors: Colors = None) -> np.ndarray:
    """Draw the fields that `TargetKind.drawn` gives."""
    pixels = drawable_pixels(image)
    if "masks" in fields or "semantic" in fields:
        mask_colors = colors if "masks" in fields else None
        pixels = draw_segmentation_masks(pixels, fields, metainfo=metainfo, colors=mask_colors)
    if "boxes" in fields:
        pixels = draw_bounding_boxes(pixels, fields, metainfo=metainfo, colors=colors)
    if "keypoints" in fields:
        pixels = draw_keypoints(pixels, fields, metainfo=metainfo)
    text = fields.get("text")
    if isinstance(text, list):
        text = ", ".join(class_name(label, metainfo) for label in text) or None
    if not isinstance(text, int | str):  # an array of that name is a field of the objects
        return pixels
    factor = math.ceil(_SMALLEST_SIDE / max(pixels.shape[:2]))
    picture = PIL.Image.fromarray(pixels.repeat(factor, axis=0).repeat(factor, axis=1))
    write_tag(PIL.ImageDraw.Draw(picture), (0, 0), class_name(text, metainfo), (0, 0, 0), 9 + 3 * line_width(pixels))
    return np.array(picture)


def draw_grid(
    images: "Iterable[Drawable] | BatchLike",
    columns: int | None = None,
    *,
    metainfo: Metainfo | None = None,
    padding: int = 2,
    fill: int = 255,
) -> np.ndarray:
    """Draw several images side by side. Every cell is as large as the largest image.

    Args:
        images: Items, which are drawn with their annotations; plain images; or a `Batch` that is not normalised.
        columns: The number of columns. The default makes the grid about square.
        metainfo: Gives the class names and colours for a batch.
        padding: The gap around each cell, in pixels.
        fill: The grey level of the gaps, from 0 to 255.

    Returns:
        A new (H, W, 3) uint8 array.
    """
    if isinstance(images, BatchLike):
        metainfo = metainfo_of(None, metainfo)
        pictures = [_draw_batch_sample(images, number, metainfo) for number in range(len(images.sizes))]
    else:
        pictures = [draw_item(image) if isinstance(image, Item) else drawable_pixels(image) for image in images]
    if not pictures or (columns is not None and columns < 1):
        raise ValueError("A grid needs at least one picture and one column.")
    columns = columns or math.ceil(math.sqrt(len(pictures)))
    height, width = (max(picture.shape[axis] for picture in pictures) + padding for axis in (0, 1))
    rows = math.ceil(len(pictures) / columns)
    sheet = np.full((rows * height + padding, columns * width + padding, 3), fill, np.uint8)
    for number, picture in enumerate(pictures):
        top = padding + number // columns * height
        left = padding + number % columns * width
        sheet[top : top + picture.shape[0], left : left + picture.shape[1]] = picture
    return sheet


def _draw_batch_sample(batch: Any, number: int, metainfo: Metainfo) -> np.ndarray:
    height, width = batch.sizes[number].tolist()
    image = batch.images[number][..., :height, :width]
    fields = dict(batch.targets[number])
    if image.ndim == 4:
        return draw_grid(image, columns=min(len(image), 10))
    if len(image) not in (1, 3):
        image = stretch_contrast(np.moveaxis(to_numpy(image), 0, 2), None)
    if batch.semantic is not None:
        fields["semantic"] = batch.semantic[number]
    fields |= {name: fields[name][..., :height, :width] for name in ("masks", "semantic") if name in fields}
    if batch.captions:
        fields |= KINDS["captioning"].drawn(batch.captions[number])
    elif batch.labels is not None:
        fields |= _drawn_labels(to_numpy(batch.labels[number]), metainfo)
    return _draw_fields(image, fields, metainfo)


def _drawn_labels(labels: np.ndarray, metainfo: Metainfo) -> dict[str, Any]:
    """Return what to draw for one sample of `batch.labels`: a class, a share of each class, or any values."""
    if labels.dtype.kind != "f":
        return {} if labels < 0 else {"text": int(labels)}
    are_shares = metainfo.task != "regression" and labels.shape == (len(metainfo.classes),)
    return KINDS["soft_labels" if are_shares else "regression"].drawn(labels)


def _preview_png(item: Item[Any]) -> bytes:
    picture = PIL.Image.fromarray(draw_item(item))
    file = io.BytesIO()
    picture.thumbnail((_LARGEST_PREVIEW, _LARGEST_PREVIEW))
    picture.save(file, "PNG")
    return file.getvalue()


Item._repr_png_ = _preview_png


def contact_sheet(items: Iterable[Item[Any]], width: int) -> np.ndarray:
    """Draw items with their keys in cells `width` pixels wide, as (H, W, 3) uint8. Larger pictures are shrunk."""
    cells = [_draw_cell(item, width * (len(item.target) if isinstance(item, ClipWithTargets) else 1)) for item in items]
    return draw_grid(cells, 1 if cells and cells[0].width > width else None, padding=6)


def _draw_cell(item: Item[Any], width: int) -> PIL.Image.Image:
    letters = int(width / _LETTER_WIDTH)
    key = printable(item.key)
    lines = [key if len(key) <= letters else f"{key[: letters // 2 - 2]}...{key[-letters // 2 + 2 :]}"]
    if isinstance(item, ImageWithCaptions):  # a caption is too long for a tag on the picture
        lines += textwrap.wrap(printable(item.target[0].strip()), letters, max_lines=3) if item.target else []
        pixels = drawable_pixels(item)
    else:
        pixels = draw_grid(item.frames) if type(item) is Clip else draw_item(item)
    picture = PIL.Image.fromarray(pixels)
    picture.thumbnail((width, width))
    if isinstance(item.target, MaskTarget):
        _draw_legend(picture, item)
    cell = PIL.Image.new("RGB", (width, picture.height + len(lines) * _LINE_HEIGHT + 2), "white")
    cell.paste(picture)
    for number, line in enumerate(lines):
        shown, font = choose_font(line, _FONT_SIZE)
        PIL.ImageDraw.Draw(cell).text((0, picture.height + number * _LINE_HEIGHT + 1), shown, "black", font)
    return cell


def _draw_legend(picture: PIL.Image.Image, item: Item[Any]) -> None:
    """Name the classes with the most pixels, in their colours."""
    metainfo = metainfo_of(item)
    semantic = item.target.semantic
    labels, counts = np.unique(semantic[semantic != item.target.ignore_index], return_counts=True)
    for number, label in enumerate(labels[np.argsort(-counts)][:_LEGEND_LINES].tolist()):
        name = printable(class_name(label, metainfo))
        color = class_color(label, metainfo)
        write_tag(PIL.ImageDraw.Draw(picture), (0, (number + 1) * _LINE_HEIGHT), name, color, _FONT_SIZE)
