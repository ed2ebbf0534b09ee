"""Draws boxes, masks and keypoints, with their names, on an item or an image."""

import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeAlias

import cv2
import numpy as np
import PIL.Image
import PIL.ImageColor
import PIL.ImageDraw
import PIL.ImageFont

from hfvision.codecs.decode import upright_pixels
from hfvision.data import rotated_boxes
from hfvision.data.item import Clip, Item
from hfvision.data.metainfo import Color, Metainfo, distinct_color
from hfvision.data.targets import MaskTarget, Objects
from hfvision.errors import warn
from hfvision.ops import Values, as_boxes
from hfvision.targets.registry import geometric_kind
from hfvision.utils import Array, is_tensor, to_numpy

# Pillow's default font has little beyond ASCII. It finds these in the folders of Linux, macOS and Windows.
_SYSTEM_FONTS = ("DejaVuSans.ttf", "NotoSans-Regular.ttf", "NotoSansCJK-Regular.ttc", "Arial Unicode.ttf", "arial.ttf")
_NO_LETTER = "\U0010ffff"

Colors = str | Color | Sequence[str | Color] | None
Drawable: TypeAlias = "Item[Any] | Array | PIL.Image.Image"
Annotations: TypeAlias = "Values | Objects | MaskTarget | Mapping[str, Any]"


@lru_cache(256)
def choose_font(text: str, size: int) -> tuple[str, Any]:
    """Return the text with a font that has its letters. Without one, accents are dropped and other letters escaped."""
    default = PIL.ImageFont.load_default(size)
    if text.isascii():
        return text, default
    text = unicodedata.normalize("NFC", text)
    for font in filter(None, (_system_font(name, size) for name in _SYSTEM_FONTS)):
        if all(_has_letter(font, letter) for letter in set(text)):
            return text, font
    bare = "".join(letter for letter in unicodedata.normalize("NFKD", text) if not unicodedata.combining(letter))
    return bare.encode("ascii", "backslashreplace").decode(), default


@lru_cache(256)
def _system_font(name: str, size: int) -> Any:
    with suppress(OSError):
        return PIL.ImageFont.truetype(name, size)
    return None


def _has_letter(font: Any, letter: str) -> bool:
    return bytes(font.getmask(letter)) != bytes(font.getmask(_NO_LETTER))


def drawable_pixels(image: Any) -> np.ndarray:
    """Copy an item, an (H, W, C) array, a (C, H, W) tensor or a Pillow image to (H, W, 3) uint8.

    Native pixels are stretched.
    """
    if isinstance(image, PIL.Image.Image):
        return upright_pixels(image)
    if isinstance(image, Clip) or not (isinstance(image, Item | np.ndarray) or is_tensor(image)):
        raise TypeError(f"There is no drawing on a {type(image).__name__}. Give an item with one image, or an image.")
    pixels = image.image if isinstance(image, Item) else to_numpy(image)
    pixels = np.moveaxis(pixels, 0, 2) if is_tensor(image) and pixels.ndim == 3 else np.atleast_3d(pixels)
    is_native = isinstance(image, Item) and image.lazy_image.kind == "bands"
    if is_native or (pixels.dtype in (np.uint16, np.int16) and pixels.ndim == 3):
        pixels = stretch_contrast(pixels, image.nodata if isinstance(image, Item) else None)
    elif pixels.dtype.kind == "f" and 0 <= pixels.min() <= pixels.max() <= 1:
        pixels = np.rint(pixels * 255).astype(np.uint8)
    if pixels.dtype != np.uint8 or pixels.shape[2:] not in ((1,), (3,)):
        raise ValueError(
            f"An image to draw on has 1 or 3 channels of uint8, or of floats from 0 to 1, not {pixels.dtype} "
            f"{pixels.shape}. Use it as it was before normalising, or draw its item."
        )
    return np.array(np.broadcast_to(pixels, (*pixels.shape[:2], 3)), order="C")


def stretch_contrast(pixels: np.ndarray, nodata: float | None) -> np.ndarray:
    """Scale the first three bands, or else the first, to uint8, each from its 2nd to its 98th percentile."""
    values = pixels[..., : 3 if pixels.shape[2] >= 3 else 1].astype(np.float32)
    is_valid = np.isfinite(values) & (values != nodata)
    for band, valid in zip(np.moveaxis(values, 2, 0), np.moveaxis(is_valid, 2, 0), strict=True):
        low, high = np.percentile(band[valid], (2, 98)) if valid.any() else (0, 1)
        band[valid] = (band[valid] - low) / (high - low or 1)
    return np.rint(np.where(is_valid, values.clip(0, 1), 0) * 255).astype(np.uint8)


