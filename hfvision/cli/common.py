"""What the commands share: their arguments, how they tell of faults, and the rows that they look at."""

import json
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from hfvision.data.metainfo import Metainfo
from hfvision.errors import DataError, DataWarning, printable
from hfvision.formats.common.records import Contents, Record
from hfvision.formats.common.report import Reporter
from hfvision.formats.registry import AUTO, CATALOG, NAMESPACE, SourceDataset, known_name
from hfvision.shards.folders import open_folder
from hfvision.shards.schema import Row, image_columns
from hfvision.streams.sources.shard_reader import ShardReader
from hfvision.streams.stages.base import Partition
from hfvision.writer.build_tasks import with_rasters
from hfvision.writer.on_demand import list_unless_ours

Name = Annotated[str, typer.Argument(metavar="NAME", help="A dataset or format from `hfvision list`, or auto.")]
DataDir = Annotated[Path | None, typer.Option(help="The dataset's folder. Without it, it is downloaded.")]
ShardFolder = Annotated[str, typer.Argument(metavar="FOLDER", help="A shard folder, or its URL.")]
StorageOptions = Annotated[
    list[str] | None, typer.Option(metavar="KEY=VALUE", help="For the file system of a URL. May be repeated.")
]
SplitsOption = Annotated[list[str] | None, typer.Option(help="Only this split. May be repeated.")]
ProgressOption = Annotated[bool, typer.Option(help="Show a progress bar.")]
FolderOrName = Annotated[
    str,
    typer.Argument(metavar="FOLDER|NAME", help="A folder, a URL of shards, or a name from `hfvision list`."),
]
SourceDir = Annotated[Path | None, typer.Option(help="With NAME: the dataset's folder.")]


def parse_storage_options(pairs: list[str] | None) -> dict[str, Any]:
    """Parse KEY=VALUE pairs. A value is JSON where it can be, as in anon=true, and otherwise text."""
    options = {}
    for pair in pairs or ():
        key, equals, value = pair.partition("=")
        if not equals:
            raise ValueError("--storage-option takes KEY=VALUE, such as endpoint_url=https://example.com.")
        try:
            options[key] = json.loads(value)
        except json.JSONDecodeError:
            options[key] = value
    return options


def _name_and_words(first: str, words: list[str]) -> tuple[str, list[str]]:
    """Separate the dataset's name from its options. Without a NAME, the first option has been taken for it."""
    return ("auto", [first, *words]) if first.startswith("--") else (first, words)


def parse_dataset(first: str, words: list[str]) -> tuple[str, dict[str, Any]]:
    """Return a dataset's name and options, from `--some-option value` or `--some-option=value`.

    Values of the form KEY=VALUE make a dict.
    """
    name, words = _name_and_words(first, words)
    given: dict[str, list[str]] = {}
    rest = iter(words)
    for word in rest:
        flag, equals, attached = word.partition("=")
        if not flag.startswith("--"):
            # Without its value, which may be a secret that lacks its --storage-option.
            raise ValueError(f"Unexpected argument {flag + equals!r}. Options have the form --option VALUE.")
        if (value := attached if equals else next(rest, None)) is None:
            raise ValueError(f"{flag} is unknown, or lacks its value. See --help.")
        given.setdefault(flag[2:].replace("-", "_"), []).append(value)
    options = {option: _option_value(values) for option, values in given.items()}
    if (declaration := CATALOG[known_name(name)]) is not AUTO:
        declaration.parse_options(name, options)  # before one of them can clash with an argument of ours
    return name, options


def _option_value(values: list[str]) -> Any:
    pairs = [value.partition("=") for value in values]
    if all(equals and key.replace("_", "").isalnum() for key, equals, _ in pairs):
        return {key: value for key, _, value in pairs}
    if len(values) > 1:
        return values
    try:
        return json.loads(values[0]) if values[0].startswith(("[", "{")) or values[0] == "null" else values[0]
    except json.JSONDecodeError:
        return values[0]


@contextmanager
def plain_messages() -> Iterator[None]:
    """Print warnings and errors as single lines. An error exits with 1, and shows no traceback."""
    with warnings.catch_warnings():
        warnings.simplefilter("always", DataWarning)
        warnings.showwarning = lambda message, *_, **__: typer.echo(f"Warning: {printable(message)}", err=True)
        try:
            yield
        except (ValueError, OSError, ImportError) as error:
            typer.echo(f"Error: {printable(error)}", err=True)
            raise typer.Exit(1) from None


class SplitRows(NamedTuple):
    """A split's rows. `row` reads one by position, with its images unread. For a source, `nbytes` is an estimate."""

    metainfo: Metainfo
    length: int
    nbytes: int
    row: Callable[[int], Row]


def open_splits(
    source: str,
    data_dir: Path | None,
    words: list[str],
    splits: Sequence[str] | None,
    storage_options: list[str] | None,
) -> dict[str, SplitRows]:
    """Open the given splits, or all, of a shard folder or a source. `words` are the dataset's own options."""
    source, words = _name_and_words(source, words)
    if data_dir is None and Path(source).is_dir() and list_unless_ours(open_folder(source, {})):
        data_dir = Path(source)
        source = "auto"
    if data_dir is not None:
        name, options = parse_dataset(source, words)
        dataset = SourceDataset.open(name, data_dir, options)
        contents = (dataset.only(splits) if splits else dataset).contents
        return {name: _source_rows(contents, records) for name, records in contents.splits.items()}
    if source.removeprefix(NAMESPACE) in CATALOG and not Path(source).exists():
        raise DataError(f"{source} needs --data-dir DIR, the folder that holds the dataset. Or give a shard folder.")
    if words:
        raise ValueError(f"A shard folder takes no {words[0].partition('=')[0]!r}. See --help.")
    folder = open_folder(source, parse_storage_options(storage_options))
    readers = (ShardReader(folder, name) for name in splits or folder.manifest().splits)
    return {reader.split: _shard_rows(reader) for reader in readers}


def _source_rows(contents: Contents, records: Sequence[Record]) -> SplitRows:
    def load_row(position: int) -> Row:
        return with_rasters(records[position].load(Reporter()), image_columns(contents.features), contents.metainfo)

    return SplitRows(contents.metainfo, len(records), sum(record.nbytes for record in records), load_row)


def _shard_rows(reader: ShardReader) -> SplitRows:
    blocks = Partition(reader.shard_rows)
    nbytes = sum(shard.bytes for shard in reader.shards)
    return SplitRows(reader.metainfo, int(reader.shard_rows.sum()), nbytes, lambda at: reader.row(*blocks.find(at)))
