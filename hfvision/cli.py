"""The `hfvision` command."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer
from tqdm import tqdm

from hfvision import building
from hfvision.builders.catalog import CATALOG, known_name
from hfvision.building.targets import open_target
from hfvision.errors import DataWarning
from hfvision.shards.folders import open_folder
from hfvision.shards.verifying import damaged_files
from hfvision.shards.manifest import Format, ImageCodec

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(version("hfvision"))
        raise typer.Exit


@app.callback()
def main(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Turn annotated images into shards that stream into training."""


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def build(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="NAME", help="A dataset or format from `hfvision list`.")],
    data_dir: Annotated[Path | None, typer.Option(help="The dataset's folder. Without it, it is downloaded.")] = None,
    out: Annotated[str | None, typer.Option(help="The folder or URL for the shards.  [default: shards/NAME]")] = None,
    format: Annotated[Format, typer.Option(help="The container.")] = "arrow",
    image_codec: Annotated[
        ImageCodec, typer.Option(help="tiled: lossless blocks, for crops of large images.")
    ] = "original",
    split: Annotated[list[str] | None, typer.Option(help="Only this split. May be repeated.")] = None,
    mirror: Annotated[str | None, typer.Option(help="Download from here in place of the official host.")] = None,
    shard_size: Annotated[str, typer.Option(help="Bytes, or such as 500MB.")] = building.DEFAULT_SHARD_SIZE,
    num_workers: Annotated[int | None, typer.Option(help="How many shards are written at once.")] = None,
    executor: Annotated[building.Executor, typer.Option(help="Threads here, or a Ray cluster.")] = "local",
    storage_option: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="For the file system of --out. May be repeated.")
    ] = None,
    progress: Annotated[bool, typer.Option(help="Show a progress bar.")] = True,
) -> None:
    """Write a dataset as shards, with their index, manifest and dataset card.

    The dataset's own options follow NAME as flags, such as --ann-file FILE and --image-dir DIR. For one value a
    split, repeat the flag: --ann-file train=a.json --ann-file validation=b.json. A list is repeated
    too, or given as JSON, as are true, false and null.
    """
    with _plain_messages():
        options = _dataset_options(context.args)
        CATALOG[known_name(name)].checked_options(
            name, options
        )  # before one of them can clash with an argument of build
        storage_options = _storage_options(storage_option or [])
        folder = building.build(
            name,
            data_dir,
            out,
            format,
            image_codec=image_codec,
            splits=split or None,
            shard_size=shard_size,
            num_workers=num_workers,
            executor=executor,
            storage_options=storage_options,
            progress=progress,
            mirror=mirror,
            **options,
        )
        target = open_target(folder, storage_options)
        manifest = target.manifest()
    for split_name, stored in manifest.splits.items():
        rows, size = sum(shard.rows for shard in stored.shards), sum(shard.bytes for shard in stored.shards)
        typer.echo(f"{split_name}: {rows} rows in {len(stored.shards)} shard(s), {tqdm.format_sizeof(size, 'B')}")
    typer.echo(f"Wrote {target}")


@app.command()
def verify(
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="A shard folder, or its URL.")],
    progress: Annotated[bool, typer.Option(help="Show a progress bar.")] = True,
) -> None:
    """Check the size and the checksum of every file of a shard folder. The exit code is 1 if any is damaged."""
    with _plain_messages():
        shards = open_folder(folder)
        manifest = shards.manifest()
        problems = list(damaged_files(shards, manifest, progress))
    for problem in problems:
        typer.echo(f"Error: {problem}", err=True)
    count = len({file.path for file in manifest.files()})
    typer.echo(f"{len(problems)} of {count} files are damaged." if problems else f"All {count} files are intact.")
    raise typer.Exit(1 if problems else 0)


@app.command("list")
def list_datasets() -> None:
    """Show every dataset and format with its task, official splits and options."""
    rows = [("NAME", "TASK", "SPLITS", "DOWNLOAD", "OPTIONS")]
    for name, declaration in CATALOG.items():
        splits = declaration.splits or declaration.official_splits({}) or ["as found"]
        download = "yes" if declaration.downloads else "by hand" if declaration.how_to_get else "-"
        rows.append((name, declaration.task, ", ".join(splits), download, ", ".join(declaration.option_types()) or "-"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        typer.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _storage_options(pairs: list[str]) -> dict[str, Any]:
    """A value is JSON where it can be, as in anon=true, and otherwise text."""
    options = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise ValueError("--storage-option takes KEY=VALUE, such as endpoint_url=https://example.com.")
        try:
            options[key] = json.loads(value)
        except json.JSONDecodeError:
            options[key] = value
    return options


def _dataset_options(words: list[str]) -> dict[str, Any]:
    """From `--some-option value` and `--some-option=value`. Values of the form KEY=VALUE make a dict."""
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
    return {option: _option_value(values) for option, values in given.items()}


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
def _plain_messages() -> Iterator[None]:
    """A user's mistake, or a full disk, ends in one line and exit code 1, not in a traceback."""
    with warnings.catch_warnings():
        warnings.simplefilter("always", DataWarning)
        warnings.showwarning = lambda message, *_, **__: typer.echo(f"Warning: {message}", err=True)
        try:
            yield
        except (ValueError, OSError, ImportError) as error:
            typer.echo(f"Error: {error}", err=True)
            raise typer.Exit(1) from None
