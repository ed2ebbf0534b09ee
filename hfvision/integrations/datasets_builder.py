"""The `datasets` builder behind every hfvision name."""

import inspect
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import datasets
from datasets.exceptions import DatasetGenerationError

from hfvision.builders.catalog import SourceDataset
from hfvision.errors import DataError
from hfvision.shards.schema import Row, describe

# `datasets` deals whole parts to processes, workers and nodes, and shuffles their order when it streams.
_MAX_PARTS = 256
_HOST_ARGUMENTS = frozenset(inspect.signature(datasets.DatasetBuilder.__init__).parameters)


class Hfvision(datasets.GeneratorBasedBuilder):
    DEFAULT_WRITER_BATCH_SIZE = 100

    def __init__(self, catalog_name: str, **arguments: Any) -> None:
        options = {name: arguments.pop(name) for name in list(arguments) if name not in _HOST_ARGUMENTS}
        if arguments.get("data_files") is not None:
            raise DataError(f"hfvision/{catalog_name} takes data_dir, not data_files.")
        if arguments.get("config_name") not in (None, "default"):
            raise DataError(f"hfvision/{catalog_name} has no config {arguments['config_name']!r}. Leave the name out.")
        self.source = SourceDataset.open(catalog_name, arguments.pop("data_dir", None), options)
        # The hash names the cache folder, so changed files are never served from an old one.
        super().__init__(**arguments | {"dataset_name": catalog_name, "hash": self.source.fingerprint()})

    def _info(self) -> datasets.DatasetInfo:
        contents = self.source.contents
        return datasets.DatasetInfo(description=describe(contents.metainfo), features=contents.features.copy())

    def _split_generators(self, dl_manager: Any) -> list[datasets.SplitGenerator]:
        return [
            datasets.SplitGenerator(name, gen_kwargs={"split": name, "parts": _parts(len(records))})
            for name, records in self.source.contents.splits.items()
        ]

    def _generate_examples(self, split: str, parts: list[range]) -> Iterator[tuple[int, Row]]:
        records = self.source.contents.splits[split]
        for part in parts:
            for number in part:
                yield number, records[number].load()

    def _prepare_split_single(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        try:
            yield from super()._prepare_split_single(*args, **kwargs)
        except DatasetGenerationError as error:
            # Its message says nothing, and its cause does not survive the way back from another process.
            if isinstance(error.__cause__, DataError):
                raise error.__cause__ from None
            raise


def _parts(rows: int) -> list[range]:
    count = min(rows, _MAX_PARTS)
    return [range(start, stop) for start, stop in pairwise(rows * part // count for part in range(count + 1))]