def _fields_to_draw(image: Any, given: Any, name: str) -> dict[str, Any]:
    """Collect the arrays to draw from `given`, which is a dict, a target or the field `name`, or from the item."""
    source = image.target if given is None and isinstance(image, Item) else given
    if isinstance(source, Mapping):
        fields = {key: _array(key, value) for key, value in source.items() if value is not None}
    elif kind := geometric_kind(source):
        fields = kind.drawn(source, with_masks=name == "masks")
    else:
        fields = {} if given is None else {name: _array(name, given)}
    if name not in fields and not (name == "masks" and "semantic" in fields):
        raise TypeError(f"This {type(image if given is None else given).__name__} has no {name} to draw.")
    return fields


def _array(name: str, value: Any) -> np.ndarray:
    return to_numpy(as_boxes(value) if name == "boxes" else value)


def metainfo_of(image: Any, given: Metainfo | None = None) -> Metainfo:
    if not isinstance(given, Metainfo | None):
        raise TypeError(
            f"metainfo is a stream's, not a {type(given).__name__}. For names, give Metainfo(classes=tuple(names))."
        )
    return given or (image.metainfo if isinstance(image, Item) else None) or Metainfo()


def class_name(label: int | str, metainfo: Metainfo) -> str:
    return metainfo.classes[label] if isinstance(label, int) and 0 <= label < len(metainfo.classes) else str(label)


def class_color(label: int, metainfo: Metainfo) -> Color:
    return metainfo.palette[label] if 0 <= label < len(metainfo.palette) else distinct_color(label)


def _choose_colors(colors: Colors, defaults: list[Color]) -> list[Color]:
    """Return a colour for each default: from one for all, one for each, or the defaults. CSS names work too."""
    if colors is None:
        return defaults
    is_rgb = len(colors) == 3 and np.ndim(colors[0]) == 0 and not isinstance(colors[0], str)
    given: Any = [colors] * len(defaults) if is_rgb or isinstance(colors, str) else colors
    if len(given) < len(defaults):
        raise ValueError(f"There are {len(defaults)} things to draw, but {len(given)} colors.")
    levels = (PIL.ImageColor.getrgb(color) if isinstance(color, str) else color for color in given[: len(defaults)])
    return [(int(red), int(green), int(blue)) for red, green, blue, *_ in levels]


def line_width(pixels: np.ndarray) -> int:
    return max(round(max(pixels.shape[:2]) / 400), 1)


def draw_bounding_boxes(
    image: Drawable,
    boxes: "Annotations | None" = None,
    labels: "Values | None" = None,
    scores: "Values | None" = None,
    *,
    metainfo: Metainfo | None = None,
    colors: Colors = None,
    width: int | None = None,
    fill: bool = False,
    font_size: int | None = None,
    min_score: float | None = None,
    first_label: int = 0,
) -> np.ndarray:
    """Draw upright or rotated boxes, with their class names and scores.

    A name that would hide most of a small object goes below its box, or is left out.

    Args:
        image: An item, an (H, W, C) array, a (C, H, W) tensor or a Pillow image. Floats run from 0 to 1.
        boxes: (N, 4) xyxy or (N, 5) xyxyr boxes, a target, or a model's dict with `boxes` and optionally `labels` and
            `scores`. The default is the item's own target.
        labels: (N,) classes or texts. They replace those in `boxes`.
        scores: (N,) confidences. They replace those in `boxes`.
        metainfo: Gives the class names and colours. The default is the item's own.
        colors: One colour, or one for each box. A colour is (red, green, blue) from 0 to 255, or a CSS name.
        width: The line width in pixels. The default grows with the image.
        fill: Whether to tint the inside of each box.
        font_size: The text size in pixels, or 0 for no text. The default grows with the line width. Letters beyond
            ASCII need a system font such as DejaVu or Noto, or else they lose their accents or are escaped.
        min_score: Boxes that score less are not drawn.
        first_label: The label of the first class. Give 1 for the output of torchvision's detectors.

    Returns:
        A new (H, W, 3) uint8 array.

    Example:
        ```python
        blank = np.zeros((100, 200, 3), np.uint8)
        picture = hfvision.draw_bounding_boxes(blank, [[20, 30, 90, 80]], labels=["cat"], colors="orange")
        ```
    """
    pixels = drawable_pixels(image)
    fields = _fields_to_draw(image, boxes, "boxes")
    metainfo = metainfo_of(image, metainfo)
    values = fields["boxes"]
    labels = fields.get("labels") if labels is None else to_numpy(labels)
    scores = fields.get("scores") if scores is None else to_numpy(scores)
    if values.shape[1:] not in ((4,), (5,)) or any(v is not None and len(v) != len(values) for v in (labels, scores)):
        raise ValueError(f"Boxes are (N, 4) or (N, 5), with N labels and scores if any. These are {values.shape}.")
    classes: list[Any] = [None] * len(values) if labels is None else labels.tolist()
    if metainfo.classes:
        classes = _count_from_zero(classes, first_label, len(metainfo.classes))
    defaults = [class_color(c if isinstance(c, int) else classes.index(c), metainfo) for c in classes]
    shown = [i for i in range(len(values)) if scores is None or min_score is None or scores[i] >= min_score]
    picture = PIL.Image.fromarray(pixels)
    inks = _choose_colors(colors, defaults)
    width = width or line_width(pixels)
    pen = PIL.ImageDraw.Draw(picture, "RGBA")
    corners = rotated_boxes.to_corners(rotated_boxes.as_rotated(values))
    for i in shown:
        # Half a pixel inwards, to the centres of the box's outermost pixels.
        ring = corners[i] + np.sign(corners[i].mean(axis=0) - corners[i]) / 2 - 0.5
        pen.polygon(np.rint(ring).ravel().tolist(), (*inks[i], 70) if fill else None, inks[i], width)
    bounds = np.hstack((corners.min(axis=1), corners.max(axis=1)))
    for i in shown if font_size != 0 else ():
        words = [] if classes[i] is None else [class_name(classes[i], metainfo)]
        if text := " ".join(words + ([] if scores is None else [f"{scores[i]:.2f}"])):
            top_corner = min(corners[i].tolist(), key=lambda corner: (round(corner[1]), corner[0]))
            size = font_size or 8 + 3 * width
            for corner in (top_corner, (top_corner[0], bounds[i, 3] + size + 2)):
                if not _hides_a_box(_tag_box(pen, corner, text, size), bounds[shown]):
                    write_tag(pen, corner, text, inks[i], size)
                    break
    return np.array(picture)


