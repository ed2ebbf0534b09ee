import pytest

import hfvision


@pytest.fixture(scope="module")
def tar_dir(coco_dir, tmp_path_factory):
    out = tmp_path_factory.mktemp("tars")
    return hfvision.build("coco_segmentation", coco_dir, out, "tar", shard_size=8_000, progress=False)
