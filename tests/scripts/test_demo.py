import math
import re
import subprocess
import sys
from pathlib import Path

import PIL.Image
import pytest

pytestmark = pytest.mark.slow


def test_the_demo_trains_and_draws_a_batch(tmp_path):
    program = Path(__file__).parents[2] / "scripts/programs/demo.py"
    result = subprocess.run(
        [sys.executable, program, "--out", tmp_path, "--steps", "2"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]
    assert len(losses) == 2 and all(map(math.isfinite, losses))
    with PIL.Image.open(tmp_path / "batch.png") as picture:
        assert min(picture.size) >= 2 * 256  # four samples
