"""Makes WebDataset tars, or Parquet or Arrow files, a stream where they lie, and loads a first batch.

python scripts/index_shards.py "tars/{00000..00999}.tar" shards/web
"""

import argparse

import hfvision
from hfvision import transforms as T

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("source", help="a folder, a pattern or a URL")
parser.add_argument("out", help="the folder for the indexes")
parser.add_argument("--split", default="train")
arguments = parser.parse_args()

out = hfvision.index(arguments.source, arguments.out, arguments.split)
stream = hfvision.stream(out, arguments.split).shuffle(seed=0).map(T.RandomResizedCrop(224))
batch = next(iter(hfvision.Loader(stream, batch_size=8)))
print(f"{len(stream)} samples for {stream.metainfo.task}. A batch has the shape {tuple(batch.images.shape)}.")
