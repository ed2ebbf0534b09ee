"""The augmentations that well-known training code uses, each as one transform: `stream.map(recipes.yolo(640))`.

Each is written with public transforms alone. To change more than its arguments allow, copy its source.
"""

import re
from collections.abc import Sequence

import numpy as np

import hfvision.transforms as T

__all__ = ["dino", "large_scale_jitter", "mask_rcnn", "mmseg", "rt_detr", "timm", "yolo"]

_YOLO_GREY = 114
_MMSEG_SCALES = 151
_IMAGENET_MEAN = (124, 116, 104)


def yolo(
    size: int = 640,
    *,
    close_at: int | None = None,
    mosaic: float = 1.0,
    mixup: float = 0.0,
    copy_paste: float = 0.0,
    degrees: float = 0.0,
    translate: float = 0.1,
    scale: float = 0.5,
    shear: float = 0.0,
    hsv: Sequence[float] = (0.015, 0.7, 0.4),
    fliplr: float = 0.5,
    flipud: float = 0.0,
    min_area_ratio: float = 0.1,
) -> T.Transform:
    """Ultralytics' training augmentation: mosaic, a random warp, flips and HSV. Use `batch.to_ultralytics()`.

    It differs in that a mosaic's partners are the stream's recent samples, images are resampled once and smoothed where
    they shrink, `copy_paste` takes objects from another mosaic, and the rare blur, grey and CLAHE that Ultralytics adds
    if albumentations is installed are left out. To validate, use `T.Resize(None, max_size=size)`,
    `T.PadToSize(fill=114, multiple=32)` and `Loader(group_by="aspect")`. What the batch itself pads is black.

    Args:
        size: The side of the square images.
        close_at: The epoch from which no images are mixed. Ultralytics closes 10 epochs before the end.
        mosaic, mixup, copy_paste, fliplr, flipud: Probabilities.
        degrees, translate, scale, shear, hsv: Ultralytics' arguments of those names.
        min_area_ratio: As for `T.FilterObjects`. Ultralytics takes 0.01 when it trains on masks.
    """

    def warp(shift: float) -> T.Transform:
        return T.RandomAffine(degrees, (shift, shift), (1 - scale, 1 + scale), (-shear, shear) * 2, fill=_YOLO_GREY)

    single = T.Compose([T.Letterbox(size, fill=_YOLO_GREY), warp(translate)])
    # A mosaic's canvas is twice as large, so half the share is the same shift.
    four = T.Compose([T.Mosaic(size, fill=_YOLO_GREY), warp(translate / 2), T.CenterCrop(size)])
    mixed = T.Compose([T.RandomChoice([four, single], [mosaic, 1 - mosaic]) if mosaic else single])
    mixed.transforms += [T.CopyPaste(copy_paste)] if copy_paste else []
    mixed.transforms += [T.MixUp(32, p=mixup)] if mixup else []
    return T.Compose(
        [
            mixed if close_at is None else T.During(range(close_at), mixed, otherwise=single),
            T.RandomVerticalFlip(flipud),
            T.RandomHorizontalFlip(fliplr),
            T.FilterObjects(2, min_area_ratio=min_area_ratio, max_aspect_ratio=100, crowds=False),
            T.RandomHSV(*hsv),
        ]
    )


def rt_detr(size: int = 640, *, stop_at: int | None = 71) -> T.Transform:
    """RT-DETR's and D-FINE's augmentation: colour, zoom-out and IoU crop until epoch `stop_at`, a flip and a resize.

    For their changing sizes, give `Loader(sizes=range(480, 801, 32))`; the originals list 640 three times, and end
    that at `stop_at` too, for which you make a new Loader. They take images from 0 to 1: `normalize=(0, 1)`.
    """
    strong = T.Compose([T.RandomPhotometricDistort(), T.RandomZoomOut(), T.RandomApply([T.RandomIoUCrop()], 0.8)])
    return T.Compose(
        [
            T.FilterObjects(0, crowds=False),
            strong if stop_at is None else T.During(range(stop_at), strong),
            T.RandomHorizontalFlip(),
            T.Resize((size, size)),
            T.FilterObjects(1),
        ]
    )


def mask_rcnn(min_size: int | Sequence[int] = (640, 672, 704, 736, 768, 800), max_size: int = 1333) -> T.Transform:
    """detectron2's augmentation for the R-CNNs: one of several short edges, and a flip. Crowds are left out.

    Give `Loader(group_by="aspect", pad_multiple=32)`. Images are RGB, where detectron2's own weights expect BGR, and
    images without objects stay unless you filter them out.
    """
    return T.Compose(
        [T.RandomShortestSize(min_size, max_size), T.RandomHorizontalFlip(), T.FilterObjects(0, crowds=False)]
    )


def large_scale_jitter(
    size: int = 1024, scale: Sequence[float] = (0.1, 2.0), *, copy_paste: float = 0.0
) -> T.Transform:
    """The large-scale jitter of Simple Copy-Paste, ViTDet and Mask2Former: a flip, a random scale, and a fixed crop.

    What lacks is padded with grey, right and bottom. Crowds are left out. `copy_paste` is the probability of pasting
    objects from another sample, which the paper always does and detectron2 never. It needs no Loader options.
    """
    steps = [T.RandomHorizontalFlip(), T.ScaleJitter(size, scale), T.PadToSize(size, fill=128), T.RandomCrop(size)]
    return T.Compose([*steps, *([T.CopyPaste(copy_paste)] if copy_paste else []), T.FilterObjects(0, crowds=False)])


