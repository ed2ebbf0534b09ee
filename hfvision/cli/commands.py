"""The commands that only pass their arguments on. `info`, `show` and `verify` have files of their own."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from tqdm import tqdm

import hfvision
from hfvision import kernel_cache
from hfvision.checks import SHOWN_OF_A_KIND, as_text
from hfvision.cli.common import (
    DataDir,
    Name,
    ProgressOption,
    ShardFolder,
    SplitsOption,
    StorageOptions,
    parse_dataset,
    parse_storage_options,
    plain_messages,
)
from hfvision.cli.compile import call_all_kernels
from hfvision.formats.common.report import OnError
from hfvision.formats.registry import CATALOG
from hfvision.parallel import Executor
from hfvision.shards.folders import open_folder
from hfvision.shards.manifest import Format, ImageCodec
from hfvision.shards.writer import DEFAULT_SHARD_SIZE
from hfvision.writer.export import ExportFormat
from hfvision.writer.index import add_seek_tables
from hfvision.writer.transaction import Mode

_PixelsOption = Annotated[str | None, typer.Option(metavar="[rgb|native]", help="native: keep all bands and bits.")]
_OnErrorOption = Annotated[OnError, typer.Option(help="skip: leave out what cannot be read.")]
_ExecutorOption = Annotated[Executor, typer.Option(help="Threads here, or a Ray cluster.")]
_SeekTablesOption = Annotated[bool, typer.Option(help="Make the tables with which JPEGs are decoded by region.")]


def build(
    context: typer.Context,
    name: Name = "auto",
    data_dir: DataDir = None,
    out: Annotated[str | None, typer.Option(help="The folder or URL for the shards.  [default: shards/NAME]")] = None,
    format: Annotated[Format | None, typer.Option(help="The container.  [default: arrow]")] = None,
    overwrite: Annotated[bool, typer.Option(help="Replace rows that this build cannot make again.")] = False,
    image_codec: Annotated[
        ImageCodec | None, typer.Option(help="tiled: lossless blocks, for crops of large images.  [default: original]")
    ] = None,
    max_size: Annotated[int | None, typer.Option(help="Shrink images to this many pixels on the longer side.")] = None,
    pixels: _PixelsOption = None,
    in_place: Annotated[
        bool | None, typer.Option(help="Leave TIFFs where they are.  [default: slides and the largest]")
    ] = None,
    split: SplitsOption = None,
    mirror: Annotated[str | None, typer.Option(help="Download from here in place of the official host.")] = None,
    shuffle: Annotated[bool, typer.Option(help="Store the rows in a fixed random order.")] = False,
    on_error: _OnErrorOption = "raise",
    shard_size: Annotated[str, typer.Option(help="Bytes, or such as 500MB.")] = DEFAULT_SHARD_SIZE,
    seek_tables: _SeekTablesOption = True,
    num_workers: Annotated[int | None, typer.Option(help="How many shards are written at once.")] = None,
    executor: _ExecutorOption = "local",
    storage_option: StorageOptions = None,
    progress: ProgressOption = True,
) -> None:
    """Write a dataset as shards, with their index, manifest and dataset card.

    The dataset's own options follow NAME as flags, such as --ann-file FILE and --image-dir DIR. For one value a
    split, repeat the flag: --ann-file train=a.json --ann-file validation=b.json. A list is repeated
    too, or given as JSON, as are true, false and null.
    """
    with plain_messages():
        name, options = parse_dataset(name, context.args)
        storage_options = parse_storage_options(storage_option)
        folder = hfvision.build(
            name,
            data_dir,
            out,
            format,
            overwrite=overwrite,
            image_codec=image_codec,
            max_size=max_size,
            pixels=pixels,  # type: ignore[arg-type]
            in_place=in_place,
            splits=split or None,
            shuffle=shuffle,
            on_error=on_error,
            shard_size=shard_size,
            seek_tables=seek_tables,
            num_workers=num_workers,
            executor=executor,
            storage_options=storage_options,
            progress=progress,
            mirror=mirror,
            **options,
        )
        _summarize(folder, storage_options)


def index(
    source: Annotated[
        list[str], typer.Argument(help="Tars, Parquet, Arrow or TIFFs: folders, files, URLs or patterns.")
    ],
    out: Annotated[str, typer.Option(help="The folder or URL for the indexes and the manifest.")],
    split: Annotated[str | None, typer.Option(help="The split's name.  [default: as the files are named]")] = None,
    column: Annotated[
        list[str] | None,
        typer.Option("--column", "--columns", metavar="ROLE=NAME", help="Such as label=json.label. May be repeated."),
    ] = None,
    classes: Annotated[list[str] | None, typer.Option(help="The name of each label in turn, or a JSON list.")] = None,
    box_format: Annotated[str | None, typer.Option(help="xywh, xyxy or cxcywh.")] = None,
    normalized_boxes: Annotated[bool, typer.Option(help="The boxes run from 0 to 1.")] = False,
    reduce_zero_label: Annotated[bool, typer.Option(help="0 in a mask means no class.")] = False,
    pixels: _PixelsOption = None,
    mode: Annotated[
        Mode | None, typer.Option(help="append: add the unlisted files. overwrite: list only these.")
    ] = None,
    on_error: _OnErrorOption = "raise",
    seek_tables: _SeekTablesOption = True,
    num_workers: Annotated[int | None, typer.Option(help="How many files are read at once.")] = None,
    executor: _ExecutorOption = "local",
    storage_option: StorageOptions = None,
    progress: ProgressOption = True,
) -> None:
    """Make others' shards a stream where they lie, or join shard folders. No image is copied."""
    with plain_messages():
        pairs = [pair.partition("=") for pair in column or ()]
        if not all(equals for _, equals, _ in pairs):
            raise ValueError("--column takes ROLE=NAME, such as captions=txt. For images alone, give label=.")
        storage_options = parse_storage_options(storage_option)
        folder = hfvision.index(
            source,
            out,
            split,
            columns={role: name or None for role, _, name in pairs},
            classes=json.loads(classes[0]) if classes and classes[0].startswith("[") else classes or None,
            box_format=box_format,
            normalized_boxes=normalized_boxes,
            reduce_zero_label=reduce_zero_label,
            pixels=pixels,  # type: ignore[arg-type]
            mode=mode,
            on_error=on_error,
            seek_tables=seek_tables,
            num_workers=num_workers,
            executor=executor,
            storage_options=storage_options,
            progress=progress,
        )
        _summarize(folder, storage_options)


