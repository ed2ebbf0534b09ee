"""Measure how fast others' shards stream in place, and how `index` and `write` grow with the rows."""

import argparse
import io
import multiprocessing
import random
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import datasets
import PIL.Image
import psutil
import pyarrow.parquet as pq
import webdataset

import hfvision
from hfvision import transforms as T

SHARDS = 8
RUNS = 11
ROWS_A_SHARD = 10_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "growth"])
    parser.add_argument("--data-dir", help="for speed: a COCO-format folder")
    parser.add_argument("--rows", type=int, default=20_000, help="for growth: the smaller count")
    arguments = parser.parse_args()
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.what == "speed":
            print_speed(arguments.data_dir, Path(scratch))
        else:
            print_growth(arguments.rows, Path(scratch))


def print_speed(data_dir: str, root: Path) -> None:
    """The light workload of the benchmark, in interleaved runs after one that warms up and fills the cache."""
    rows = datasets.concatenate_datasets(
        list(datasets.load_dataset("hfvision/coco_detection", data_dir=data_dir).values())
    )
    write_stock_shards(rows, root)
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=root))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    index, names = partial(hfvision.index, box_format="xywh", progress=False), f"train-{{0..{SHARDS - 1}}}"
    folders = {}
    for kind, suffix in (("tar", "tar"), ("parquet", "parquet"), ("snappy", "parquet")):
        folders[kind] = index(root / kind, root / f"{kind}-index")
        url = f"http://127.0.0.1:{server.server_port}/{kind}/{names}.{suffix}"
        folders[f"{kind} over HTTP"] = index(url, root / f"{kind}-http-index")
    own = hfvision.write(folders["tar"], root / "own", shard_size="16MB", progress=False)
    folders = {"own": own, "own over HTTP": f"http://127.0.0.1:{server.server_port}/own"} | folders
    light = T.Compose([T.RandomResizedCrop((640, 640), (0.3, 1)), T.RandomHorizontalFlip()])
    loaders = {
        name: hfvision.Loader(hfvision.stream(folder, cache_dir=root / "cache").shuffle(seed=0).map(light), 16, 2)
        for name, folder in folders.items()
    }
    orders = (random.Random(run).sample(list(loaders), len(loaders)) for run in range(1 + RUNS))
    runs = [{name: rate(loaders[name]) for name in order} for order in orders]
    for name in loaders:
        share = statistics.median(run[name] / run["own"] for run in runs[1:])
        median = statistics.median(run[name] for run in runs[1:])
        print(f"{name}: {median:.0f} samples a second, {share:.0%} of our own; {runs[0][name]:.0f} in the first pass")


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


def rate(loader: hfvision.Loader) -> float:
    start = time.perf_counter()
    return sum(len(batch.keys) for batch in loader) / (time.perf_counter() - start)


def write_stock_shards(rows: datasets.Dataset, root: Path) -> None:
    """Each shard has all the rows, under keys of its own."""
    for kind in ("tar", "parquet", "snappy"):
        (root / kind).mkdir()
    for shard in range(SHARDS):
        keys = [f"{shard}-{number}" for number in range(len(rows))]
        rows.remove_columns("key").add_column("key", keys).to_parquet(table := root / f"parquet/train-{shard}.parquet")
        pq.write_table(pq.read_table(table), root / f"snappy/train-{shard}.parquet", row_group_size=100)
        with webdataset.TarWriter(str(root / f"tar/train-{shard}.tar")) as tar:
            for key, row in zip(keys, rows.cast_column("image", datasets.Image(decode=False)), strict=True):
                tar.write({"__key__": key, "jpg": row["image"]["bytes"], "json": {"objects": row["objects"]}})


def print_growth(rows: int, root: Path) -> None:
    for count in (rows, 10 * rows):
        folder = root / str(count)
        for kind in ("tar", "parquet"):
            (folder / kind).mkdir(parents=True)
        for shard, start in enumerate(range(0, count, ROWS_A_SHARD)):
            numbers = range(start, min(start + ROWS_A_SHARD, count))
            with webdataset.TarWriter(str(folder / f"tar/{shard:05d}.tar")) as tar:
                for number in numbers:
                    tar.write({"__key__": str(number), "jpg": small_jpeg(number), "cls": number % 10})
            table = {"image": [{"bytes": small_jpeg(n)} for n in numbers], "label": [n % 10 for n in numbers]}
            stock = datasets.Dataset.from_dict(table).cast_column("image", datasets.Image())
            stock.to_parquet(folder / f"parquet/{shard:05d}.parquet")
        for job in (index_tars, index_parquet, write_items, write_stream):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                seconds, megabytes = fresh.submit(measured, job, folder, count).result()
            print(f"{job.__name__}, {count:,} rows: {seconds:.1f} s, {megabytes:.0f} MB")


def measured(job: Callable[[Path, int], None], folder: Path, count: int) -> tuple[float, float]:
    """The seconds, and the peak of private memory above that at the start."""

    def private() -> int:
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    before, start = private(), time.perf_counter()
    done, peaks = threading.Event(), [before]

    def watch() -> None:
        while not done.wait(0.05):
            peaks[0] = max(peaks[0], private())

    threading.Thread(target=watch, daemon=True).start()
    job(folder, count)
    done.set()
    return time.perf_counter() - start, (peaks[0] - before) / 1e6


def index_tars(folder: Path, count: int) -> None:
    hfvision.index(folder / "tar", folder / "tar-index", progress=False)


def index_parquet(folder: Path, count: int) -> None:
    hfvision.index(folder / "parquet", folder / "parquet-index", progress=False)


def write_items(folder: Path, count: int) -> None:
    items = (hfvision.ImageWithLabel(small_jpeg(number), number % 10) for number in range(count))
    hfvision.write(items, folder / "items", shard_size="20MB", progress=False)


def write_stream(folder: Path, count: int) -> None:
    hfvision.write(hfvision.stream(folder / "items"), folder / "stream", shard_size="20MB", progress=False)


@cache
def _jpeg() -> bytes:
    PIL.Image.linear_gradient("L").resize((64, 48)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def small_jpeg(number: int) -> bytes:
    """A comment makes each file another."""
    return _jpeg()[:2] + b"\xff\xfe\x00\x0a" + number.to_bytes(8) + _jpeg()[2:]


if __name__ == "__main__":
    main()
