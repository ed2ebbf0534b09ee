"""`hfvision export`."""

from typing import Annotated

import typer

from hfvision import exporting
from hfvision.cli.arguments import Progress, ShardFolder, StorageOptions, parsed_storage_options
from hfvision.cli.messages import plain_messages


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
