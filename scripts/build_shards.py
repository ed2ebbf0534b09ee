"""Builds shards on this machine. If it is interrupted, run it again: it keeps the shards that it had finished.

python scripts/build_shards.py coco_detection data/coco shards/coco
"""

import argparse

import hfvision

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("name", help="a dataset or format from `hfvision list`")
parser.add_argument("data_dir", help="the dataset's folder")
parser.add_argument("out", help="a folder, or a URL such as s3://bucket/prefix")
parser.add_argument("--shard-size", default="256MB")
arguments = parser.parse_args()

out = hfvision.build(arguments.name, arguments.data_dir, arguments.out, shard_size=arguments.shard_size)
print(f"Wrote {out}")
