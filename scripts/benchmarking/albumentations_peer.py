"""Albumentations on the samples of a tar file, as it runs behind webdataset and litdata."""

import json

import contenders  # isort: skip - it sets what albumentations reads on import

import albumentations as A
import numpy as np
import torch
from pycocotools import mask as coco_mask
from recipes import DEGREES, JITTER, Recipe


def albumentations_steps(recipe: Recipe) -> A.Compose:
    steps = [A.RandomResizedCrop(recipe.size, recipe.scale), A.HorizontalFlip()]
    if recipe.heavy:
        steps += [A.Rotate(DEGREES, p=1), A.ColorJitter(JITTER, JITTER, JITTER, hue=0, p=1)]
    boxes = A.BboxParams("coco", ["labels"], clip=True, filter_invalid_bboxes=True)
    return A.Compose(steps, bbox_params=boxes if recipe.boxes else None)


def albumentations_sample(recipe: Recipe, augment: A.Compose, sample: dict) -> tuple:
    image, row = contenders.decode(sample["jpg"]), json.loads(sample["json"])
    if not recipe.boxes:
        return torch.from_numpy(augment(image=image)["image"]), (), row["label"]
    objects = row["objects"]
    boxes, labels = np.array(objects["bbox"], np.float32).reshape(-1, 4), np.array(objects["category"], np.int64)
    if not recipe.masks:
        result = augment(image=image, bboxes=boxes, labels=labels)
        return torch.from_numpy(result["image"]), result["bboxes"], result["labels"]
    planes = {"masks": dense_masks(row)} if len(boxes) else {}
    result = augment(image=image, bboxes=boxes, labels=np.arange(len(boxes)), **planes)
    kept = np.asarray(result["labels"], np.int64)
    masks = np.asarray(result["masks"])[kept] if len(kept) else np.zeros((0, *recipe.size), np.uint8)
    return torch.from_numpy(result["image"]), result["bboxes"], labels[kept], torch.from_numpy(masks)


def dense_masks(row: dict) -> np.ndarray:
    """(N, H, W) uint8."""
    size, objects = (row["height"], row["width"]), row["objects"]
    codes = [
        {"counts": counts, "size": size} if counts else coco_mask.merge(coco_mask.frPyObjects(rings, *size))
        for rings, counts in zip(objects["polygons"], objects["rle"], strict=True)
    ]
    return np.ascontiguousarray(coco_mask.decode(codes).transpose(2, 0, 1)) if codes else np.zeros((0, *size), np.uint8)
