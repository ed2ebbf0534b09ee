"""Writes the tiles of a shard folder as shards of their own. Each task of an array job writes a part.

python scripts/write_shards.py shards/scenes shards/tiles --task 0 --tasks 2
python scripts/write_shards.py shards/scenes shards/tiles --task 1 --tasks 2
hfvision index "shards/tiles/part-*" --out shards/tiles/all

With --append, the tasks run one after another and add to one folder instead.
"""

import argparse

import hfvision

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("source", help="a shard folder")
parser.add_argument("out", help="a folder, or a URL such as s3://bucket/prefix")
parser.add_argument("--split", default="train")
parser.add_argument("--tile", type=int, default=512)
parser.add_argument("--task", type=int, default=0)
parser.add_argument("--tasks", type=int, default=1)
parser.add_argument("--append", action="store_true")
arguments = parser.parse_args()

images = hfvision.stream(arguments.source, arguments.split)
tiles = images.select(range(arguments.task, len(images), arguments.tasks)).tile(arguments.tile, keep_empty=0.1)
if arguments.append:
    out = hfvision.write(tiles, arguments.out, arguments.split, mode="append")
else:
    part = f"{arguments.out}/part-{arguments.task:04d}"
    out = hfvision.write(tiles, part, arguments.split, mode="overwrite")  # so that a task can run again
print(f"Wrote {len(tiles)} tiles to {out}")
