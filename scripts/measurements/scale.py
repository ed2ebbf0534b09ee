"""Measure what a very large index costs, and how well data that is sorted by class is mixed."""

import argparse
import hashlib
import io
import multiprocessing
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.compute as pc

import hfvision
from hfvision import Loader
from hfvision.shards.index import table_bytes
from hfvision.shards.manifest import MANIFEST_NAME, Split, StoredFile, read_manifest
from hfvision.streams.stages.base import Stage
from hfvision.streams.stages.select import Shuffled

ROWS = 2000
BATCH_SIZE = 64
SERVER = """
from http.server import SimpleHTTPRequestHandler as Handler, ThreadingHTTPServer as Server
Handler.protocol_version, Handler.disable_nagle_algorithm, Server.request_queue_size = "HTTP/1.1", True, 64
print((server := Server(("127.0.0.1", 0), Handler)).server_port)
server.serve_forever()
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["start", "chores", "mixing", "remote"])
    parser.add_argument("--shards", type=int, default=50_000, help=f"of {ROWS} samples each")
    parser.add_argument("--boxes", type=int, default=7, help="in an average sample")
    arguments = parser.parse_args()
    if arguments.what == "mixing":
        print_mixing()
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = generate(Path(scratch), arguments.shards, arguments.boxes, distinct_keys=arguments.what != "start")
        if arguments.what == "start":
            measure_start(folder)
        elif arguments.what == "remote":
            measure_remote(folder)
        else:
            stream = hfvision.stream(folder)
            labels = pc.list_value_length(pc.field("labels"))
            methods: dict[str, Callable[[], object]] = {
                "filter by width": lambda: stream.filter(pc.field("width") > 30),
                "filter by objects": lambda: stream.filter(labels > 1),
                "balance": stream.balance,
                "hold_out": lambda: stream.hold_out(0.2),
                "hold_out by class": lambda: stream.hold_out(0.2, stratify=True),
                "tile": lambda: stream.tile(24),
                "tile with keep_empty": lambda: stream.tile(24, keep_empty=0.1),
            }
            for name, method in methods.items():
                with measured(f"{name}, of {len(stream):,} samples") as kept:
                    kept.append(method())


def generate(root: Path, count: int, mean_boxes: int, distinct_keys: bool) -> Path:
    """Every shard is a link to one real file. So is every index, unless the keys must differ."""
    PIL.Image.effect_noise((40, 24), 50).save(file := io.BytesIO(), "PNG")
    boxes = np.array([[n % 30, 2, n % 30 + 8, 7] for n in range(2 * mean_boxes)])
    counts = (row % (len(boxes) + 1) for row in range(ROWS))
    targets = (hfvision.BoxTarget(boxes[:own], range(own), (24, 40)) for own in counts)
    items = (hfvision.ImageWithBoxes(file.getvalue(), target) for target in targets)
    folder = Path(hfvision.write(items, root / "shards", progress=False))
    manifest = read_manifest(folder / MANIFEST_NAME)
    (first,) = manifest.splits["train"].shards
    rows, shards = pa.ipc.open_file(folder / first.index.path).read_all(), []
    for number in range(1, count + 1):
        shard, index = (
            msgspec.structs.replace(own, path=own.path.replace("00000", f"{number:05d}"))
            for own in (first, first.index)
        )
        (folder / shard.path).symlink_to(folder / first.path)
        if distinct_keys:
            data = table_bytes(with_own_keys(rows, number))
            (folder / index.path).write_bytes(data)
            index = StoredFile(index.path, len(data), hashlib.sha256(data).hexdigest())
        else:
            (folder / index.path).symlink_to(folder / first.index.path)
        shards.append(msgspec.structs.replace(shard, index=index))
    manifest.splits["train"] = Split(tuple(shards))
    (folder / MANIFEST_NAME).write_bytes(manifest.to_bytes())
    return folder


def with_own_keys(rows: pa.Table, shard: int) -> pa.Table:
    """And with its own checksums, so that no image counts as a copy."""
    numbers = np.arange(shard * ROWS, (shard + 1) * ROWS)
    image = rows["image"].combine_chunks()
    fields = [pa.array(2 * numbers, pa.uint64()) if own.name == "xxh3" else image.field(own.name) for own in image.type]
    rows = rows.set_column(0, "key", pa.array([f"{number:012d}.jpg" for number in numbers.tolist()]))
    return rows.set_column(1, "image", pa.StructArray.from_arrays(fields, fields=list(image.type)))


def measure_start(folder: Path) -> None:
    def loader(**options: int) -> Loader:
        return Loader(hfvision.stream(folder).shuffle(seed=0), BATCH_SIZE, num_workers=2, **options)

    with measured("first batch") as kept:
        kept.append(first := loader())
        next(iter(first))
    state = first.state_dict() | {"epoch": 3, "step": len(first) * 9 // 10}
    del first, kept[:]
    with measured("resume at 90% of an epoch") as kept:
        kept.append(resumed := loader())
        resumed.load_state_dict(state)
        next(iter(resumed))


def measure_remote(folder: Path) -> None:
    """The server is another process on this machine."""
    command = [sys.executable, "-u", "-c", SERVER]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            url = f"http://127.0.0.1:{server.stdout.readline().strip()}"
            with measured("open, tile, shuffle and make a Loader") as kept:
                tiles = hfvision.stream(url, cache_dir=folder.parent / "cache").tile(24).shuffle()
                kept.append(Loader(tiles, BATCH_SIZE))
        finally:
            server.kill()


@contextmanager
def measured(name: str) -> Iterator[list[object]]:
    """Prints the time, and the most private memory of any process above this one's before. Gives a list for what must
    stay alive until then. A worker counts what it shares with this process too."""
    kept: list[object] = []
    before, start = anonymous_megabytes("self"), time.perf_counter()
    yield kept
    seconds = time.perf_counter() - start
    most = max(map(anonymous_megabytes, ["self", *(child.pid for child in multiprocessing.active_children())]))
    print(f"{name}: {seconds:.2f} s, {most - before:.0f} MB")


def anonymous_megabytes(process: object) -> float:
    status = Path(f"/proc/{process}/smaps").read_text()
    return sum(map(int, re.findall(r"^Anonymous:\s+(\d+) kB", status, re.MULTILINE))) / 1000


class Sorted(Stage):
    """Stands in for shards of equal size. An item is its own position."""

    parents = ()

    def __init__(self, shards: int, rows: int) -> None:
        self.block_sizes = np.full(shards, rows)

    def raw_item(self, position: int, cycle: int) -> int:
        return position


def print_mixing() -> None:
    print("classes, shards, lanes: classes in a batch of 256, beside a true permutation")
    for classes, shards, lanes in (
        (10, 1, None),
        (100, 20, None),
        (100, 200, None),
        (1000, 550, None),
        (1000, 550, 256),
    ):
        stage, total = Shuffled(Sorted(shards, 2300), 0, lanes), shards * 2300
        starts = np.linspace(0, total - 256, 200).astype(int)
        ours = np.array([[stage.raw_item(p, 0) for p in range(start, start + 256)] for start in starts])
        true = np.random.default_rng(0).permutation(total)[starts[:, None] + np.arange(256)]
        means = (np.mean([len(set(batch)) for batch in order * classes // total]) for order in (ours, true))
        print("{}, {}, {}: {:.1f}, beside {:.1f}".format(classes, shards, stage.lane_count, *means))


if __name__ == "__main__":
    main()
