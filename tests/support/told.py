"""What a user is told."""

import tempfile
import warnings
from contextlib import contextmanager
from pathlib import Path

import hfvision
from hfvision.shards.manifest import read_manifest


@contextmanager
def telling():
    """A list that has the text of every DataWarning once the block has ended."""
    told = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield told
    told += [str(warning.message) for warning in caught if warning.category is hfvision.DataWarning]


def built(name, root, **options):
    """The stream of each split of a build beside `root`, and the warnings of that build."""
    out = Path(tempfile.mkdtemp(dir=root.parent))
    with telling() as told:
        hfvision.build(name, root, out, progress=False, **options)
    splits = read_manifest(out / "hfvision.json").splits
    return {split: hfvision.stream(out, split) for split in splits}, told


def only_item(name, root, **options):
    """Of a dataset of one image, with the warnings of its build."""
    streams, told = built(name, root, **options)
    (item,) = (item for stream in streams.values() for item in stream)
    return item, told


def sizes(streams):
    return {split: len(stream) for split, stream in streams.items()}


def assert_told(told, *parts):
    """That there is one warning, and that it has all these parts."""
    assert len(told) == 1 and all(part in told[0] for part in parts), told
