"""The commands that write, check and compile. `info` and `show` have files of their own.

A kernel is compiled for the types of its arguments, down to whether an array can be written. So the kernels are not
listed here, but reached as a user reaches them, by streams of a few generated images.
"""

import json
import tempfile
from pathlib import Path
from typing import Annotated, Any, get_args

import cv2
import numpy as np
import typer
from tqdm import tqdm

import hfvision
from hfvision import kernel_cache
from hfvision import transforms as T
from hfvision.checks import SHOWN_OF_A_KIND, as_text, damaged_files, listed_files
from hfvision.cli.common import (
    DataDir,
    Name,
    ProgressOption,
    ShardFolder,
    StorageOptions,
    name_and_words,
    parse_dataset_options,
    parse_storage_options,
    plain_messages,
)
from hfvision.formats.common.report import OnError
from hfvision.formats.registry import CATALOG
from hfvision.parallel import Executor
from hfvision.shards.folders import open_folder
from hfvision.shards.manifest import Format, ImageCodec
from hfvision.shards.writer import DEFAULT_SHARD_SIZE
from hfvision.window import Window
from hfvision.writer.export import ExportFormat
from hfvision.writer.index import add_seek_tables
from hfvision.writer.transaction import Mode

_PixelsOption = Annotated[str | None, typer.Option(metavar="[rgb|native]", help="native: keep all bands and bits.")]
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
    split: Annotated[list[str] | None, typer.Option(help="Only this split. May be repeated.")] = None,
    mirror: Annotated[str | None, typer.Option(help="Download from here in place of the official host.")] = None,
    shuffle: Annotated[bool, typer.Option(help="Store the rows in a fixed random order.")] = False,
    on_error: Annotated[OnError, typer.Option(help="skip: leave out what cannot be read.")] = "raise",
    shard_size: Annotated[str, typer.Option(help="Bytes, or such as 500MB.")] = DEFAULT_SHARD_SIZE,
    seek_tables: _SeekTablesOption = True,
    num_workers: Annotated[int | None, typer.Option(help="How many shards are written at once.")] = None,
    executor: Annotated[Executor, typer.Option(help="Threads here, or a Ray cluster.")] = "local",
    storage_option: StorageOptions = None,
    progress: ProgressOption = True,
) -> None:
    """Write a dataset as shards, with their index, manifest and dataset card.

    The dataset's own options follow NAME as flags, such as --ann-file FILE and --image-dir DIR. For one value a
    split, repeat the flag: --ann-file train=a.json --ann-file validation=b.json. A list is repeated
    too, or given as JSON, as are true, false and null.
    """
    with plain_messages():
        name, words = name_and_words(name, context.args)
        options = parse_dataset_options(name, words)
        storage_options = parse_storage_options(storage_option or [])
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
    on_error: Annotated[OnError, typer.Option(help="skip: leave out what cannot be read.")] = "raise",
    seek_tables: _SeekTablesOption = True,
    num_workers: Annotated[int | None, typer.Option(help="How many files are read at once.")] = None,
    executor: Annotated[Executor, typer.Option(help="Threads here, or a Ray cluster.")] = "local",
    storage_option: StorageOptions = None,
    progress: ProgressOption = True,
) -> None:
    """Make others' shards a stream where they lie, or join shard folders. No image is copied."""
    with plain_messages():
        pairs = [pair.partition("=") for pair in column or ()]
        if not all(equals for _, equals, _ in pairs):
            raise ValueError("--column takes ROLE=NAME, such as captions=txt. For images alone, give label=.")
        storage_options = parse_storage_options(storage_option or [])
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
        count = add_seek_tables(folder, num_workers, parse_storage_options(storage_option or []), progress)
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
        name, words = name_and_words(name, context.args)
        options = parse_dataset_options(name, words)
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
    split: Annotated[list[str] | None, typer.Option(help="Only this split. May be repeated.")] = None,
    storage_option: StorageOptions = None,
    progress: ProgressOption = True,
) -> None:
    """Write a shard folder as COCO, VOC, YOLO, DOTA, MOT, GeoJSON or class folders. Warnings name what is lost."""
    with plain_messages():
        options = parse_storage_options(storage_option or [])
        written = hfvision.export(folder, out, format, splits=split or None, storage_options=options, progress=progress)
    typer.echo(f"Wrote {written}")


