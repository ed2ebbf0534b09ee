"""URLs as the `datasets` library reaches them."""

from typing import Any

import datasets
import pyarrow as pa

from hfvision.storage.hub import is_repository
from hfvision.storage.urls import is_protocol


def options_for(url: str, config: datasets.DownloadConfig) -> dict[str, Any]:
    """Its `storage_options` are those of one file system, or a dict of them by protocol."""
    given, protocol = config.storage_options, url.partition("://")[0]
    options = given.get(protocol, {name: value for name, value in given.items() if not is_protocol(name)})
    if is_repository(url):
        own = given.get(protocol, {})
        return {**own, "token": config.token if own.get("token") is None else own["token"]}
    return dict(options)


def read_image_at(url: str) -> bytes:
    """The file that a row of a dataset names, in an archive, on a server or on the Hub."""
    image = datasets.Image()
    return image.embed_storage(pa.array([{"bytes": None, "path": url}], image.pa_type))[0]["bytes"].as_py()
