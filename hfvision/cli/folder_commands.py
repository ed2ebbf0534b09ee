"""The commands on a shard folder: `export` and `verify`."""

from typing import Annotated

import typer

from hfvision.cli.common import Progress, ShardFolder, StorageOptions, parsed_storage_options, plain_messages
from hfvision.shards.folders import open_folder
from hfvision.shards.verifying import damaged_files
from hfvision.writing import exporting


def export(
    folder: ShardFolder,
    out: Annotated[str, typer.Option(metavar="DIR", help="A new or empty local folder.")],
    format: Annotated[exporting.ExportFormat, typer.Option(help="The format of the annotations.")] = "coco",
    split: Annotated[list[str] | None, typer.Option(help="Only this split. May be repeated.")] = None,
    storage_option: StorageOptions = None,
    progress: Progress = True,
) -> None:
    """Write a shard folder as COCO, VOC or YOLO. Warnings name what the format cannot hold."""
    with plain_messages():
        options = parsed_storage_options(storage_option or [])
        written = exporting.export(
            folder, out, format, splits=split or None, storage_options=options, progress=progress
        )
    typer.echo(f"Wrote {written}")


def verify(folder: ShardFolder, storage_option: StorageOptions = None, progress: Progress = True) -> None:
    """Check the size and the checksum of every file of a shard folder. The exit code is 1 if any is damaged."""
    with plain_messages():
        shards = open_folder(folder, parsed_storage_options(storage_option or []))
        manifest = shards.manifest()
        problems = list(damaged_files(shards, manifest, progress))
    for problem in problems:
        typer.echo(f"Error: {problem}", err=True)
    count = len({file.path for file in manifest.files()})
    typer.echo(f"{len(problems)} of {count} files are damaged." if problems else f"All {count} files are intact.")
    raise typer.Exit(1 if problems else 0)