def verify(folder: ShardFolder, storage_option: StorageOptions = None, progress: ProgressOption = True) -> None:
    """Check the size and the checksum of every file of a shard folder. The exit code is 1 if any is damaged."""
    with plain_messages():
        shards = open_folder(folder, parse_storage_options(storage_option or []))
        manifest = shards.manifest()
        problems = list(damaged_files(shards, manifest, progress))
    for problem in problems:
        typer.echo(f"Error: {problem}", err=True)
    count = len(listed_files(shards, manifest))
    typer.echo(f"{len(problems)} of {count} files are damaged." if problems else f"All {count} files are intact.")
    raise typer.Exit(1 if problems else 0)


_IMAGES = 4


def compile_kernels() -> None:
    """Compile all kernels now, such as for a container image. They are for this kind of processor."""
    with plain_messages():
        call_all_kernels()
        if kernel_cache.unsaved:
            folders = " or ".join(map(str, kernel_cache.cache_folders()))
            raise OSError(f"The kernels cannot be saved in {folders}. Set NUMBA_CACHE_DIR to a folder with room.")
    typer.echo("All kernels are compiled.")


def call_all_kernels() -> None:
    """Call each kernel in the ways that streams do. A test fails if one is left out."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        photos = _write_coco(folder / "coco")
        for format in get_args(Format):
            _stream_objects(folder / "coco", folder / format, format)
        _stream_tiny_images(folder / "tiny")
        _pack_for_gpu(photos[0].read_bytes())


def _write_coco(folder: Path) -> list[Path]:
    folder.mkdir()
    photos = [folder / f"{number}.jpg" for number in range(_IMAGES)]
    images, annotations = [], []
    for number, photo in enumerate(photos):
        noise = np.random.default_rng(number).integers(90, 160, (120, 160, 3), np.uint8)
        photo.write_bytes(cv2.imencode(".jpg", noise)[1].tobytes())  # a plain one is too short for a seek table
        images.append({"id": number, "file_name": photo.name, "height": 120, "width": 160})
        shape = {"bbox": [20, 10, 90, 80], "area": 3600, "segmentation": [[20, 10, 110, 10, 20, 90]]}
        annotations.append({"id": number, "image_id": number, "category_id": 1, "iscrowd": 0, **shape})
    coco = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "thing"}]}
    (folder / "train.json").write_text(json.dumps(coco))
    return photos


def _stream_objects(source: Path, out: Path, format: Format) -> None:
    files: dict[str, Any] = {"ann_file": "train.json", "image_dir": "."}
    stream = hfvision.stream(
        hfvision.build("coco_segmentation", source, out / "masks", format, progress=False, **files)
    )
    boxes = hfvision.stream(hfvision.build("coco_detection", source, out / "boxes", format, progress=False, **files))
    augment = T.Compose([T.RandomResizedCrop(64), T.RandomRotation((10, 20)), T.ColorJitter(0.2, 0.2, 0.2, 0.1)])
    for variant in (
        stream,
        boxes.map(T.FilterObjects()),
        stream.map(T.FilterObjects()),
        stream.balance(),
        stream.tile(80, keep_empty=0),
        stream.filter(lambda info: len(info["boxes"])),
    ):
        _load(variant.shuffle(seed=0).map(augment))
    _load(stream)
    metric = hfvision.CocoMetric(boxes)
    for batch in hfvision.Loader(boxes, 2):
        metric.update(batch, [target | {"scores": np.ones(1)} for target in batch.targets])
    metric.compute()
    _load(stream.map(T.Resize(45)))  # which is smoothed
    augment(stream[0], rng=0).image  # noqa: B018


def _stream_tiny_images(out: Path) -> None:
    label = hfvision.Label(0)
    items = [hfvision.ImageWithLabel(np.full((8, 8, 3), number, np.uint8), label) for number in range(_IMAGES)]
    stream = hfvision.stream(hfvision.write(items, out, progress=False))
    _load(stream.repeat(16).shuffle(seed=0).map(T.RandomCrop(8, padding=1)), batch_size=64)


def _load(stream: "hfvision.Stream[Any]", batch_size: int = 2) -> None:
    for _ in hfvision.Loader(stream, batch_size):
        pass


def _pack_for_gpu(jpeg: bytes) -> None:
    """Call the one kernel that a stream reaches only with a GPU, which the machine that builds an image may lack."""
    from hfvision.codecs.jpeg.regions import pack

    pack(np.frombuffer(jpeg, np.uint8), np.zeros(0, np.uint8), Window(0, 0, 1, 1), 1)
