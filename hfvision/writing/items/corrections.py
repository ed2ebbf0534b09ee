"""Lines a stream up with the stored shards of the split that it is written over, so that unchanged ones can stay."""

from pathlib import Path

from hfvision.shards.shard_writer import DEFAULT_SHARD_BYTES
from hfvision.shards.summary import summarize
from hfvision.streaming.opening import stream as open_stream
from hfvision.streaming.stream import Stream
from hfvision.writing.items.job import StreamJob
from hfvision.writing.tasks import Part, Schema, Task
from hfvision.writing.transaction import Transaction

_SIZE_TOLERANCE = 1.5  # stored shards keep their rows unless a new plan has this many times more or fewer
_FACTS_OF_ROWS = ("task", "pixels", "ignore_index", "rasters", "keypoint_names")


def correction_tasks(transaction: Transaction, name: str, job: StreamJob, needed: int, limit: int) -> list[Task]:
    """Make a task for each stored shard, or none unless the stream has stored keys in their order.

    `needed` is the number of shards of `limit` bytes that the stream would fill.
    """
    earlier, destination, stream = transaction.earlier, transaction.destination, job.source.items
    assert isinstance(stream, Stream)
    if earlier is None or name not in earlier.splits or job.first or job.max_size or job.metainfo is None:
        return []
    shards = earlier.splits[name].shards
    if (
        (transaction.container, transaction.codec) != (earlier.format, earlier.image_codec)
        or any(getattr(earlier.metainfo, fact) != getattr(job.metainfo, fact) for fact in _FACTS_OF_ROWS)
        or needed > _SIZE_TOLERANCE * len(shards)
        or (limit != DEFAULT_SHARD_BYTES and len(shards) > _SIZE_TOLERANCE * needed)
        or any(shard.outside or not all(map(destination.holds, shard.own_files)) for shard in shards)
    ):
        return []
    keys = (stream.info(position)["key"] for position in range(len(stream)))
    tasks, sought, position, stored_position = [], next(keys), 0, 0
    for shard in shards:
        index, start = destination.index(shard), position
        for key in index.column("key").to_pylist():
            if key == sought:
                position, sought = position + 1, next(keys, None)
        part = Part(name, shard, Schema(job.metainfo), summarize(index), is_in_place=True)
        tasks.append(Task(Path(shard.path).stem, name, range(start, position), (part, stored_position)))
        stored_position += shard.rows
    if sought is not None:
        return []
    job.stored = open_stream(destination.location, name, storage_options=destination.options)
    return [task for task in tasks if task.rows]
