"""Turns items into rows with encoded images. Those of a stream are made by several workers."""

import sys
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

from hfvision.errors import Tally
from hfvision.formats.records.findings import counting
from hfvision.formats.records.items import EncodedRow, ItemRows, KeyedBag
from hfvision.items.metainfo import Metainfo, Pixels
from hfvision.shards.manifest import ImageCodec
from hfvision.streaming.stream import Stream
from hfvision.writing.items.sources import SplitItems
from hfvision.writing.parallel import Executor, default_workers, in_order
from hfvision.writing.shrinking import codec_for_shrunk, is_too_large, shrunk

_CHUNK_BYTES = 4 * 2**20
_CHUNK_ROWS = 512
_CHUNKS_AT_LEAST = 16
_WORTH_FORKING = 64


@dataclass(frozen=True)
class Encoder:
    """`first` is the number of rows that the split has already."""

    codec: ImageCodec
    max_size: int | None
    first: int
    pixels: Pixels | None

    def row(self, rows: ItemRows, item: Any, position: int, remarks: Tally) -> EncodedRow:
        with counting(remarks):
            row, codec = rows.row(item, self.first + position), self.codec
        if self.max_size and "image" not in row:
            raise ValueError("max_size is for images, and these are bags. Leave it out.")
        if self.max_size and is_too_large(row, self.max_size):
            row, codec = shrunk(row, self.max_size), codec_for_shrunk(row["image"], codec)
        return rows.encoded(row, codec)


class _Chunk(NamedTuple):
    """Some positions, with the state of `ItemRows` as far as it is known when they are handed out."""

    positions: range
    metainfo: Metainfo | None
    parts: tuple[str, ...] | None


@dataclass(frozen=True)
class _ChunkEncoder:
    stream: Stream
    encoder: Encoder

    def __call__(self, chunk: _Chunk) -> tuple[range, list[EncodedRow] | None, Tally]:
        """There are no rows if the items have brought new classes, since those must be numbered in one place."""
        rows, remarks = (
            ItemRows(self.stream.metainfo, self.encoder.pixels, chunk.metainfo, chunk.parts),
            Tally(),
        )
        encoded = list(self.rows(rows, chunk.positions, remarks))
        return chunk.positions, encoded if rows.metainfo == chunk.metainfo else None, remarks

    def rows(self, rows: ItemRows, positions: range, remarks: Tally) -> Iterator[EncodedRow]:
        are_bags = self.stream.metainfo.task == "bags"
        for position in positions:
            item = self.stream[position]
            item = KeyedBag(self.stream.info(position)["key"], item) if are_bags else item
            yield self.encoder.row(rows, item, position, remarks)


def encoded_rows(
    source: SplitItems, rows: ItemRows, encoder: Encoder, remarks: Tally, executor: Executor, workers: int | None
) -> Generator[EncodedRow, None, None]:
    """Yield encoded rows in the source's order, whatever the workers. `rows` collects the metainfo meanwhile."""
    if not isinstance(stream := source.items, Stream):
        yield from (encoder.row(rows, item, position, remarks) for position, item in enumerate(stream))
        return
    work = _ChunkEncoder(stream, encoder)
    if workers is None and executor == "local":
        # Forks are safe only on Linux.
        workers = default_workers() if len(stream) >= _WORTH_FORKING and sys.platform == "linux" else 0
    if executor == "local" and workers in (0, 1):
        yield from work.rows(rows, range(len(stream)), remarks)
        return

    # The first row settles the metainfo, and the latest rows tell how many make a chunk.
    latest = list(work.rows(rows, range(min(len(stream), 1)), remarks))
    yield from latest

    def chunks() -> Iterator[_Chunk]:
        start = 1
        while start < len(stream):
            fitting = _CHUNK_BYTES * len(latest) // max(sum(row.nbytes for row in latest), 1)
            count = max(1, min(fitting, _CHUNK_ROWS, 4 * len(latest), len(stream) // _CHUNKS_AT_LEAST))
            yield _Chunk(range(start, min(start + count, len(stream))), rows.metainfo, rows.parts)
            start += count

    with closing(in_order(work, chunks(), "ray" if executor == "ray" else "processes", workers)) as results:
        for positions, encoded, own_remarks in results:
            latest = encoded or list(work.rows(rows, positions, Tally()))
            remarks.update(own_remarks)
            yield from latest