def mmseg(
    crop_size: int | Sequence[int] = 512,
    scale: Sequence[int] = (2048, 512),
    ratio_range: Sequence[float] = (0.5, 2.0),
    *,
    cat_max_ratio: float = 0.75,
) -> T.Transform:
    """MMSegmentation's augmentation for ADE20K: a random scale, a crop that no class fills, a flip, and colour.

    `scale` is the longest and the shortest edge that an image is fitted into before a factor from `ratio_range`. For
    Cityscapes, give `mmseg((512, 1024), (2048, 1024))`. Brightness is a factor here, and not an offset of up to 32
    levels, and padding has the mean colour. Give `Loader(normalize=)` with ImageNet's mean and deviation.
    """
    factors = np.linspace(min(ratio_range), max(ratio_range), _MMSEG_SCALES).tolist()
    return T.Compose(
        [
            T.RandomChoice([T.Resize(round(min(scale) * by), max_size=round(max(scale) * by)) for by in factors]),
            T.RandomCrop(crop_size, cat_max_ratio=cat_max_ratio),
            T.RandomHorizontalFlip(),
            T.RandomApply([T.ColorJitter(brightness=0.25)]),
            T.RandomOrder(
                [
                    T.RandomApply([T.ColorJitter(contrast=0.5)]),
                    T.Compose(
                        [T.RandomApply([T.ColorJitter(saturation=0.5)]), T.RandomApply([T.ColorJitter(hue=0.1)])]
                    ),
                ]
            ),
            T.PadToSize(crop_size, fill=_IMAGENET_MEAN),
        ]
    )


def timm(
    size: int | Sequence[int] = 224,
    *,
    scale: Sequence[float] = (0.08, 1.0),
    hflip: float = 0.5,
    color_jitter: float = 0.4,
    auto_augment: str | None = None,
    interpolation: str = "bilinear",
    re_prob: float = 0.0,
    mixup: float = 0.0,
    cutmix: float = 0.0,
) -> T.Transform:
    """timm's `create_transform(is_training=True)`, with its Mixup. Give `Loader(normalize=)` the model's mean and std.

    It differs in that each sample draws its own partner and share, as in Mixup's mode "elem", erased pixels get uniform
    noise, and labels are not smoothed: leave that to the loss. For repeated augmentation, use
    `stream.repeat(3, together=True)`.

    Args:
        auto_augment: RandAugment as timm spells it, such as "rand-m9-mstd0.5-inc1". It replaces the colour jitter.
        re_prob: The probability of random erasing.
        mixup, cutmix: Their alphas. With both, each sample takes one by a coin. `batch.labels` is then (B, classes).
    """
    blends: list[T.Transform] = [T.MixUp(mixup)] if mixup else []
    blends += [T.CutMix(cutmix)] if cutmix else []
    return T.Compose(
        [
            T.RandomResizedCrop(size, scale, interpolation=interpolation),
            T.RandomHorizontalFlip(hflip),
            _rand_augment(auto_augment, interpolation) if auto_augment else T.ColorJitter(*[color_jitter] * 3),
            T.RandomErasing(re_prob, scale=(0.02, 1 / 3), value="random"),
            *([T.RandomChoice(blends)] if blends else []),
        ]
    )


def _rand_augment(spelling: str, interpolation: str) -> T.Transform:
    kind, *parts = spelling.split("-")
    found = [re.fullmatch(r"(m|n|mstd|inc)(\d+\.?\d*)", part) for part in parts]
    options = {"m": 10.0, "n": 2.0, "mstd": 0.0, "inc": 0.0} | {own[1]: float(own[2]) for own in found if own}
    if kind != "rand" or not all(found) or options["inc"] != 1:
        raise ValueError(
            f"auto_augment is 'rand' with inc1 and any of m, n and mstd, as in 'rand-m9-mstd0.5-inc1', not "
            f"{spelling!r}. Another of timm's transforms works as T.FromPIL(...)."
        )
    return T.RandAugment(
        int(options["n"]),
        options["m"],
        None,
        interpolation,
        _IMAGENET_MEAN,
        magnitude_std=options["mstd"],
        policy="timm",
    )


def dino(
    size: int = 224,
    local_size: int = 96,
    *,
    local_crops: int = 8,
    global_scale: Sequence[float] = (0.4, 1.0),
    local_scale: Sequence[float] = (0.05, 0.4),
) -> dict[str, list[T.Transform]]:
    """DINO's two large and eight small views, for `stream.views`. They come as `batch.views["global"]` and "local".

    The blur is a true Gaussian, where Pillow's is made of box blurs. Give `Loader(normalize=)` with ImageNet's mean and
    deviation.
    """

    def view(side: int, scale: Sequence[float], blur: float, solarize: float = 0.0) -> T.Transform:
        return T.Compose(
            [
                T.RandomResizedCrop(side, scale, interpolation="bicubic"),
                T.RandomHorizontalFlip(),
                T.RandomApply([T.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
                T.RandomGrayscale(0.2),
                T.RandomApply([T.GaussianBlur(13, (0.1, 2.0))], blur),
                T.RandomSolarize(128, solarize),
            ]
        )

    large = [view(size, global_scale, blur=1.0), view(size, global_scale, blur=0.1, solarize=0.2)]
    return {"global": large} | (
        {"local": [view(local_size, local_scale, blur=0.5)] * local_crops} if local_crops else {}
    )
