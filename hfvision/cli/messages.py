"""How commands speak of faults."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from hfvision.errors import DataWarning, printable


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
