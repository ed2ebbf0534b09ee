"""Items and random pipelines for the tests of transforms."""

import numpy as np

import hfvision
from hfvision import BoxTarget, ImageWithBoxes
from hfvision import transforms as T
from hfvision.data.masks import Polygons, RunLengths
from tests.support.coco import string_rle
from tests.support.images import texture


def item_of(pixels, boxes=(), masks=None):
    """The label of each object is its position."""
    return ImageWithBoxes(pixels, BoxTarget(boxes, range(len(boxes)), pixels.shape[:2], masks=masks), key="scene")


def textured_item(rng, count=6):
    height, width = int(rng.integers(70, 110)), int(rng.integers(120, 170))
    corners = np.sort(rng.random((count, 2, 2)) * (width, height), axis=1)
    return item_of(texture(height, width, int(rng.integers(1000)), grain=16), corners.reshape(count, 4))


def painted_item(rng, with_masks):
    """Object i is an L painted into channel i. Its mask is a polygon, an RLE or a bitmap."""
    size = int(rng.integers(110, 140)), int(rng.integers(160, 200))
    pixels, boxes, shapes = np.zeros((*size, 3), np.uint8), [], []
    for channel in range(3):
        x, y = int(rng.integers(size[1] - 70)), int(rng.integers(size[0] - 50))
        pixels[y : y + 50, x : x + 25, channel] = pixels[y + 30 : y + 50, x : x + 70, channel] = 255
        boxes.append((x, y, x + 70, y + 50))
        mask = pixels[..., channel] // 255
        ring = np.array([(0, 0), (25, 0), (25, 30), (70, 30), (70, 50), (0, 50)]) + np.array((x, y))
        bitmap = item_of(pixels, boxes[:1], mask[None]).target.shapes[0]
        shapes.append((Polygons.from_coco([ring.ravel()]), RunLengths(string_rle(mask)["counts"]), bitmap)[channel])
    return item_of(pixels, boxes, shapes if with_masks else None)


def random_geometry(rng, fill=0):
    size = int(rng.integers(80, 150)), int(rng.integers(80, 150))
    return [
        T.Resize(size),
        T.Resize(size[0], max_size=size[0] + 30),
        T.RandomResizedCrop(size, scale=(0.4, 1)),
        T.RandomHorizontalFlip(0.7),
        T.RandomAffine(50, translate=(0.2, 0.1), scale=(0.8, 1.3), shear=(-10, 15, -5, 10), fill=fill),
        T.RandomAffine(0, translate=(0.3, 0.3), fill=fill),
        T.RandomAffine((10, 30), center=(20, 45), fill=fill),
    ][rng.integers(7)]


def random_steps(rng, color=False):
    def step():
        if color and rng.random() < 0.35:
            return T.ColorJitter(0.4, 0.4, 0.4, 0.1)
        return random_geometry(rng, fill=rng.integers(256, size=3).tolist() if color else 0)

    return [step() for _ in range(rng.integers(1, 5))]


def any_geometry(rng, nonlinear=True):
    """One step of any geometric kind, mild enough to leave something of a painted object."""
    size, mode = (
        (int(rng.integers(90, 150)), int(rng.integers(90, 150))),
        ("edge", "reflect", "symmetric")[rng.integers(3)],
    )
    steps = [
        T.RandomResize(90, 140),
        T.ScaleJitter((130, 170), (0.7, 1.3)),
        T.CenterCrop(size),
        T.RandomCrop(size, padding=3, pad_if_needed=True),
        T.Pad((3, 14, 9, 0)),
        T.PadToSize(150, position="random"),
        T.Letterbox(size, fill=0, position="random"),
        T.RandomZoomOut(side_range=(1, 1.4), p=1),
        T.RandomVerticalFlip(0.7),
        T.RandomRotation(60, expand=rng.random() < 0.5),
        T.RandomRotation((90, 90), expand=True),
        random_geometry(rng),
        random_geometry(rng),
    ]
    distortions = [T.RandomPerspective(0.4, p=1), T.ElasticTransform(120, 7)] * 2
    distortions += [T.Pad((9, 2), padding_mode=mode)] * 2
    steps += distortions[: {False: 0, True: 4, "and mirrors": 6}[nonlinear]]
    return steps[rng.integers(len(steps))]


def items_of_every_class(size=(50, 70), objects=2):
    """By name. Object i is a block with label i, and its two keypoints are a left and a right one."""
    height, width = size
    pixels, boxes = texture(*size), np.array([[0.1, 0.2, 0.5, 0.6], [0.55, 0.4, 0.9, 1]])[:objects] * (size[::-1] * 2)
    masks, semantic = np.zeros((objects, *size), np.uint8), np.full(size, 7, np.uint8)
    for number, (left, top, right, bottom) in enumerate(boxes.astype(int)):
        masks[number, top : bottom + 1, left : right + 1] = 1
        semantic[masks[number] > 0] = 30 + number
    keypoints = boxes.reshape(-1, 2, 2).clip(0, (width - 1, height - 1))
    details = {"masks": masks, "keypoints": keypoints, "flip_pairs": [(0, 1)], "extras": {"id": np.arange(objects)}}
    upright = BoxTarget(boxes, range(objects), size, **details)
    turned = upright.to_rotated().replace(boxes=np.column_stack((boxes, [20, -35][:objects])))
    with_masks = hfvision.MaskTarget(
        semantic, instances=upright, polygons=[("road", box) for box in boxes], extras={"trimap": semantic % 3 + 1}
    )
    return {
        "boxes": ImageWithBoxes(pixels, upright, key="scene"),
        "rotated": hfvision.ImageWithRotatedBoxes(pixels, turned, key="scene"),
        "masks": hfvision.ImageWithMasks(pixels, with_masks, key="scene"),
        "label": hfvision.ImageWithLabel(pixels, hfvision.Label(3, {"trimap": semantic % 3 + 1}), key="scene"),
        "unlabelled": hfvision.ImageWithLabel(pixels, None, key="scene"),
        "captions": hfvision.ImageWithCaptions(pixels, ["A scene"], key="scene"),
        "clip": hfvision.Clip([pixels, pixels, 255 - pixels], key="scene"),
    }


def public_transforms():
    """Their names, without the base classes."""
    classes = {name: value for name in T.__all__ if isinstance(value := getattr(T, name), type)}
    return {name for name, value in classes.items() if issubclass(value, T.Transform)} - {"Transform", "Geometric"}
