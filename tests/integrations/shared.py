"""What the tests of `map_dataset` and `webdataset_stage` share."""

from torch.utils.data import DataLoader

from hfvision import transforms as T

FIXED = T.Compose([T.RandomHorizontalFlip(1), T.Resize((20, 28))])
TILES = {"overlap": 0.25, "min_area_ratio": 0.3, "keep_empty": 0.5, "seed": 3, "include_whole": True, "pad": True}


def drawn(rows):
    return {row["key"]: row["image"].tobytes() for row in rows}


def unchanged(row):
    return row


def unbatched(rows, **options):
    return DataLoader(rows, batch_size=None, collate_fn=unchanged, **options)


def assert_fresh(first, second):
    assert first.keys() == second.keys()
    assert len({*first.values(), *second.values()}) == 2 * len(first) > 0
