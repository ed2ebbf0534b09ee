"""`hfvision verify`."""

import typer

from hfvision.cli.arguments import Progress, ShardFolder, StorageOptions, parsed_storage_options
from hfvision.cli.messages import plain_messages
from hfvision.shards.folders import open_folder
from hfvision.shards.verifying import damaged_files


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
