"""JPEGs of 12 megapixels, made of small photographs. They have about as many bytes as a phone's."""

import json
from pathlib import Path

import contenders
import cv2
import numpy as np

ROWS, COLUMNS, CELL = 3, 4, 1000
QUALITY = 95


def write_sheets(rows: list[dict], folder: Path) -> None:
    """A COCO folder in which each image shows twelve of the rows, with the first box of each."""
    (folder / "train").mkdir(parents=True)
    images, annotations, cells = [], [], ROWS * COLUMNS
    for number in range(len(rows) // cells):
        sheet = np.empty((ROWS * CELL, COLUMNS * CELL, 3), np.uint8)
        for cell, row in enumerate(rows[number * cells : (number + 1) * cells]):
            top, left = cell // COLUMNS * CELL, cell % COLUMNS * CELL
            pixels = contenders.decode(row["image"]["bytes"], cv2.IMREAD_COLOR_BGR)
            sheet[top : top + CELL, left : left + CELL] = cv2.resize(pixels, (CELL, CELL), None, 0, 0, cv2.INTER_CUBIC)
            scale = np.array((CELL / row["width"], CELL / row["height"]) * 2)
            for bbox in row["objects"]["bbox"][:1]:
                x, y, width, height = (np.array(bbox) * scale + (left, top, 0, 0)).tolist()
                outline = [x, y, x + width, y, x + width, y + height, x, y + height]
                shape = {"bbox": [x, y, width, height], "segmentation": [outline], "area": width * height}
                annotations.append({"id": len(annotations), "image_id": number, "category_id": 1, **shape})
        cv2.imwrite(str(folder / f"train/{number}.jpg"), sheet, (cv2.IMWRITE_JPEG_QUALITY, QUALITY))
        images.append({"id": number, "file_name": f"{number}.jpg"})
    document = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "object"}]}
    (folder / "train/_annotations.coco.json").write_text(json.dumps(document))
