"""Runs a model over a large image, in batches of tiles."""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import torch

from hfvision.codecs.tiled_codec import write_by_windows
from hfvision.data.file_raster import FileRaster, is_tiff_name, link_to
from hfvision.data.item import ImageWithLabel, Item
from hfvision.data.raster import Raster, missing_values
from hfvision.data.targets import Objects
from hfvision.errors import at_least, guess, one_of, warn
from hfvision.loader.collate import collate
from hfvision.loader.device import Normalization, Normalize
from hfvision.metrics.model_adapters import USUAL_MIN_SCORE, Model, adapt_model, counts_from_one
from hfvision.streams.constructors import stream
from hfvision.streams.retarget import FIRST_LABEL
from hfvision.tiling.merge import as_objects
from hfvision.tiling.rules import Tiling, decode_once, item_at_level, slice_item
from hfvision.tiling.sahi_split import prepare_sahi_split
from hfvision.tiling.stitch import Blend, Stitcher
from hfvision.transforms.crop_pad import Letterbox
from hfvision.utils import to_numpy
from hfvision.window import Size, Window

Evaluate = Callable[[torch.Tensor, torch.Tensor | None], Any]
"""Runs a model on images. The second argument is true where they hold no data, which the model gets as 0."""

_MERGE_OPTIONS = ("method", "metric", "threshold", "class_agnostic")


@contextmanager
def evaluation_mode(
    model: Model,
    device: torch.device | str | None,
    normalize: Normalize | None,
    native: bool,
    call: Model | None = None,
) -> Iterator[Evaluate]:
    """Yield a function that normalises images, and runs the model in evaluation mode and without gradients.

    `call` runs the model, if it is not simply called.
    """
    modules = list(model.modules()) if isinstance(model, torch.nn.Module) else []
    if device is None:
        device = next((parameter.device for module in modules for parameter in module.parameters()), "cpu")
    normalization = Normalization(normalize or (0, 1), native)

    def evaluate(images: torch.Tensor, missing: torch.Tensor | None) -> Any:
        values = normalization(images.to(device))
        return (call or model)(values if missing is None else values.masked_fill_(missing.to(device), 0))

    modes = [module.training for module in modules]
    if modules:
        modules[0].eval()
    try:
        with torch.no_grad():
            yield evaluate
    finally:
        for module, training in zip(modules, modes, strict=True):
            module.training = training


