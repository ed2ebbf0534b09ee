"""Small streams, and batches as values that can be compared."""

import numpy as np

import hfvision
from hfvision import ImageWithLabel, Label, Metainfo
from hfvision import transforms as T
from tests.support.images import encode, noise, save, texture

AUGMENT = T.Compose([T.RandomResizedCrop((12, 18)), T.RandomHorizontalFlip(), T.ColorJitter(0.3, 0.3)])


def build_classes(root, counts, rows_a_shard=4, seed=0, **options):
    """Classification shards, sorted by class. `counts` has the number of images for each class name."""
    for label, (name, count) in enumerate(counts.items()):
        for number in range(count):
            data = encode(noise((seed, label, number), 20, 30, 3), "PNG")
            save(root / "data" / name / f"{name}{number:03d}.png", data)
    size = int((len(data) + 100) * (rows_a_shard + 0.5))
    return hfvision.build("image_folder", root / "data", root / "out", shard_size=size, progress=False, **options)


def samples(*batches):
    """The valid samples of one step, from any number of ranks, in an order that does not depend on those."""
    return sorted(
        (key, image[:, :height, :width].numpy().tobytes(), np.asarray(target.get("boxes", 0)).tobytes())
        for batch in batches
        for key, image, (height, width), target, valid in zip(
            batch.keys, batch.images, batch.sizes, batch.targets, batch.valid, strict=True
        )
        if valid
    )


def steps(*loaders):
    return [samples(*batches) for batches in zip(*loaders, strict=True)]


def ranks(stream, world_size, global_batch_size, *arguments, **options):
    size = global_batch_size // world_size
    return [
        hfvision.Loader(stream, size, *arguments, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]


def keys(loader):
    return [key for batch in loader for key, valid in zip(batch.keys, batch.valid, strict=True) if valid]


def animals(*names, prefix="a", **extras):
    metainfo = Metainfo(task="classification", classes=tuple(dict.fromkeys(names)))
    return [
        ImageWithLabel(
            texture(20, 30, n), Label(metainfo.classes.index(name), extras), key=f"{prefix}{n}", metainfo=metainfo
        )
        for n, name in enumerate(names)
    ]


def names(folder, split=None):
    return [item.metainfo.classes[item.target] for item in hfvision.stream(folder, split)]
