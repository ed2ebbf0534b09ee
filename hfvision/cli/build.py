"""`hfvision build`."""

from typing import Annotated

import typer
from tqdm import tqdm

from hfvision import building
from hfvision.building.targets import open_target
from hfvision.cli.arguments import DataDir, Name, Progress, StorageOptions, dataset_options, parsed_storage_options
from hfvision.cli.messages import plain_messages
from hfvision.shards.manifest import Format, ImageCodec


def build(
    context: typer.Context,
    name: Name,
    data_dir: DataDir = None,
    out: Annotated[str | None, typer.Option(help="The folder or URL for the shards.  [default: shards/NAME]")] = None,
    format: Annotated[Format, typer.Option(help="The container.")] = "arrow",
    image_codec: Annotated[
        ImageCodec, typer.Option(help="tiled: lossless blocks, for crops of large images.")
    ] = "original",
    split: Annotated[list[str] | None, typer.Option(help="Only this split. May be repeated.")] = None,
    mirror: Annotated[str | None, typer.Option(help="Download from here in place of the official host.")] = None,
    shuffle: Annotated[bool, typer.Option(help="Store the rows in a fixed random order.")] = False,
    on_error: Annotated[building.OnError, typer.Option(help="skip: leave out what cannot be read.")] = "raise",
    shard_size: Annotated[str, typer.Option(help="Bytes, or such as 500MB.")] = building.DEFAULT_SHARD_SIZE,
    num_workers: Annotated[int | None, typer.Option(help="How many shards are written at once.")] = None,
    executor: Annotated[building.Executor, typer.Option(help="Threads here, or a Ray cluster.")] = "local",
    storage_option: StorageOptions = None,
    progress: Progress = True,
) -> None:
    """Write a dataset as shards, with their index, manifest and dataset card.

    The dataset's own options follow NAME as flags, such as --ann-file FILE and --image-dir DIR. For one value a
    split, repeat the flag: --ann-file train=a.json --ann-file validation=b.json. A list is repeated
    too, or given as JSON, as are true, false and null.
    """
    with plain_messages():
        options = dataset_options(name, context.args)
        storage_options = parsed_storage_options(storage_option or [])
        folder = building.build(
            name,
            data_dir,
            out,
            format,
            image_codec=image_codec,
            splits=split or None,
            shuffle=shuffle,
            on_error=on_error,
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
