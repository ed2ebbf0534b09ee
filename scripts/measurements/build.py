"""Measure the reading and building of a generated COCO of full size, and a build of real JPEGs beside tar."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

import cv2
import numpy as np

IMAGES, ANNOTATIONS, CLASSES = 118_000, 860_000, 80
ANN_FILE = "annotations/instances_train2017.json"
# Each runs in a new process, and is timed after its imports.
TASKS = {
    "pycocotools": ("from pycocotools.coco import COCO", f"COCO(root + '/{ANN_FILE}')"),
    "hfvision, the JSON": (
        "from pathlib import Path; from hfvision.formats.common import file_tree as tree; "
        "from hfvision.formats.coco import document",
        f"document.read_document(tree.local_file('a', root + '/{ANN_FILE}'), required=True)",
    ),
    "hfvision, with the images found": (
        "from hfvision.formats.registry import SourceDataset",
        "SourceDataset.open('coco_segmentation', root, {}).contents",
    ),
    "build": ("import hfvision", "hfvision.build('coco_segmentation', root, root + '-out', progress=False)"),
}
RUNNER = """
import resource, sys, time
{}
root, start = sys.argv[1], time.perf_counter()
result = {}
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jpegs", type=Path, help="a folder with real JPEGs, for the comparison with tar")
    parser.add_argument("--shares", type=float, nargs="*", default=[0.1, 1], help="of COCO's size")
    arguments = parser.parse_args()
    for share in arguments.shares:
        with tempfile.TemporaryDirectory() as scratch:
            small = cv2.imencode(".jpg", np.zeros((480, 640, 3), np.uint8)[::10, ::10])[1].tobytes()
            root = generate(Path(scratch, "coco"), round(IMAGES * share), [small])
            print(f"{share:.0%} of COCO, {(root / ANN_FILE).stat().st_size / 1e6:.0f} MB of JSON")
            for name in TASKS:
                print("  {:32} {:6.2f} s, peak {:5.0f} MB".format(name, *run(name, root)), flush=True)
    if arguments.jpegs:
        compare_with_tar([path.read_bytes() for path in sorted(arguments.jpegs.rglob("*.jpg"))[:1000]])


def compare_with_tar(jpegs: list[bytes], count: int = 10_000) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        root, ours, theirs = generate(Path(scratch, "coco"), count, jpegs), [], []
        for _ in range(3):
            os.sync()
            start = time.perf_counter()
            subprocess.run(["tar", "-cf", "all.tar", "coco"], cwd=scratch, check=True)
            subprocess.run(["sha256sum", "all.tar"], cwd=scratch, check=True, capture_output=True)
            theirs.append(time.perf_counter() - start)
            Path(scratch, "all.tar").unlink()
            ours.append(run("build", root)[0])
            shutil.rmtree(f"{root}-out")
        build, tar = statistics.median(ours), statistics.median(theirs)
        print(f"{count} real JPEGs: build {build:.1f} s, tar and sha256sum {tar:.1f} s")


def generate(root: Path, count: int, jpegs: list[bytes]) -> Path:
    """With COCO's number of annotations an image, and of points a polygon."""
    rng = np.random.default_rng(0)
    for folder in ("train2017", "annotations"):
        (root / folder).mkdir(parents=True)
    images = [{"id": number, "file_name": f"{number:012d}.jpg"} for number in range(count)]
    for image, data in zip(images, cycle(jpegs)):
        (root / "train2017" / image["file_name"]).write_bytes(data)
    shapes = [
        json.dumps(
            {"segmentation": [ring.ravel().tolist()], "area": 702.1, "iscrowd": 0, "bbox": ring[:2].ravel().tolist()}
        )[1:-1]
        for ring in (rng.uniform(100, 400, (points, 2)).round(2) for points in rng.integers(6, 46, 1000))
    ]
    owners = rng.integers(count, size=round(count * ANNOTATIONS / IMAGES)).tolist()
    categories = [{"id": number, "name": f"class {number}"} for number in range(CLASSES)]
    with (root / ANN_FILE).open("w") as file:
        file.write(f'{{"images": {json.dumps(images)}, "categories": {json.dumps(categories)}, "annotations": [')
        for n, owner in enumerate(owners):
            file.write(
                f'{"," * (n > 0)}{{{shapes[n % 1000]}, "image_id": {owner}, "category_id": {n % CLASSES}, "id": {n}}}'
            )
        file.write("]}")
    return root


def run(task: str, root: Path) -> tuple[float, float]:
    """Seconds, and the peak of resident memory in MB."""
    command = [sys.executable, "-c", RUNNER.format(*TASKS[task]), str(root)]
    seconds, megabytes = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.split()[-2:]
    return float(seconds), float(megabytes)


if __name__ == "__main__":
    main()