def _count_from_zero(labels: list[Any], first: int, class_count: int) -> list[Any]:
    """Lower the labels by `first`. One that is then no class becomes a text, with a warning."""
    stray = [label for label in labels if isinstance(label, int) and not 0 <= label - first < class_count]
    if stray:
        hint = " The other names may be wrong too: for torchvision's detectors, give first_label=1."
        advice = hint if first == 0 else ""
        warn(f"The label {stray[0]} is not among the classes, {first} to {first + class_count - 1}.{advice}")
    labels = [str(label) if label in stray else label for label in labels]
    return [label - first if isinstance(label, int) else label for label in labels]


def _hides_a_box(tag: np.ndarray, boxes: np.ndarray) -> bool:
    covered = (np.minimum(boxes[:, 2:], tag[2:]) - np.maximum(boxes[:, :2], tag[:2])).clip(0).prod(axis=1)
    return bool((2 * covered > (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)).any())


def _tag_box(pen: PIL.ImageDraw.ImageDraw, corner: Sequence[float], text: str, font_size: int) -> np.ndarray:
    """Return the xyxy place of a tag above `corner`, moved as far as it must be to stay in the picture."""
    text, font = choose_font(" ".join(text.split()), font_size)
    width = font.getlength(text) + 3
    height = font_size + 2
    x = max(min(corner[0], pen.im.size[0] - width), 0)
    y = max(corner[1] - height, 0)
    return np.array((x, y, x + width, y + height))


def write_tag(pen: PIL.ImageDraw.ImageDraw, corner: Sequence[float], text: str, color: Color, font_size: int) -> None:
    """Write text on a coloured tag above `corner`."""
    x, y, right, bottom = _tag_box(pen, corner, text, font_size).tolist()
    text, font = choose_font(" ".join(text.split()), font_size)
    pen.rectangle((x, y, right, bottom - 1), color)
    pen.text((x + 2, y), text, "black" if np.dot(color, (0.3, 0.59, 0.11)) > 130 else "white", font)


