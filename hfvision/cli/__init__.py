"""The `hfvision` command."""

from typing import Annotated

import typer

import hfvision
from hfvision.cli import commands, info, show, verify

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(hfvision.__version__)
        raise typer.Exit


@app.callback()
def main(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Turn annotated images into shards that stream into training."""


# A dataset's own options follow its name as flags that only the dataset knows.
_WITH_DATASET_OPTIONS = {"allow_extra_args": True, "ignore_unknown_options": True}

app.command("list")(commands.list_datasets)
app.command(context_settings=_WITH_DATASET_OPTIONS)(commands.build)
app.command(context_settings=_WITH_DATASET_OPTIONS)(commands.check)
app.command()(commands.index)
app.command()(commands.seek_tables)
app.command()(verify.verify)
app.command(context_settings=_WITH_DATASET_OPTIONS)(info.info)
app.command(context_settings=_WITH_DATASET_OPTIONS)(show.show)
app.command()(commands.export)
app.command("compile")(commands.compile_kernels)
