"""Run as a script: what Ultralytics' own loader reads from each pair of a task and a YAML file, as JSON."""

import json
import os
import sys
from pathlib import Path

if __name__ == "__main__":
    out, *pairs = sys.argv[1:]
    settings = Path(out).with_name("settings")
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(settings))
    settings.mkdir()

    from ultralytics.data import YOLODataset, utils

    utils.check_font = lambda font: None  # it would ask the internet for one
    found = {}
    for task, config in zip(pairs[::2], pairs[1::2], strict=True):
        data = utils.check_det_dataset(config, autodownload=False)
        labels = YOLODataset(img_path=data["train"], data=data, task=task, augment=False).labels
        found[task] = {
            "names": list(data["names"].values()),
            "classes": [own["cls"].ravel().tolist() for own in labels],
            "boxes": [own["bboxes"].tolist() for own in labels],
            "outlines": [len(own["segments"]) for own in labels],
            "keypoints": [None if own["keypoints"] is None else own["keypoints"].tolist() for own in labels],
        }
    Path(out).write_text(json.dumps(found))
