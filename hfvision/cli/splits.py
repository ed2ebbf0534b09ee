"""The rows that `info` and `show` look at: those of a shard folder, or of a dataset that is not built."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from hfvision.cli.common import dataset_options, parsed_storage_options
from hfvision.codecs.encoded import Encoded
from hfvision.errors import DataError
from hfvision.formats.records.contents import Record
from hfvision.formats.registry.catalog import CATALOG, NAMESPACE
from hfvision.formats.registry.source import SourceDataset
from hfvision.items.metainfo import Metainfo
from hfvision.shards.folders import open_folder
from hfvision.shards.schema import Row, image_columns, map_images
from hfvision.sources.shard_reader import ShardReader
from hfvision.streaming.stages.base import Partition

FolderOrName = Annotated[
    str, typer.Argument(metavar="FOLDER|NAME", help="A shard folder or its URL, or a name from `hfvision list`.")
]
SourceDir = Annotated[Path | None, typer.Option(help="With NAME: the dataset's folder.")]


class SplitRows(NamedTuple):
    """`row` reads the one at a position, with its images as `Encoded`. `nbytes` is an estimate for a source."""

    metainfo: Metainfo
    length: int
    nbytes: int
    row: Callable[[int], Row]


def open_splits(
    source: str, data_dir: Path | None, words: list[str], splits: Sequence[str], storage_options: list[str]
) -> dict[str, SplitRows]:
    """The given splits, or all. `words` are the dataset's own options. No image is read yet."""
    if data_dir is not None:
        dataset = SourceDataset.open(source, data_dir, dataset_options(source, words))
        contents = (dataset.only(splits) if splits else dataset).contents
        load = partial(_loaded, image_columns(contents.features))
        return {
            name: SplitRows(contents.metainfo, len(own), sum(record.nbytes for record in own), partial(load, own))
            for name, own in contents.splits.items()
        }
    if source.removeprefix(NAMESPACE) in CATALOG and not Path(source).exists():
        raise DataError(f"{source} needs --data-dir DIR, the folder that holds the dataset. Or give a shard folder.")
    if words:
        raise ValueError(f"A shard folder takes no {words[0].partition('=')[0]!r}. See --help.")
    folder = open_folder(source, parsed_storage_options(storage_options))
    readers = (ShardReader(folder, name) for name in splits or folder.manifest().splits)
    return {reader.split: _of_shards(reader) for reader in readers}


def _loaded(columns: list[str], records: Sequence[Record], position: int) -> Row:
    row = records[position].load()
    encoded = partial(Encoded.from_bytes, name=f"An image of {row['key']!r}")
    return row | {column: map_images(encoded, row[column]) for column in columns}


def _of_shards(reader: ShardReader) -> SplitRows:
    blocks, nbytes = Partition(reader.shard_rows), sum(shard.bytes for shard in reader.shards)
    return SplitRows(reader.metainfo, int(reader.shard_rows.sum()), nbytes, lambda at: reader.row(*blocks.find(at)))
