"""Cuts splits into shards before any row is read, so that shards can be written apart and in any order."""

from contextlib import suppress

from hfvision.errors import DataError
from hfvision.formats.records.contents import Contents
from hfvision.shards.manifest import Format
from hfvision.shards.schema import image_columns, row_images
from hfvision.shards.shard_writer import BYTES_PER_ROW
from hfvision.writing.building.storing import Storing
from hfvision.writing.tasks import Task


def plan_shards(contents: Contents, limit: int, container: Format, storing: Storing) -> list[Task]:
    growth, plan = _growth(contents, storing), []
    for split, records in contents.splits.items():
        starts, size = [], limit
        for position, record in enumerate(records):
            nbytes = round(record.nbytes * growth) + BYTES_PER_ROW[container]
            if size + nbytes > limit:
                starts.append(position)
                size = 0
            size += nbytes
        for number, ends in enumerate(zip(starts, [*starts[1:], len(records)], strict=True)):
            plan.append(Task(f"{split}-{number:05d}", split, range(*ends)))
    return plan


def _growth(contents: Contents, storing: Storing) -> float:
    """One row of middling size tells how much larger or smaller the stored rows are."""
    if storing.keeps_all_bytes:
        return 1.0
    by_size = sorted((record for records in contents.splits.values() for record in records), key=lambda r: r.nbytes)
    for record in by_size[(len(by_size) - 1) // 2 :]:
        with suppress(DataError):  # the error is raised when its shard is written
            row = storing.row(record.load(), contents.features, contents.metainfo)
            return sum(map(len, row_images(row, image_columns(contents.features)))) / max(record.nbytes, 1)
    return 1.0
