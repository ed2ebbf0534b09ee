"""The rows that a stream reads: those of our shards, and those of a `datasets` dataset."""

from typing import Protocol

import numpy as np
import pyarrow as pa

from hfvision.items.metainfo import Metainfo
from hfvision.shards.schema import Row
from hfvision.sources.shard_reader import RemoteShard


class RowSource(Protocol):
    metainfo: Metainfo
    shard_rows: np.ndarray

    @property
    def identity(self) -> str: ...

    def row(self, shard: int, number: int) -> Row: ...

    def column(self, shard: int, name: str) -> pa.Array: ...

    def stored_column(self, shard: int, name: str) -> pa.Array | None: ...

    def remote_shard(self, shard: int) -> RemoteShard | None: ...