def seek_tables(
    folder: ShardFolder,
    num_workers: Annotated[int | None, typer.Option(help="How many shards are read at once.")] = None,
    storage_option: StorageOptions = None,
    progress: ProgressOption = True,
) -> None:
    """Add the tables with which JPEGs are decoded by region. Shards, batches and saved states stay as they are."""
    with plain_messages():
        count = add_seek_tables(folder, num_workers, parse_storage_options(storage_option), progress)
    typer.echo(f"Added seek tables to {count} shard(s).")


def _summarize(folder: Path | str, storage_options: dict[str, Any]) -> None:
    written = open_folder(folder, storage_options)
    manifest = written.manifest()
    for split_name, stored in manifest.splits.items():
        size = tqdm.format_sizeof(stored.bytes, "B")
        typer.echo(f"{split_name}: {stored.rows} rows in {len(stored.shards)} shard(s), {size}")
    typer.echo(f"Wrote {folder if isinstance(folder, Path) else written}")


def check(
    context: typer.Context,
    name: Name = "auto",
    data_dir: DataDir = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too, and demand all VOC fields.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print all findings as JSON.")] = False,
    everything: Annotated[bool, typer.Option("--all", help=f"Print more than {SHOWN_OF_A_KIND} of a kind.")] = False,
    progress: ProgressOption = True,
) -> None:
    """Report all that is wrong or suspect in a dataset's own files. Every image is decoded.

    The dataset's own options follow NAME as flags, as for build. The exit code is 1 if there are errors, or with
    --strict any findings.
    """
    with plain_messages():
        name, options = parse_dataset(name, context.args)
        report = hfvision.check(name, data_dir, strict=strict, progress=progress, **options)
    most = None if everything else SHOWN_OF_A_KIND
    typer.echo(json.dumps(report.to_dict(), indent=2) if as_json else as_text(report, most))
    raise typer.Exit(0 if report.ok else 1)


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


def export(
    folder: ShardFolder,
    out: Annotated[str, typer.Option(metavar="DIR", help="A new or empty local folder.")],
    format: Annotated[ExportFormat, typer.Option(help="The format of the annotations.")] = "coco",
    split: SplitsOption = None,
    storage_option: StorageOptions = None,
    progress: ProgressOption = True,
) -> None:
    """Write a shard folder as COCO, VOC, YOLO, DOTA, MOT, GeoJSON or class folders. Warnings name what is lost."""
    with plain_messages():
        options = parse_storage_options(storage_option)
        written = hfvision.export(folder, out, format, splits=split or None, storage_options=options, progress=progress)
    typer.echo(f"Wrote {written}")


def compile_kernels() -> None:
    """Compile all kernels now, such as for a container image. They are for this kind of processor."""
    with plain_messages():
        call_all_kernels()
        if kernel_cache.unsaved:
            folders = " or ".join(map(str, kernel_cache.cache_folders()))
            raise OSError(f"The kernels cannot be saved in {folders}. Set NUMBA_CACHE_DIR to a folder with room.")
    typer.echo("All kernels are compiled.")