def draw_segmentation_masks(
    image: Drawable,
    masks: "Annotations | None" = None,
    *,
    metainfo: Metainfo | None = None,
    colors: Colors = None,
    alpha: float = 0.5,
) -> np.ndarray:
    """Draw masks. A semantic mask gets the colours of its classes, and each instance gets a colour of its own.

    Args:
        image: An item, an (H, W, C) array, a (C, H, W) tensor or a Pillow image. Floats run from 0 to 1.
        masks: (H, W) labels; (C, h, w) float logits, which are resized to the image; (N, H, W) instance masks of 0 and
            1; Mask R-CNN's (N, 1, H, W) probabilities; a target; or a dict with `semantic` or `masks`. The default is
            the item's own target.
        metainfo: Gives the class colours and the ignore index. The default is the item's own.
        colors: One colour, or one for each instance. Without instances, there is one for each class.
        alpha: The opacity of the colours, from 0 to 1.

    Returns:
        A new (H, W, 3) uint8 array.
    """
    pixels = drawable_pixels(image)
    fields = _fields_to_draw(image, masks, "masks")
    metainfo = metainfo_of(image, metainfo)
    semantic = fields.get("semantic")
    instances = fields.get("masks")
    if instances is not None and len(fields) == 1 and _is_semantic(instances):
        semantic = instances
        instances = None
    painted = pixels.copy()
    if semantic is not None:
        labels = _check_mask_size(_semantic_labels(semantic, pixels.shape[:2]), pixels)
        present = [label for label in np.unique(labels).tolist() if label != metainfo.ignore_index and label >= 0]
        palette = [class_color(label, metainfo) for label in range(max(present, default=-1) + 1)]
        palette = palette if instances is not None else _choose_colors(colors, palette)
        for label in present:
            painted[labels == label] = palette[label]
    if instances is not None:
        planes = _check_mask_size((instances[:, 0] if instances.ndim == 4 else instances) > 0.5, pixels)
        inks = _choose_colors(colors, [distinct_color(number) for number in range(len(planes))])
        for plane, ink in zip(planes, inks, strict=True):
            painted[plane] = ink
    return cv2.addWeighted(painted, alpha, pixels, 1 - alpha, 0)


def _is_semantic(masks: np.ndarray) -> bool:
    """Guess whether a bare array holds a semantic mask or instances."""
    if masks.ndim == 4:
        return len(masks) == 1 and masks.shape[1] > 1
    return masks.ndim == 2 or (masks.dtype.kind == "f" and not np.isin(masks, (0, 1)).all())


def _semantic_labels(semantic: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Convert a mask or logits to labels. A single plane is the foreground's, and leaves the background undrawn."""
    if semantic.dtype.kind == "b":
        return np.where(semantic, 1, -1)
    if semantic.dtype.kind != "f":
        return semantic
    planes = semantic.reshape(-1, *semantic.shape[-2:]).astype(np.float32)
    logits = np.stack([cv2.resize(plane, (size[1], size[0])) for plane in planes])
    threshold = 0.5 if logits.min() >= 0 and logits.max() <= 1 else 0
    return logits.argmax(axis=0) if len(logits) > 1 else np.where(logits[0] > threshold, 1, -1)


def _check_mask_size(planes: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    if planes.shape[-2:] != pixels.shape[:2]:
        raise ValueError(f"The masks have shape {planes.shape}, but the image has (height, width) {pixels.shape[:2]}.")
    return planes


def draw_keypoints(
    image: Drawable,
    keypoints: "Annotations | None" = None,
    *,
    metainfo: Metainfo | None = None,
    connectivity: Sequence[Sequence[int]] | None = None,
    colors: Colors = None,
    radius: int | None = None,
    width: int | None = None,
) -> np.ndarray:
    """Draw keypoints and the skeleton that joins them.

    Args:
        image: An item, an (H, W, C) array, a (C, H, W) tensor or a Pillow image. Floats run from 0 to 1.
        keypoints: (N, K, 2) x and y, (N, K, 3) with visibility, a target, or a dict with `keypoints`. Points of
            visibility 0 are not drawn. The default is the item's own target.
        metainfo: Gives the skeleton. The default is the item's own.
        connectivity: The pairs of keypoints to join, counted from 0. They replace the skeleton.
        colors: One colour, or one for each of the K keypoints.
        radius: The radius of a point in pixels. The default grows with the line width.
        width: The line width in pixels. The default grows with the image.

    Returns:
        A new (H, W, 3) uint8 array.
    """
    pixels = drawable_pixels(image)
    points = _fields_to_draw(image, keypoints, "keypoints")["keypoints"]
    if points.ndim != 3 or points.shape[2] not in (2, 3):
        raise ValueError(f"Keypoints are (N, K, 2) or (N, K, 3), not {points.shape}.")
    bones = metainfo_of(image, metainfo).skeleton if connectivity is None else connectivity
    inks = _choose_colors(colors, [distinct_color(slot) for slot in range(points.shape[1])])
    width = width or line_width(pixels)
    for pose in points:
        places = {k: tuple(np.rint(p[:2]).astype(int).tolist()) for k, p in enumerate(pose) if len(p) == 2 or p[2] > 0}
        for start, end in bones:
            if start in places and end in places:
                cv2.line(pixels, places[start], places[end], (255, 255, 255), width, cv2.LINE_AA)
        for slot, place in places.items():
            cv2.circle(pixels, place, radius or width + 2, inks[slot], cv2.FILLED, cv2.LINE_AA)
    return pixels
