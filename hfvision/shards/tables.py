"""Reads a Parquet or Arrow file that others wrote, a few rows at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from hfvision.errors import ShardError

_ROWS_AT_ONCE = 32
_READ_BYTES = 2**20


def table_schema(data: pa.Buffer, name: str) -> pa.Schema:
    with _explained(name):
        return pq.read_schema(data) if _starts_with(data, b"PAR1") else _arrow_reader(data).schema


def table_batches(data: pa.Buffer, name: str, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
    """The record batches of a Parquet or Arrow file. Each has at least the given columns."""
    with _explained(name):
        if _starts_with(data, b"PAR1"):
            file = pq.ParquetFile(data, buffer_size=_READ_BYTES, pre_buffer=False)
            for group in range(file.num_row_groups):
                yield from file.iter_batches(_ROWS_AT_ONCE, [group], columns and list(columns), use_threads=False)
            return
        reader = _arrow_reader(data)
        for batch in (
            map(reader.get_batch, range(reader.num_record_batches)) if hasattr(reader, "get_batch") else reader
        ):
            yield from (batch.slice(start, _ROWS_AT_ONCE) for start in range(0, len(batch), _ROWS_AT_ONCE))


def image_files(batch: pa.RecordBatch, column: str) -> list[bytes | None]:
    """The image files in a column of bytes or of `datasets.Image`."""
    return [value["bytes"] if isinstance(value, dict) else value for value in batch[column].to_pylist()]


def _arrow_reader(data: pa.Buffer) -> pa.RecordBatchReader:
    """`datasets` saves the stream format, and other tools the file format."""
    return pa.ipc.open_file(data) if _starts_with(data, b"ARROW1") else pa.ipc.open_stream(data)


def _starts_with(data: pa.Buffer, magic: bytes) -> bool:
    return data[: len(magic)].to_pybytes() == magic


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise ShardError(f"{name} is no Parquet or Arrow file, or is damaged: {error}. Copy it again.") from None
