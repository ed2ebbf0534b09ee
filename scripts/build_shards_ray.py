"""Builds shards on the Ray cluster that RAY_ADDRESS names, or else on one that it starts here.

RAY_ADDRESS=auto python scripts/build_shards_ray.py coco_detection /mnt/coco s3://bucket/coco
"""

import argparse

import hfvision

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("name", help="a dataset or format from `hfvision list`")
parser.add_argument("data_dir", help="the dataset's folder, at this path on every node")
parser.add_argument("out", help="a folder that all nodes share, or a URL such as s3://bucket/prefix")
parser.add_argument("--shard-size", default="256MB")
arguments = parser.parse_args()

out = hfvision.build(arguments.name, arguments.data_dir, arguments.out, shard_size=arguments.shard_size, executor="ray")
print(f"Wrote {out}")
