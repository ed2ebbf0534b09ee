"""Measure what a very large index costs, and how well data that is sorted by class is mixed."""

import argparse
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import numpy as np
import PIL.Image

import hfvision
from hfvision import Loader
from hfvision.shards.manifest import MANIFEST_NAME, Split, read_manifest
from hfvision.streaming.stages.base import Stage
from hfvision.streaming.stages.ordering import Shuffled

ROWS = 2000
BATCH_SIZE = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["start", "tile", "filter", "balance", "mixing"])
    parser.add_argument("--shards", type=int, default=50_000, help=f"of {ROWS} samples each")
    arguments = parser.parse_args()
    if arguments.what == "mixing":
        print_mixing()
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = generate(Path(scratch), arguments.shards)
        if arguments.what == "start":
            measure_start(folder)
        else:
            stream = hfvision.stream(folder)
            methods: dict[str, Callable[[], hfvision.Stream]] = {
                "tile": lambda: stream.tile(16),
                "filter": lambda: stream.filter(lambda info: len(info["labels"]) > 1),
                "balance": stream.balance,
            }
            with measured(f"{arguments.what} of {len(stream):,} samples") as kept:
                kept.append(methods[arguments.what]())


def generate(root: Path, count: int) -> Path:
    """Every shard and index is a link to one real file."""

    def samples(folder: Path) -> Iterator[dict]:
        for row in range(ROWS):
            yield {"image": "a.png", "boxes": [[1, 2, 9, 7]] * (row % 15), "labels": list("abcdefghijklmn"[: row % 15])}

    (root / "data").mkdir()
    PIL.Image.effect_noise((40, 24), 50).save(root / "data/a.png")
    hfvision.register("scale", samples)
    folder = Path(hfvision.build("scale", root / "data", root / "shards", progress=False))
    manifest = read_manifest(folder / MANIFEST_NAME)
    shards = list(manifest.splits["train"].shards)
    for number in range(1, count):
        shard, index = (
            msgspec.structs.replace(file, path=file.path.replace("00000", f"{number:05d}"))
            for file in (shards[0], shards[0].index)
        )
        for link, real in ((shard, shards[0]), (index, shards[0].index)):
            (folder / link.path).symlink_to(folder / real.path)
        shards.append(msgspec.structs.replace(shard, index=index))
    manifest.splits["train"] = Split(tuple(shards))
    (folder / MANIFEST_NAME).write_bytes(manifest.to_bytes())
    return folder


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
