"""Generated COCO datasets, and checks of any COCO dataset against pycocotools."""

import contextlib
import io
import json
from itertools import groupby

import datasets
import numpy as np
import PIL.Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

import hfvision
from tests.support.images import difference, encode, save, texture

CATEGORIES = [{"id": 13, "name": "sign"}, {"id": 1, "name": "person"}, {"id": 90, "name": "brush"}]


def list_rle(mask):
    runs = [len(list(run)) for _, run in groupby(mask.ravel("F"))]
    return {"counts": [0] * int(mask[0, 0]) + runs, "size": list(mask.shape)}


def string_rle(mask):
    return {"counts": coco_mask.encode(np.asfortranarray(mask))["counts"].decode(), "size": list(mask.shape)}


def random_annotation(rng, height, width, form):
    """Form 0 and 1 are polygons of one and two rings; 2 and 3 are a frame with a hole, as either RLE."""
    if form < 2:
        rings = [(rng.random((5, 2)) * (width, height)).round(2) for _ in range(form + 1)]
        segmentation = [ring.ravel().tolist() for ring in rings]
        low, high = np.concatenate(rings).min(axis=0), np.concatenate(rings).max(axis=0)
        bbox = [*low.tolist(), *(high - low).round(2).tolist()]
    else:
        x, y = int(rng.integers(width - 14)), int(rng.integers(height - 9))
        mask = np.zeros((height, width), np.uint8)
        mask[y : y + 9, x : x + 14] = 1
        mask[y + 2 : y + 5, x + 3 : x + 7] = 0
        segmentation, bbox = (list_rle, string_rle)[form - 2](mask), [x, y, 14, 9]
    return {"segmentation": segmentation, "bbox": bbox, "area": float(rng.integers(1, 900)), "iscrowd": int(form == 2)}


def write_split(image_dir, ann_file, count, seed=0, first_id=1):
    rng = np.random.default_rng(seed)
    images, annotations = [], []
    for image_id in range(first_id, first_id + count):
        height, width = int(rng.integers(30, 50)), int(rng.integers(55, 90))
        name = f"{image_id:06d}.jpg"
        save(image_dir / name, encode(texture(height, width, seed * 1000 + image_id)))
        images.append({"id": image_id, "file_name": name, "height": height, "width": width})
        for number in range(image_id % 5):
            category = CATEGORIES[rng.integers(len(CATEGORIES))]["id"]
            identity = {"id": 10**11 + image_id * 10 + number, "image_id": image_id, "category_id": category}
            annotations.append(identity | random_annotation(rng, height, width, number))
    rng.shuffle(annotations)
    save(ann_file, json.dumps({"images": images, "annotations": annotations, "categories": CATEGORIES}))


def write_official(root, train=4, val=3, seed=0):
    write_split(root / "train2017", root / "annotations/instances_train2017.json", train, seed)
    write_split(root / "val2017", root / "annotations/instances_val2017.json", val, seed + 1, first_id=501)
    return root


def write_lone(root, annotations=({},), image=None, data=None, categories=CATEGORIES, name="labels.json"):
    """One 100x40 image, a.jpg, beside its JSON. Given fields replace the defaults; `...` removes one."""

    def merged(defaults, changes):
        return {key: value for key, value in (defaults | changes).items() if value is not ...}

    default = {"id": 7, "image_id": 5, "category_id": 1, "bbox": [10, 5, 30, 20]}
    document = {
        "images": [merged({"id": 5, "file_name": "a.jpg", "height": 40, "width": 100}, image or {})],
        "annotations": [merged(default, changes) for changes in annotations],
        "categories": categories,
    }
    save(root / "a.jpg", data or encode(texture(40, 100)))
    save(root / name, json.dumps(document))
    return root


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def load(root, name="coco_detection", **options):
    return datasets.load_dataset(f"hfvision/{name}", data_dir=str(root), **options)


def undecoded(dataset):
    return dataset.cast_column("image", datasets.Image(decode=False))


def first_item(root, name="coco_detection", **options):
    return hfvision.stream(load(root, name, **options))[0]


def _reference(ann_file):
    with contextlib.redirect_stdout(io.StringIO()):
        return COCO(ann_file)


def assert_rows_match(rows, classes, ann_file, image_dir, masks):
    """`rows` hold their image as bytes."""
    coco = _reference(ann_file)
    rows = list(rows)
    assert [row["image_id"] for row in rows] == [image["id"] for image in coco.dataset["images"]]
    for row in rows:
        image, annotations, objects = coco.imgs[row["image_id"]], coco.imgToAnns[row["image_id"]], row["objects"]
        assert (row["key"], row["height"], row["width"]) == (image["file_name"], image["height"], image["width"])
        assert row["image"]["bytes"] == (image_dir / image["file_name"]).read_bytes()
        for field in ("id", "bbox", "area", "iscrowd"):
            assert objects[field] == [annotation[field] for annotation in annotations]
        assert [classes[i] for i in objects["category"]] == [coco.cats[a["category_id"]]["name"] for a in annotations]
        assert ("polygons" in objects) == masks
        for i, annotation in enumerate(annotations if masks else ()):
            stored = objects["polygons"][i] or {"counts": objects["rle"][i], "size": [row["height"], row["width"]]}
            assert np.array_equal(coco.annToMask(annotation | {"segmentation": stored}), coco.annToMask(annotation))


def assert_items_match(stream, ann_file, image_dir, masks):
    coco = _reference(ann_file)
    assert [item.image_id for item in stream] == [image["id"] for image in coco.dataset["images"]]
    for item in stream:
        annotations, target = coco.imgToAnns[item.image_id], item.target
        with PIL.Image.open(image_dir / coco.imgs[item.image_id]["file_name"]) as image:
            assert difference(item.image, image.convert("RGB")).mean() < 0.5
        boxes = [[x, y, x + w, y + h] for x, y, w, h in (annotation["bbox"] for annotation in annotations)]
        np.testing.assert_allclose(target.boxes, np.reshape(boxes, (-1, 4)).clip(0, item.size[::-1] * 2), atol=1e-3)
        assert [stream.metainfo.category_ids[i] for i in target.labels] == [a["category_id"] for a in annotations]
        assert [stream.metainfo.classes[i] for i in target.labels] == [
            coco.cats[annotation["category_id"]]["name"] for annotation in annotations
        ]
        assert target.iscrowd.tolist() == [annotation["iscrowd"] for annotation in annotations]
        assert target.extras["id"].tolist() == [annotation["id"] for annotation in annotations]
        if masks:
            expected = np.reshape([coco.annToMask(annotation) for annotation in annotations], (-1, *item.size))
            assert np.array_equal(target.masks, expected)
        else:
            assert target.masks is None
