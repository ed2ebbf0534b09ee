"""The rows of `Stream.to_ray` as items again, after the user's own steps."""

import hfvision
from hfvision.shards.schema import describe
from hfvision.targets.registry import to_row
from tests.support.hosts import NAMES, foreign


def test_rows_that_have_lost_a_column_keep_their_class_names(tmp_path):
    stream = hfvision.stream(foreign(label=[2, 0, 2], key=[*"abc"]), classes=NAMES)
    rows = [to_row(item) | {"metainfo": describe(stream.metainfo)} for item in stream]
    rows = [{name: value for name, value in row.items() if name != "height"} for row in rows]
    written = hfvision.stream(hfvision.write(rows, tmp_path / "out", progress=False))
    assert [written.metainfo.classes[item.target] for item in written] == ["moth", "zebra", "moth"]
