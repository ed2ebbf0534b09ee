"""A dataset that a user's function gives as items."""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

from hfvision.errors import DataError, Tally
from hfvision.formats.matching.splits import is_split_name
from hfvision.formats.records.contents import Contents, Record
from hfvision.formats.records.findings import Place, counting, leaving_out
from hfvision.formats.records.in_place import image_options
from hfvision.formats.records.items import ItemRows, spool_row
from hfvision.items.item import Item
from hfvision.items.metainfo import Metainfo
from hfvision.shards.split_names import standard_name
from hfvision.shards.spool import Spool


def is_item(sample: object) -> bool:
    """An item, or the name of a split with one."""
    return isinstance(sample[-1] if isinstance(sample, tuple) and len(sample) == 2 else sample, Item)


def item_contents(samples: Iterable[Any], function: str, default: Metainfo | None) -> Contents:
    """The rows wait in a temporary file, as the function may make images that lie nowhere else."""
    rows, spool, numbers = ItemRows(default, image_options().pixels), None, defaultdict[str, list[int]](list)
    for number, sample in enumerate(samples):
        if not is_item(sample):
            raise DataError(f"Sample {number} of {function} is a {type(sample).__name__}. Give items throughout.")
        split, item = sample if isinstance(sample, tuple) else ("train", sample)
        if not isinstance(split, str) or not is_split_name(split):
            raise DataError(f"Sample {number} of {function} needs a split of letters and digits, not {split!r}.")
        own = numbers[standard_name(split)]
        with leaving_out("bad_annotation", Place(function, f"sample {number}")), counting(Tally()):  # told when read
            encoded = rows.encoded(rows.row(item, len(own)), "png")
            spool = Spool(rows.column) if spool is None else spool
            spool_row(spool, encoded)
            own.append(len(spool) - 1)
    if spool is None or rows.metainfo is None:
        raise DataError(f"{function} gives no item that can be read.")
    features, ends = spool.features(rows.metainfo), spool.ends
    splits = {
        name: [Record(ends[n + 1] - ends[n], partial(spool.row, n, features), f"Sample {n} of {function}") for n in own]
        for name, own in numbers.items()
    }
    return Contents(features, rows.metainfo, splits, frames=spool.frames, arrays=tuple(sorted(spool.arrays.items())))
