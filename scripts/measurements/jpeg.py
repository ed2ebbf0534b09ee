"""Measure the decoding of JPEG crops with seek tables and without, in turns, on one core."""

import argparse
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import PIL.Image

import hfvision
from hfvision import transforms as T

CROPS = {"light": T.RandomResizedCrop((640, 640), (0.3, 1)), "classification": T.RandomResizedCrop((224, 224))}
ROUNDS = 21


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jpegs", type=Path, help="a folder with real JPEGs, of which the first 100 are used")
    paths = sorted(parser.parse_args().jpegs.rglob("*.jpg"))[:100]
    ways = {"as they are": shutil.copy, "4:2:0 at quality 85": save_again}
    for name, save in ways.items():
        with tempfile.TemporaryDirectory() as scratch:
            (source := Path(scratch, "source/all")).mkdir(parents=True)
            for number, path in enumerate(paths):
                save(path, source / f"{number}.jpg")
            streams = with_and_without_tables(Path(scratch))
            share = sum(path.stat().st_size for path in Path(scratch).rglob("*.seek")) / bytes_in(source)
            print(f"{name}: tables are {share:.1%} of the JPEGs")
            for workload, crop in CROPS.items():
                loaders = [hfvision.Loader(stream.shuffle().map(crop), 16) for stream in streams]
                report(workload, decoding_seconds, *loaders)
    with tempfile.TemporaryDirectory() as scratch:
        (source := Path(scratch, "source/all")).mkdir(parents=True)
        cells = [cv2.resize(cv2.imread(str(path)), (1000, 1000), None, 0, 0, cv2.INTER_CUBIC) for path in paths[:12]]
        cv2.imwrite(str(source / "sheet.jpg"), np.vstack([np.hstack(cells[row::3]) for row in range(3)]))
        fast, slow = with_and_without_tables(Path(scratch))
        report(
            "512 pixels of 12 megapixels, beside all of them",
            reading_seconds,
            fast.map(T.RandomCrop(512)).repeat(10),
            slow,
        )


def save_again(path: Path, out: Path) -> None:
    PIL.Image.open(path).convert("RGB").save(out, quality=85, subsampling="4:2:0")


def bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


def with_and_without_tables(root: Path) -> list[hfvision.Stream]:
    return [
        hfvision.stream(
            hfvision.build("image_folder", root / "source", root / str(wanted), seek_tables=wanted, progress=False)
        )
        for wanted in (True, False)
    ]


def decoding_seconds(loader: hfvision.Loader) -> float:
    for _ in loader:
        pass
    return loader.stats["decode_seconds"] / loader.stats["samples"]


def reading_seconds(stream: hfvision.Stream) -> float:
    start = time.perf_counter()
    images = [item.image for item in stream]
    return (time.perf_counter() - start) / len(images)


def report(name: str, measure: Callable, *contenders: object) -> None:
    rounds = [list(map(measure, contenders)) for _ in range(1 + ROUNDS)][1:]  # the first warms up
    fast, slow = (1000 * statistics.median(seconds) for seconds in zip(*rounds, strict=True))
    ratio = statistics.median(without / with_tables for with_tables, without in rounds)
    print(f"  {name}: {fast:.2f} ms with tables, {slow:.2f} ms without, {ratio:.2f}x", flush=True)


if __name__ == "__main__":
    main()
