"""A shard's index: its rows as an Arrow file, with each image replaced by where its bytes are in the shard.

All containers are read through it, so they are equally fast, and annotations are known without touching the shard.
"""

from bisect import bisect_right
from itertools import accumulate

import pyarrow as pa

from hfvision.shards.arrow_rows import row_reader
from hfvision.shards.schema import Row

IMAGE_REFERENCE = pa.struct(
    {"offset": pa.int64(), "length": pa.int64(), "xxh3": pa.uint64(), "orientation": pa.uint8()}
)


class Index:
    """Reads rows from an index file's bytes."""

    def __init__(self, data: pa.Buffer) -> None:
        file = pa.ipc.open_file(data, options=pa.ipc.IpcReadOptions(use_threads=False))
        self._batches = [file.get_batch(number) for number in range(file.num_record_batches)]
        references = (IMAGE_REFERENCE, pa.list_(IMAGE_REFERENCE))
        self.image_columns = [field.name for field in file.schema if field.type in references]
        self._starts = [0, *accumulate(map(len, self._batches))]
        self._rows = list(map(row_reader, self._batches))

    def __getitem__(self, row: int) -> Row:
        batch = bisect_right(self._starts, row) - 1
        return self._rows[batch][row - self._starts[batch]]

    def column(self, name: str) -> pa.Array:
        return pa.concat_arrays([batch[name] for batch in self._batches])
