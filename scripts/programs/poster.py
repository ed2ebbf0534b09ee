"""Draws the demo's picture: a mosaic, instance masks, a large scene and some of its tiles."""

from itertools import islice

import numpy as np
import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont

import hfvision
from hfvision import transforms as T

HEIGHT, WIDTH = 400, 680  # of each of the four panels
MARGIN, CAPTION, GAP = 14, 36, 6
CANDIDATES = 24  # samples from which the clearest is shown
MOST_LABELS = 28  # more would hide the image
COLORS = [(255, 214, 64), (255, 128, 171), (128, 255, 170), (255, 160, 72), (190, 170, 255), (110, 220, 255)]


def draw_poster(stream: hfvision.Stream, scenes: hfvision.Stream) -> PIL.Image.Image:
    """Draw augmented samples of `stream` above the tiles of the largest among the first images of `scenes`."""
    samples = stream.shuffle(seed=0).repeat(CANDIDATES)
    panels = [_mosaic(samples), _masks(samples), *_tiles(scenes)]
    poster = PIL.Image.new("RGB", (2 * WIDTH + 3 * MARGIN, 2 * (HEIGHT + CAPTION + MARGIN)), "white")
    pen, font = PIL.ImageDraw.Draw(poster), PIL.ImageFont.load_default(20)
    for number, (title, detail, panel) in enumerate(panels):
        left = MARGIN + number % 2 * (WIDTH + MARGIN)
        top = CAPTION + number // 2 * (HEIGHT + CAPTION + MARGIN)
        pen.text((left, top - 10), title, "#111827", font, "ls", stroke_width=0.4)
        pen.text((left + font.getlength(title) + 12, top - 10), detail, "#4b5563", font, "ls")
        poster.paste(panel, (left, top))
    return poster


def _mosaic(samples: hfvision.Stream) -> tuple[str, str, PIL.Image.Image]:
    mosaics = samples.map(T.Mosaic((HEIGHT // 2, WIDTH // 2), center_range=(0.5, 0.5)))
    panel = _drawn(max(islice(mosaics, CANDIDATES), key=_clarity), font_size=11)
    pen = PIL.ImageDraw.Draw(panel)
    pen.line((WIDTH // 2, 0, WIDTH // 2, HEIGHT), "white", 2)
    pen.line((0, HEIGHT // 2, WIDTH, HEIGHT // 2), "white", 2)
    return "Mosaic", "Four images and their boxes make one sample", panel


def _masks(samples: hfvision.Stream) -> tuple[str, str, PIL.Image.Image]:
    augment = T.Compose([T.RandomHorizontalFlip(p=1), T.ColorJitter(0.1, 0.1, 0.1), T.Letterbox((HEIGHT, WIDTH))])
    item = max(islice(samples.map(augment), CANDIDATES), key=_clarity)
    title = "Instance masks" if item.target.masks is not None and item.target.masks.any() else "Boxes"
    return title, "They are flipped and resized with the image", _drawn(item, font_size=15, with_masks=True)


def _tiles(scenes: hfvision.Stream) -> list[tuple[str, str, PIL.Image.Image]]:
    items = list(islice(scenes, CANDIDATES))
    number = int(np.argmax([np.prod(item.size) for item in items]))
    scene = items[number]
    cell = (HEIGHT - GAP) // 2, (WIDTH - 2 * GAP) // 3
    side = max(max(scene.size) // 6, min(*scene.size, 224))
    size = side * cell[0] // cell[1], side
    tiles = list(scenes.select([number]).tile(size, overlap=0.2, min_area_ratio=0.01))
    chosen = sorted(_apart(sorted(tiles, key=_clarity, reverse=True), 6), key=lambda tile: tile.window)

    scale = min(HEIGHT / scene.size[0], WIDTH / scene.size[1])
    overview = _drawn(T.Resize([max(round(length * scale), 1) for length in scene.size])(scene), font_size=0, width=1)
    sheet = PIL.Image.new("RGB", (WIDTH, HEIGHT), "white")
    pen = PIL.ImageDraw.Draw(overview, "RGBA")
    for tile in tiles:
        pen.rectangle([edge * scale for edge in tile.window.xyxy], outline=(255, 255, 255, 50))
    for place, tile in enumerate(chosen):
        corners = [edge * scale for edge in tile.window.xyxy]
        pen.rectangle(corners, outline="white", width=2)
        _write_number(overview, corners[0], corners[3] - 19, place + 1)
        picture = _drawn(T.Letterbox(cell)(tile), font_size=12)
        _write_number(picture, 0, cell[0] - 19, place + 1)
        sheet.paste(picture, (place % 3 * (cell[1] + GAP), place // 3 * (cell[0] + GAP)))
    return [
        ("A scene", f"{scene.size[1]} x {scene.size[0]} pixels, cut into tiles as it is read", overview),
        ("Tiles", f"{len(chosen)} of its {len(tiles)}, each a sample with its own boxes", sheet),
    ]


def _clarity(item: hfvision.ImageWithBoxes) -> int:
    """Rank a sample for the picture: whole objects of many classes count for it, and those at its edge against it."""
    boxes, (height, width) = np.asarray(item.target.boxes), item.size
    if not len(boxes):
        return -20
    # A label needs room above its box.
    is_whole = (boxes[:, :2] > (2, height / 25)).all(axis=1) & (boxes[:, 2:] < (width - 2, height - 2)).all(axis=1)
    classes = len(set(np.asarray(item.target.labels)[is_whole].tolist()))
    return int(min(is_whole.sum(), 24) + 2 * classes - 6 * (~is_whole).sum())


def _apart(tiles: list, count: int) -> list:
    """The first `count` tiles that do not overlap each other."""
    chosen = []
    for tile in tiles:
        if all(tile.window.overlap(other.window).is_empty for other in chosen):
            chosen.append(tile)
    return chosen[:count]


def _drawn(item: hfvision.ImageWithBoxes, font_size: int, width: int = 2, with_masks: bool = False) -> PIL.Image.Image:
    colors = [COLORS[label % len(COLORS)] for label in item.target.labels.tolist()] or None
    font_size = font_size if len(item.target.labels) <= MOST_LABELS else 0
    image = item
    if with_masks and item.target.masks is not None:
        image = hfvision.draw_segmentation_masks(item, colors=colors, alpha=0.65)
    options = {"metainfo": item.metainfo, "colors": colors, "width": width, "font_size": font_size}
    return PIL.Image.fromarray(hfvision.draw_bounding_boxes(image, item.target, **options))


def _write_number(picture: PIL.Image.Image, left: float, top: float, number: int) -> None:
    pen = PIL.ImageDraw.Draw(picture)
    pen.rectangle((left, top, left + 17, top + 18), "white")
    pen.text((left + 9, top + 10), str(number), "black", PIL.ImageFont.load_default(15), "mm")
