"""What the commands share: their arguments, and how they tell of faults."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from hfvision.errors import DataWarning, printable
from hfvision.formats.registry.catalog import CATALOG, known_name

Name = Annotated[str, typer.Argument(metavar="NAME", help="A dataset or format from `hfvision list`.")]
DataDir = Annotated[Path | None, typer.Option(help="The dataset's folder. Without it, it is downloaded.")]
ShardFolder = Annotated[str, typer.Argument(metavar="FOLDER", help="A shard folder, or its URL.")]
StorageOptions = Annotated[
    list[str] | None, typer.Option(metavar="KEY=VALUE", help="For the file system of a URL. May be repeated.")
]
Progress = Annotated[bool, typer.Option(help="Show a progress bar.")]


def parsed_storage_options(pairs: list[str]) -> dict[str, Any]:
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


def dataset_options(name: str, words: list[str]) -> dict[str, Any]:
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
    options = {option: _option_value(values) for option, values in given.items()}
    CATALOG[known_name(name)].checked_options(name, options)  # before one of them can clash with an argument of ours
    return options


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
    """A user's mistake, or a full disk, ends in one line and exit code 1, not in a traceback."""
    with warnings.catch_warnings():
        warnings.simplefilter("always", DataWarning)
        warnings.showwarning = lambda message, *_, **__: typer.echo(f"Warning: {printable(message)}", err=True)
        try:
            yield
        except (ValueError, OSError, ImportError) as error:
            typer.echo(f"Error: {printable(error)}", err=True)
            raise typer.Exit(1) from None
