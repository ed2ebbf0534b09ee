"""Makes streams of bags from other streams: toy bags, and bags of features."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from hfvision.bags.stored import bag_features, bag_row, bag_table
from hfvision.errors import DataError
from hfvision.items.metainfo import with_classes
from hfvision.shards.card import read_card, render_card
from hfvision.shards.manifest import CARD_NAME, FORMAT_VERSION, MANIFEST_NAME, Manifest, Source, Split, read_manifest
from hfvision.shards.schema import Row
from hfvision.shards.staging import commit, staging_folder
from hfvision.shards.writing import write_plain_shard
from hfvision.streaming.bag_stages import ToyBags
from hfvision.streaming.inference import Model, evaluating
from hfvision.streaming.loader import Loader
from hfvision.streaming.normalization import Normalize
from hfvision.streaming.stream import Stream, at_least
from hfvision.streaming.stream import stream as open_stream
from hfvision.transforms import arguments

_SHARD_BYTES = 2**26


def toy_bags(
    stream: Stream,
    obj_labels: Iterable[int | str],
    num_bags: int,
    bag_size: int | Sequence[int],
    pos_class_prob: float = 0.5,
    seed: int = 0,
) -> Stream:
    """Bags of the images of a classification stream. A bag is positive if it holds an image of one of `obj_labels`.

    Args:
        obj_labels: Labels, or names of classes.
        bag_size: One number, or (min, max) with the max left out.
        pos_class_prob: The exact share of positive bags. Fewer than half of such a bag's images are positive, or one.
    """
    if stream.metainfo.task != "classification":
        raise ValueError(f"Toy bags are made of a classification stream, not of one for {stream.metainfo.task}.")
    classes, sizes = stream.metainfo.classes, arguments.sides(bag_size, "bag_size")
    wanted = [classes.index(label) if label in classes else label for label in obj_labels]
    if not wanted or not all(label in range(len(classes)) for label in wanted) or sizes[0] >= (*sizes, np.inf)[1]:
        raise ValueError(
            f"obj_labels must be among the {len(classes)} classes, and bag_size one number or a rising pair."
        )
    labels = _labels(stream._stage, len(stream))
    pools = np.flatnonzero(~np.isin(labels, wanted) & (labels >= 0)), np.flatnonzero(np.isin(labels, wanted))
    if not all(map(len, pools)):
        raise ValueError("The stream needs images of obj_labels, and images of other classes.")
    positive = int(at_least(1, num_bags, "num_bags") * arguments.probability(pos_class_prob))
    stage = ToyBags(stream._stage, pools, num_bags, positive, (sizes[0], (*sizes, sizes[0] + 1)[1]), seed)
    return Stream(stage, with_classes("bags", ("negative", "positive")), seed)


def _labels(stage: Any, count: int) -> np.ndarray:
    """Of each position in epoch 0, and below 0 where there is none."""
    if hasattr(stage, "column"):
        return np.concatenate([stage.column(block, "label") for block in range(len(stage.block_sizes))])
    return np.array([-1 if (label := stage.item(i, 0, None).target) is None else label for i in range(count)])


def embed_bags(
    bags: Stream,
    encoder: Model,
    out: str | os.PathLike[str],
    *,
    batch_size: int = 256,
    num_workers: int = 0,
    device: torch.device | str | None = None,
    normalize: Normalize | None = None,
    progress: bool = True,
) -> Stream:
    """Store each bag with its tiles replaced by their features, and give them as a stream, as `stream(out)` does.

    Args:
        encoder: From (N, C, h, w) float32 tiles to (N, D) features. It runs in this process, in evaluation mode.
        out: A folder. Bags that are in it are replaced.
        batch_size: How many tiles the encoder gets at once.
        num_workers: Processes that cut the tiles.
        device: That of the encoder's parameters by default.
        normalize: (mean, std), as for the Loader. Otherwise tiles run from 0 to 1.
    """
    if not isinstance(bags, Stream) or bags.metainfo.task != "bags" or not len(bags):
        raise ValueError("embed_bags takes a stream of one or more bags, such as stream.bags(256).")
    folder, batch_size = Path(out).expanduser(), at_least(1, batch_size, "batch_size")
    if (folder / MANIFEST_NAME).exists() and read_manifest(folder / MANIFEST_NAME).metainfo.task != "bags":
        raise DataError(f"{folder} holds shards of images, which the bags would replace. Choose another folder.")
    loader = Loader(bags, 1, num_workers, rank=0, world_size=1, persistent_workers=False)
    with staging_folder(folder) as staging, evaluating(encoder, device, normalize) as encode:
        card = read_card(folder / CARD_NAME)
        rows = (
            _embedded(bags.info(number)["key"], batch, encode, batch_size)
            for number, batch in enumerate(tqdm(loader, desc="embed_bags", unit=" bags", disable=not progress))
        )
        features = bag_features(first := next(rows))
        shards = tuple(
            write_plain_shard(staging, f"train-{number:05d}", bag_table(group, features))
            for number, group in enumerate(_groups(chain([first], rows)))
        )
        manifest = Manifest(FORMAT_VERSION, "arrow", Source("bags", {}), bags.metainfo, {"train": Split(shards)})
        commit(staging, manifest, render_card(manifest, features, 0, card))
    return open_stream(folder)


def _embedded(key: str, batch: Any, encode: Model, batch_size: int) -> Row:
    bag = {name: value[0] for name, value in batch.items() if name not in ("mask", "valid")}
    parts = [encode(tiles) for tiles in bag["X"].split(batch_size)]
    if not all(map(torch.is_tensor, parts)) or sum(map(len, parts)) != len(bag["X"]):
        raise ValueError(f"The encoder must return a tensor with one row for each tile, but did not for {key!r}.")
    features = torch.cat([part.cpu() for part in parts]).float().reshape(len(bag["X"]), -1)
    # Copies, since the batch lies in memory that the Loader uses again.
    return bag_row(key, {name: value.clone() for name, value in (bag | {"X": features}).items()})


def _groups(rows: Iterable[Row]) -> Iterator[list[Row]]:
    group: list[Row] = []
    size = 0
    for row in rows:
        group.append(row)
        if (size := size + row["X"].nbytes) >= _SHARD_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group
