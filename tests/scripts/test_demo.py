import json
import math
import re
import runpy
import subprocess
import sys
from pathlib import Path

import PIL.Image
import pytest

pytestmark = pytest.mark.slow
PROGRAMS = Path(__file__).parents[2] / "scripts/programs"


@pytest.mark.parametrize("own_data", [False, True], ids=["generated", "own boxes"])
def test_the_demo_trains_and_draws_its_picture(tmp_path, own_data):
    options = ["--data-dir", folder_of_boxes(tmp_path / "own")] if own_data else []
    result = subprocess.run(
        [sys.executable, PROGRAMS / "demo.py", "--out", tmp_path, "--steps", "2", *options],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]
    assert len(losses) == 2 and all(map(math.isfinite, losses))
    with PIL.Image.open(tmp_path / "batch.png") as picture:
        width, height = picture.size
        assert width > 1300
        for left, top in [(0, 0), (width // 2, 0), (0, height // 2), (width // 2, height // 2)]:
            panel = picture.crop((left, top + 50, left + width // 2, top + height // 2))
            assert len(panel.getcolors(width * height)) > 100


def folder_of_boxes(folder):
    """Two small images: one without objects, and one whose objects have no masks."""
    runpy.run_path(str(PROGRAMS / "shapes.py"))["write_dataset"](folder, {"train": 2})
    path = folder / "train/annotations.json"
    document = json.loads(path.read_text())
    document["annotations"] = [{**entry, "segmentation": []} for entry in document["annotations"] if entry["image_id"]]
    path.write_text(json.dumps(document))
    return folder
