"""The `datasets` builder behind `load_dataset("hfvision/NAME")`, and how `datasets` learns those names."""

import functools
import importlib
import inspect
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import datasets
import msgspec
from datasets.exceptions import DatasetGenerationError

from hfvision.errors import DataError, FirstCases, Tally
from hfvision.formats.common.report import Reporter
from hfvision.formats.registry import CATALOG, NAMESPACE, SourceDataset, known_name
from hfvision.shards.schema import Row, describe

# `datasets` deals whole parts to processes, workers and nodes, and shuffles their order when it streams.
_MAX_PARTS = 256
_HOST_ARGUMENTS = frozenset(inspect.signature(datasets.DatasetBuilder.__init__).parameters)


class Hfvision(datasets.GeneratorBasedBuilder):
    """A builder that reads the rows of a `SourceDataset`.

    `datasets` names the wanted split only after preparing them all. So a builder that has to download waits until it is
    asked for rows, and then hands over to a second builder for just those splits.
    """

    DEFAULT_WRITER_BATCH_SIZE = 100

    def __init__(self, catalog_name: str, source: SourceDataset | None = None, **arguments: Any) -> None:
        options = {name: arguments.pop(name) for name in list(arguments) if name not in _HOST_ARGUMENTS}
        if arguments.get("data_files") is not None:
            raise DataError(f"hfvision/{catalog_name} takes data_dir, not data_files.")
        options = _config_options(catalog_name, arguments.get("config_name"), options) | options
        self.source = source or SourceDataset.open(catalog_name, arguments.pop("data_dir", None), options)
        if source is None:
            config = self.source.fetcher.config
            config.token = arguments.get("token")
            config.storage_options = dict(arguments.get("storage_options") or {})
            if arguments.get("cache_dir"):
                config.cache_dir = Path(arguments["cache_dir"], datasets.config.DOWNLOADED_DATASETS_DIR).expanduser()
        self._arguments = arguments
        self._preparation = dict[str, Any]()
        self._streamed_remarks: Tally | None = None
        # The hash names the cache folder, so changed files are never served from an old one.
        fingerprint = "" if self._is_deferred else self.source.fingerprint()
        super().__init__(**arguments | {"dataset_name": catalog_name, "hash": fingerprint})

    def download_and_prepare(self, output_dir: str | None = None, **settings: Any) -> None:
        if not self._is_deferred:
            super().download_and_prepare(output_dir, **settings)
            return
        self._preparation = settings
        # `load_dataset` gives these two, and asks for rows next. A direct caller wants everything now.
        if output_dir or not {"download_mode", "verification_mode"} <= settings.keys():
            self._builder_for(None).download_and_prepare(output_dir, **settings)

    def as_dataset(self, split: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not self._is_deferred:
            self._warn_of_remarks()
            return super().as_dataset(split, *args, **kwargs)
        builder = self._builder_for(split)
        builder.download_and_prepare(**self._preparation)
        return builder.as_dataset(split, *args, **kwargs)

    def as_streaming_dataset(self, split: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not self._is_deferred:
            self._streamed_remarks = FirstCases()
            return super().as_streaming_dataset(split, *args, **kwargs)
        return self._builder_for(split, in_place=True).as_streaming_dataset(split, *args, **kwargs)

    @property
    def _is_deferred(self) -> bool:
        return self.source.splits is None and bool(self.source.downloadable_splits)

    def _builder_for(self, split: Any, in_place: bool = False) -> "Hfvision":
        """Make a builder for the splits in an expression such as "train[:5%]+test", or in a list or dict of them."""
        text = str(list(split.values()) if isinstance(split, dict) else split or "all")
        words = set(re.findall(r"[A-Za-z]\w*", re.sub(r"\(pct\w+\)|NamedSplit|ReadInstruction", "", text)))
        source = self.source.only(self.source.downloadable_splits if "all" in words else words)
        current = source.fetcher.config
        config = (self._preparation.get("download_config") or current).copy()
        config.cache_dir = config.cache_dir or current.cache_dir
        config.token = current.token if config.token is None else config.token
        config.storage_options = config.storage_options | current.storage_options
        config.force_download |= self._preparation.get("download_mode") == datasets.DownloadMode.FORCE_REDOWNLOAD
        source.fetcher = replace(source.fetcher, in_place=in_place, config=config)
        return Hfvision(source.name, source, **self._arguments)

    def _create_builder_config(self, config_name: str | None = None, custom_features: Any = None, **_: Any) -> Any:
        config = datasets.BuilderConfig(config_name or "default")
        return config, config.create_config_id({}, custom_features=custom_features)

    def _info(self) -> datasets.DatasetInfo:
        if self._is_deferred:
            return datasets.DatasetInfo()
        contents = self.source.contents
        return datasets.DatasetInfo(description=describe(contents.metainfo), features=contents.features.copy())

    def _split_generators(self, dl_manager: Any) -> list[datasets.SplitGenerator]:
        if self._is_deferred:
            return [datasets.SplitGenerator(name) for name in self.source.downloadable_splits]
        return [
            datasets.SplitGenerator(name, gen_kwargs={"split": name, "parts": _cut_into_parts(len(records))})
            for name, records in self.source.contents.splits.items()
        ]

    def _generate_examples(self, split: str, parts: list[range]) -> Iterator[tuple[int, Row]]:
        records = self.source.contents.splits[split]
        for part in parts:
            remarks = self._streamed_remarks or Tally()
            for number in part:
                yield number, records[number].read(Reporter(tally=remarks))
            if remarks.cases and not self._streamed_remarks:
                self._remarks_folder.mkdir(parents=True, exist_ok=True)
                (self._remarks_folder / f"{split}-{part.start:012d}.json").write_bytes(msgspec.json.encode(remarks))

    @property
    def _remarks_folder(self) -> Path:
        """The folder of the warnings, beside the cached rows, so that other processes and later loads see them."""
        return Path(f"{self.cache_dir}.remarks")

    def _warn_of_remarks(self) -> None:
        remarks = Tally()
        for path in sorted(self._remarks_folder.glob("*.json")):
            remarks.update(msgspec.json.decode(path.read_bytes(), type=Tally))
        remarks.warn()

    def _prepare_split_single(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        try:
            yield from super()._prepare_split_single(*args, **kwargs)
        except DatasetGenerationError as error:
            # Its message says nothing, and its cause does not survive the way back from another process.
            if isinstance(error.__cause__, DataError):
                raise error.__cause__ from None
            raise


def _config_options(name: str, config: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """Return the option that a config name stands for, such as the year in `load_dataset(name, "2017")`."""
    if config in (None, "default") or name not in CATALOG:
        return {}
    if not (option := CATALOG[name].config_option):
        raise DataError(f"hfvision/{name} has no config {config!r}. Leave the name out.")
    if str(options.get(option, config)) != config:
        raise DataError(f"The config {config!r} sets {option}, which is also given as {options[option]!r}. Give one.")
    return {option: config}


def _cut_into_parts(rows: int) -> list[range]:
    count = min(rows, _MAX_PARTS)
    return [range(start, stop) for start, stop in pairwise(rows * part // count for part in range(count + 1))]


_BUILDER_MODULE = "hfvision.integrations.datasets_builder"


def install() -> None:
    """Wrap the function with which `datasets` finds builders, since it has no registry for them."""
    original = getattr(getattr(datasets, "load", None), "dataset_module_factory", None)
    if original is None:
        # Shards and streams work without it, so the import goes on.
        warnings.warn(
            f"load_dataset('hfvision/...') cannot work with datasets {datasets.__version__}, which has changed how it "
            "finds builders. Upgrade hfvision, or make shards with hfvision.build and load their folder.",
            stacklevel=2,
        )
        return

    @functools.wraps(original)
    def dataset_module_factory(path: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_ours(path):
            return original(path, *args, **kwargs)
        name = known_name(path)
        with explain_changed_internals(f"load_dataset({path!r})"):
            importlib.import_module(_BUILDER_MODULE)
            configs = [datasets.BuilderConfig(config) for config in CATALOG[name].configs]
            parameters = datasets.load.BuilderConfigsParameters(builder_configs=configs or None)
            arguments = {"catalog_name": name, "dataset_name": name}
            return datasets.load.DatasetModule(_BUILDER_MODULE, "", arguments, parameters)

    datasets.load.dataset_module_factory = dataset_module_factory
    if hasattr(datasets, "inspect"):  # it has imported the function under its own name
        datasets.inspect.dataset_module_factory = dataset_module_factory


def _is_ours(path: Any) -> bool:
    """Claim every name under hfvision/ that is no local folder, so that an unknown one gets our message."""
    if not isinstance(path, str) or not path.startswith(NAMESPACE):
        return False
    return path.removeprefix(NAMESPACE) in CATALOG or not Path(path).exists()


@contextmanager
def explain_changed_internals(feature: str) -> Iterator[None]:
    """Turn a failure to find a private part of `datasets` into an ImportError that names the feature."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"{feature} cannot work with datasets {datasets.__version__}, which has changed a private part that it "
            f"needs ({error}). Upgrade hfvision, or make shards with hfvision.build and read them with hfvision.stream."
        ) from error
