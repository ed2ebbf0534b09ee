import json

import pytest

from tests.support.painted import painted_stream
from tests.support.processes import torchrun


@pytest.mark.slow
def test_ranks_are_gathered(tmp_path):
    painted_stream(tmp_path / "out", semantic=True)
    script = tmp_path / "score.py"
    script.write_text(
        """
import json, pathlib, sys, torch, hfvision
torch.distributed.init_process_group("gloo")
folder, rank = pathlib.Path(sys.argv[1]), torch.distributed.get_rank()
stream = hfvision.stream(folder / "out")
coco, iou = hfvision.CocoMetric(stream), hfvision.MeanIoU(stream)
for batch in hfvision.Loader(stream, 2):
    coco.update(batch, [own | {"scores": own["area"], "boxes": own["boxes"] + 60 * rank} for own in batch.targets])
    iou.update(batch, batch.semantic if rank == 0 else batch.semantic * 0 + 26)
(folder / f"{rank}.json").write_text(json.dumps([coco.compute()["map"], iou.compute()["iou_per_class"]]))
torch.distributed.destroy_process_group()
"""
    )
    assert torchrun(2, script, tmp_path).wait(200) == 0
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first == second and first[0] == pytest.approx(14 / 26) and sum(own == 1 for own in first[1].values()) == 14
