"""Shards as stock `webdataset` and `datasets` write them."""

import datasets
import pyarrow.parquet as pq
import webdataset

from tests.support.images import encode, texture


def picture(number, codec="JPEG"):
    return encode(texture(24 + number % 5, 40 - number % 3, number), codec)


def write_tars(folder, members, count=12, rows_a_shard=4, pattern="{:05d}.tar"):
    """`members` gives a sample's further members from its number. None leaves one out."""
    folder.mkdir(parents=True, exist_ok=True)
    for start in range(0, count, rows_a_shard):
        with webdataset.TarWriter(str(folder / pattern.format(start // rows_a_shard))) as tar:
            for number in range(start, min(start + rows_a_shard, count)):
                sample = {"__key__": f"s{number:03d}", "jpg": picture(number)} | members(number)
                tar.write({name: value for name, value in sample.items() if value is not None})
    return folder


def table(count=12, **columns):
    images = [{"bytes": picture(number), "path": f"{number}.jpg"} for number in range(count)]
    return datasets.Dataset.from_dict({"image": images, **columns}).cast_column("image", datasets.Image())


def write_parquet(folder, rows, split="train", shards=3, compression=None):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(shards):
        path = folder / f"{split}-{number:05d}-of-{shards:05d}.parquet"
        rows.shard(shards, number).to_parquet(path)
        if compression:
            pq.write_table(pq.read_table(path), path, compression=compression, row_group_size=2)
    return folder
