"""Draw the transforms on one generated scene that has a semantic mask, boxes, instance masks and keypoints."""

import sys
import tempfile

import cv2
import numpy as np
import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont

import hfvision
from hfvision import transforms as T

HEIGHT, WIDTH = 160, 240
CELL = 230, 290
METAINFO = hfvision.Metainfo(
    task="segmentation",
    classes=("sky", "grass", "kite", "house"),
    palette=((120, 180, 255), (60, 160, 60), (255, 210, 0), (230, 40, 120)),
    skeleton=((0, 1), (1, 2), (0, 2)),
)
SHOWN = {
    "Original": T.Compose([]),
    "Resize((200, 160))": T.Resize((200, 160)),
    "RandomResize": T.RandomResize(90, 130),
    "ScaleJitter": T.ScaleJitter((160, 240), (0.6, 0.8)),
    "Letterbox": T.Letterbox(220),
    "CenterCrop": T.CenterCrop((110, 150)),
    "RandomCrop, cat_max_ratio": T.RandomCrop((110, 150), cat_max_ratio=0.5),
    "RandomResizedCrop": T.RandomResizedCrop((160, 240), scale=(0.4, 0.5)),
    "RandomIoUCrop": T.RandomIoUCrop(0.6, sampler_options=[0.2]),
    "RandomZoomOut": T.Compose([T.RandomZoomOut(114, (1.5, 1.5), p=1), T.Resize(160)]),
    "Pad, reflect": T.Pad(24, padding_mode="reflect"),
    "PadToSize": T.PadToSize((200, 270)),
    "RandomHorizontalFlip": T.RandomHorizontalFlip(1),
    "RandomVerticalFlip": T.RandomVerticalFlip(1),
    "RandomRotation, expand": T.RandomRotation((15, 15), expand=True),
    "RandomRotation, rotated_boxes": T.RandomRotation((25, 25), rotated_boxes=True),
    "RandomAffine": T.RandomAffine((10, 10), scale=(0.8, 0.8), shear=(20, 20)),
    "RandomPerspective": T.RandomPerspective(0.6, p=1),
    "ElasticTransform": T.ElasticTransform(200, 8),
    "ColorJitter": T.ColorJitter((0.6, 0.6), hue=(0.3, 0.3)),
    "RandomPhotometricDistort": T.RandomPhotometricDistort(p=1),
    "RandomGamma": T.RandomGamma((2.5, 2.5)),
    "Grayscale": T.Grayscale(),
    "GaussianBlur": T.GaussianBlur(13, 3),
    "RandomErasing": T.RandomErasing(1, (0.1, 0.15), value="random"),
    "RandomHSV": T.RandomHSV(0.1),
    "RandomSolarize": T.RandomSolarize(150, 1),
    "RandomPosterize": T.RandomPosterize(2, 1),
    "RandomEqualize": T.RandomEqualize(1),
    "RandomAutocontrast": T.RandomAutocontrast(1),
    "RandomAdjustSharpness": T.RandomAdjustSharpness(12, 1),
    "GaussianNoise": T.GaussianNoise(),
    "JPEG": T.JPEG(4),
    "RandomRotate90": T.RandomOrder([T.RandomRotate90(), T.Resize(None, max_size=220)]),
    "RandAugment": T.RandAugment(4, 15),
    "TrivialAugmentWide": T.TrivialAugmentWide(),
    "FilterObjects(70)": T.FilterObjects(70),
    "recipes.yolo, closed": hfvision.recipes.yolo(220, mosaic=0),
    "recipes.rt_detr": hfvision.recipes.rt_detr(220),
    "recipes.large_scale_jitter": hfvision.recipes.large_scale_jitter(220),
}
MIXING = {
    "Mosaic": T.Mosaic((110, 140)),
    "MixUp": T.MixUp(32),
    "CutMix": T.CutMix(32),
    "CopyPaste": T.CopyPaste(object_share=1),
    "recipes.yolo": hfvision.recipes.yolo(220, degrees=10),
}


def scene() -> hfvision.ImageWithMasks:
    rows, columns = np.indices((HEIGHT, WIDTH))
    semantic = (rows > 115 - columns // 10).astype(np.uint8)
    outlines = [[(25, 45), (60, 22), (88, 48), (50, 85)], [(135, 85), (165, 50), (210, 85), (210, 140), (135, 140)]]
    masks = np.array([cv2.fillPoly(np.zeros_like(semantic), [np.array(ring)], [1]) for ring in outlines])
    semantic[masks[0] > 0], semantic[masks[1] > 0] = 2, 3
    checks = 0.85 + 0.15 * ((rows // 12 + columns // 12) % 2)
    pixels = np.array([(170, 205, 240), (110, 160, 80), (240, 140, 40), (170, 80, 60)])[semantic] * checks[..., None]
    keypoints = [ring[:3] for ring in outlines]
    instances = hfvision.BoxTarget(
        hfvision.ops.masks_to_boxes(masks),
        [2, 3],
        semantic.shape,
        masks=masks,
        keypoints=keypoints,
        flip_pairs=[(0, 2)],
    )
    target = hfvision.MaskTarget(semantic, instances=instances)
    return hfvision.ImageWithMasks(pixels.astype(np.uint8), target, metainfo=METAINFO)


def mixed_cells() -> list[PIL.Image.Image]:
    """The partners are the scene again, mirrored, moved and recoloured."""
    vary = T.Compose(
        [T.RandomHorizontalFlip(1), T.RandomResizedCrop((HEIGHT, WIDTH), (0.7, 1)), T.ColorJitter(hue=0.5)]
    )
    with tempfile.TemporaryDirectory() as folder:
        scenes = [scene(), *(vary(scene(), n).replace(key=str(n)) for n in range(3))]
        stream = hfvision.stream(hfvision.write(scenes, folder, progress=False))
        return [cell(title, stream.map(transform)[0]) for title, transform in MIXING.items()]


def cell(title: str, item: hfvision.ImageWithMasks) -> PIL.Image.Image:
    drawn = hfvision.draw_segmentation_masks(item, alpha=0.25)
    drawn = hfvision.draw_bounding_boxes(drawn, item.target, metainfo=METAINFO)
    drawn = hfvision.draw_keypoints(drawn, item.target, metainfo=METAINFO)
    picture = PIL.Image.new("RGB", (CELL[1], CELL[0] + 18), "white")
    picture.paste(PIL.Image.fromarray(drawn), (0, 18))
    PIL.ImageDraw.Draw(picture).text((0, 1), title, "black", PIL.ImageFont.load_default(13))
    return picture


if __name__ == "__main__":
    cells = [cell(title, transform(scene(), rng=3)) for title, transform in SHOWN.items()] + mixed_cells()
    PIL.Image.fromarray(hfvision.draw_grid(cells, columns=5, padding=6)).save(sys.argv[1], quality=82)
