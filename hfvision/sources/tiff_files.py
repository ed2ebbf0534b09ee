"""TIFFs that are named one by one, as the rows of an unlabelled dataset."""

import hashlib
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from hfvision.codecs.links import Link
from hfvision.codecs.losses import tiff_losses
from hfvision.errors import DataError, Tally
from hfvision.items.file_raster import not_rgb
from hfvision.items.linked import link_to, linked_file
from hfvision.items.metainfo import Metainfo, Pixels
from hfvision.parallel import parallel_map
from hfvision.shards.schema import CONTENT, Row
from hfvision.storage.store import Store
from hfvision.storage.urls import folder_and_name, local_path, shown_url

_FILES_AT_ONCE = 16


class TiffFiles:
    """A key is the file's name, or its address if another has that name."""

    def __init__(
        self, places: Sequence[str | os.PathLike[str]], pixels: Pixels, options: Mapping[str, Any], timeout: float
    ) -> None:
        self.metainfo, self.shard_rows = Metainfo(task="classification", pixels=pixels), np.array([len(places)])
        urls = [os.fspath(place) for place in places if not local_path(place)]
        stores = {folder: Store.at(folder, options, timeout) for folder in {folder_and_name(url)[0] for url in urls}}
        # A link has no query, while each signed address has one of its own.
        self._stores = {shown_url(url): stores[folder_and_name(url)[0]] for url in urls}
        losses = Tally()
        self._links = list(parallel_map(partial(self._link, losses), places, _FILES_AT_ONCE if urls else 1))
        losses.warn(listed_by=None)
        names = [link.url.rpartition("/")[2] for link in self._links]
        uses = Counter(names)
        self._keys = [name if uses[name] == 1 else link.url for name, link in zip(names, self._links, strict=True)]
        if twice := [key for key, count in Counter(self._keys).items() if count > 1]:
            raise DataError(f"{twice[0]} is given twice. Give it once.")

    @property
    def identity(self) -> str:
        """The same wherever the files lie."""
        facts = [(link.url.rpartition("/")[2], link.height, link.width, link.fingerprint) for link in self._links]
        return hashlib.sha256(repr(facts).encode()).hexdigest()

    def row(self, shard: int, number: int) -> Row:
        link = self._links[number]
        image = linked_file(link, self._open_store)
        return {"key": self._keys[number], "image": image, "height": link.height, "width": link.width, "label": None}

    def column(self, shard: int, name: str) -> pa.Array:
        if name == "key":
            return pa.array(self._keys)
        if name in ("height", "width"):
            return pa.array([getattr(link, name) for link in self._links])
        return pa.array([-1 if name == CONTENT else None] * len(self._links), pa.int64())

    def stored_column(self, shard: int, name: str) -> pa.Array | None:
        return self.column(shard, name) if name in ("key", "height", "width", "label") else None

    def remote_shard(self, shard: int) -> None:
        return None

    def _open_store(self, url: str) -> tuple[Store, str]:
        if local_path(url):
            return Store.of_file(url)
        return self._stores[shown_url(url)], folder_and_name(url)[1]

    def _link(self, losses: Tally, place: str | os.PathLike[str]) -> Link:
        link, tiff = link_to(place, self._open_store)
        if self.metainfo.pixels == "rgb" and not tiff.rgb_bands:
            raise not_rgb(tiff, link.url)
        for loss in tiff_losses(tiff, self.metainfo.pixels == "native"):
            losses.add(loss, f"{link.url} {loss}.")
        return link