def predict_tiled(
    model: Model,
    image: Item[Any] | np.ndarray | torch.Tensor | PIL.Image.Image | bytes | str | os.PathLike[str],
    size: int | Sequence[int] | str | None = (512, 512),
    overlap: float | Sequence[float] = 0.2,
    *,
    batch_size: int = 8,
    include_whole: bool = False,
    device: torch.device | str | None = None,
    normalize: Normalize | None = None,
    blend: Blend = "gaussian",
    stride: int = 1,
    level: int = 0,
    min_score: float | None = None,
    processor: Callable[..., Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    **merge_options: Any,
) -> Objects | np.ndarray:
    """Run a model over a large image tile by tile, and combine the results.

    The model runs in evaluation mode and without gradients. One batch of tiles is in memory at a time. Logits of more
    than 256 MB are mapped from a temporary file. No-data and NaN reach the model as 0, after any `normalize`.

    Args:
        model: Takes (B, C, h, w) float32 tiles, which run from 0 to 1 for a uint8 image and otherwise keep the image's
            units. A detector returns a dict for each tile, with `boxes` (xyxy or xyxyr), `scores` and optionally
            `labels`, `masks` and `keypoints`. A segmenter returns (B, C, h, w) logits at any resolution, and a
            classifier (B, C) logits. Logits may also be the `out` or `logits` entry of a dict. A `YOLO` model of
            Ultralytics and a model of `transformers` work as they are, on RGB images.
        image: An item, an (H, W, C) array, a (C, H, W) tensor, a Pillow image, the bytes of a file, or the path or URL
            of a TIFF. An 8-bit RGB or grey TIFF is read as RGB, and any other with its own bands.
        size: The size of a tile in pixels, as one number or (height, width). With None or "auto", SAHI's rule chooses
            the size and the overlap from the image's size.
        overlap: The share of a tile that its neighbour covers, from 0 to below 1. Give one number, or (vertical,
            horizontal).
        batch_size: The number of tiles that the model gets at once.
        include_whole: Whether a detector also sees the whole image, shrunk to one tile, to find objects that are larger
            than a tile.
        device: Where the tiles are sent. The default is the device of the model's parameters.
        normalize: (mean, std), as for the `Loader`.
        blend: How overlapping logits are weighted. "gaussian" favours the middle of each tile, and "mean" weights all
            pixels equally.
        stride: The logits are averaged over squares of this many pixels a side. This is not the step between tiles,
            which `overlap` sets.
        level: The pyramid level of a TIFF to predict on. Logits are in that level's pixels, and boxes in those of level
            0.
        min_score: A detector's objects that score less are left out. The default is 0.25 for Ultralytics and
            `transformers`, and otherwise 0.
        processor: The image processor of a model of `transformers`, by which tiles are resized and normalised. The
            default is the one that is saved with the model.
        out: Also write a segmenter's map to this path, as a tiled TIFF with the image's georeference. It has each
            pixel's best class, and the largest value where the image has no data. One logit is written as float32.
        **merge_options: How the objects of different tiles are joined, as for `SahiSplit.merge`.

    Returns:
        For a detector, a target with `scores`, best first, whose masks stay compressed until they are read. Labels
        are the model's: torchvision's count from 1, which the extra `first_label` notes, also if the model wraps such a
        detector. For a segmenter or a classifier, a (C, H / stride, W / stride) float32 array of logits.

    Example:
        ```python
        segmenter = torch.nn.Conv2d(3, 5, kernel_size=1)
        logits = hfvision.predict_tiled(segmenter, np.zeros((600, 900, 3), np.uint8), size=256)
        logits.shape  # (5, 600, 900)
        ```
    """
    one_of(blend, "blend", Blend)
    if unknown := merge_options.keys() - _MERGE_OPTIONS:
        name = min(unknown)
        raise TypeError(f"predict_tiled has no argument {name!r}. {guess(name, _MERGE_OPTIONS)}".strip())
    if out is not None and not (is_tiff_name(out) and Path(out).parent.is_dir() and not Path(out).exists()):
        raise ValueError(f"out is a new .tif file in a folder that exists, not {os.fspath(out)!r}.")
    stride = at_least(1, stride, "stride")
    batch_size = at_least(1, batch_size, "batch_size")
    source = ImageWithLabel(_raster_of(image), None)
    item = decode_once(item_at_level(source, at_least(0, level, "level")))
    split = prepare_sahi_split(item, size, overlap)
    tile_size = Tiling.from_arguments(size, overlap).tile_size(item.size)
    found: list[Objects] = []
    stitcher = None
    is_native = item.lazy_image.kind != "photo"
    adapted = adapt_model(model, processor, USUAL_MIN_SCORE if min_score is None else min_score)
    if adapted and (is_native or normalize):
        raise ValueError(f"A {type(model).__name__} gets 8-bit RGB and normalises by itself. Wrap it in a function.")
    if min_score is None and adapted:
        min_score = USUAL_MIN_SCORE

    def confident(result: Any, canvas: Size) -> Objects:
        objects = as_objects(result, canvas)
        return objects[~(objects.extras["scores"] < min_score)] if min_score else objects

    with evaluation_mode(model, device, normalize, is_native, adapted) as run:
        for start in range(0, len(split), batch_size):
            windows = split.crop_windows[start : start + batch_size]
            tiles = [slice_item(item, window, 0, tile_size) for window in windows]
            for result, window in zip(_predict(run, tiles), windows, strict=True):
                if isinstance(result, Mapping | Objects) or hasattr(result, "orig_shape"):
                    if stride > 1:
                        raise ValueError(
                            "stride is for logits, and this is a detector. For the step between tiles, give overlap."
                        )
                    if out is not None:
                        raise ValueError('out is for logits. Save objects with hfvision.export(format="geojson").')
                    found.append(confident(result, window.size))
                else:
                    stitcher = stitcher or Stitcher(item.size, tile_size, split.crop_windows, blend, stride)
                    stitcher.add(result, window)
        if stitcher:
            if unused := [*merge_options, "include_whole"] if include_whole else list(merge_options):
                warn(f"{' and '.join(unused)} of predict_tiled are for detectors, and have no effect on logits.")
            logits = stitcher.result()
            if out is not None:
                _write_map(Path(out), stitcher, logits.shape, _with_nodata(source, level) or item.lazy_image, stride)
            return logits
        whole = None
        if include_whole and len(split) > 1:
            small = Letterbox(tile_size, fill=0, position="top_left")(item.replace(history=None))
            whole = small.to_original(confident(_predict(run, [small])[0], tile_size))
    merged = split.merge(found, whole, **merge_options)
    merged = item.to_original(merged) if level else merged
    return merged.replace(extras={**merged.extras, FIRST_LABEL: 1}) if counts_from_one(model) else merged


def _with_nodata(source: Item[Any], level: int) -> Raster | None:
    """Return the stored pixels of a scene that is read as RGB, if its file has a no-data value.

    An RGB raster cannot have that value itself: it would be no photo then, and each band would be masked by itself.
    """
    image = getattr(source.lazy_image, "decoded_from", None) or source.lazy_image
    if isinstance(image, FileRaster) and image.reading == "rgb" and image.place:
        stored = FileRaster(image.file, "native")
        if stored.nodata is not None and stored.size == image.size:
            return decode_once(item_at_level(ImageWithLabel(stored, None), level)).lazy_image
    return None


def _write_map(path: Path, stitcher: Stitcher, shape: tuple[int, ...], image: Raster, stride: int) -> None:
    """Write the (C, H, W) result as one band. The file gets its name once it is whole."""
    dtype: Any = np.dtype(np.float32) if shape[0] == 1 else np.min_scalar_type(shape[0])
    nodata = np.nan if shape[0] == 1 else np.iinfo(dtype).max
    may_lack_data = image.nodata is not None or image.dtype.kind == "f"

    def read(window: Window) -> np.ndarray:
        logits = stitcher.read(window)
        values = logits[0] if len(logits) == 1 else logits.argmax(axis=0).astype(dtype)
        if not may_lack_data:
            return values
        rows = max(window.height // stride**2, 1)
        for row in range(0, window.height, rows):
            cells = Window(window.top + row, window.left, min(rows, window.height - row), window.width)
            pixels = image.read(Window(*(side * stride for side in cells)).overlap(Window.whole(image.size)))
            if (missing := missing_values(pixels, image.nodata)) is not None:
                is_void = missing.all(axis=2)
                for axis in (0, 1):
                    is_void = np.logical_and.reduceat(is_void, np.arange(0, is_void.shape[axis], stride), axis)
                values[row : row + rows][is_void] = nodata
        return values

    place = image.place and image.place.moved((stride, 0, 0, 0, stride, 0))
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as folder:
        temporary = Path(folder, path.name)
        write_by_windows(temporary, (shape[1], shape[2]), dtype, read, nodata, place)
        temporary.rename(path)


def _raster_of(image: Any) -> Any:
    if is_tiff_name(image):
        raster = stream(image, pixels="native")[0].lazy_image
        is_photo = raster.dtype == np.uint8 and raster.channels in (1, 3) and link_to(image)[1].rgb_bands
        return stream(image)[0].lazy_image if is_photo else raster
    if torch.is_tensor(image):
        pixels = to_numpy(image.float() if image.is_floating_point() else image)
        return np.moveaxis(pixels, 0, 2) if pixels.ndim == 3 else pixels
    return image.lazy_image if isinstance(image, Item) else image


def _predict(run: Evaluate, tiles: list[Item[Any]]) -> Any:
    images = collate(tiles).images
    missing = missing_values(images.numpy(), tiles[0].nodata)
    results = run(images, None if missing is None else torch.from_numpy(missing))
    if isinstance(results, Mapping):
        results = results.get("out", results.get("logits"))
    if not hasattr(results, "__len__") or len(results) != len(tiles):
        raise ValueError("The model must return a list with a dict of boxes and scores for each tile, or their logits.")
    return results
