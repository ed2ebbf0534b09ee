"""What can be told from the text of an address."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import fsspec

_LOGIN = re.compile(r"(?<=://)([^/]*)@")
_QUERY = re.compile(r"\?(.*)")
_NOT_SECRET = ("endpoint", "endpoint_url", "region_name")


def local_path(place: str | os.PathLike[str]) -> Path | None:
    """Return the local path of a path or a file:// URL, or None for any other URL."""
    protocol, path = fsspec.core.split_protocol(os.fspath(place))
    return Path(path).expanduser() if protocol in (None, "file", "local") else None


def is_protocol(name: str) -> bool:
    return name in fsspec.available_protocols()


def join_url(url: str, name: str) -> str:
    """Return the address of `name` in the folder at `url`. A query, which may be a token, stays at the end."""
    folder, mark, query = url.partition("?")
    return f"{folder.rstrip('/')}/{name}{mark}{query}"


def folder_and_name(url: str) -> tuple[str, str]:
    """Split a file's URL into that of its folder, with any query, and its name."""
    address, mark, query = url.partition("?")
    folder, _, name = address.rpartition("/")
    return folder + mark + query, name


def shown_url(url: str) -> str:
    """Strip a URL of its login and its query for a message, since either may be a token."""
    return _QUERY.sub("", _LOGIN.sub("", url)).rstrip("/")


def url_secrets(url: str) -> set[str]:
    """Return the URL's password or token and its query, as they are written and as a library may repeat them."""
    found = [*(login.split(":", 1)[-1] for login in _LOGIN.findall(url)), *_QUERY.findall(url)]
    return {*found, *map(unquote, found)}


def redact_secrets(text: str, url: str, options: Mapping[str, Any]) -> str:
    """Put a library's message on one line, without the secrets of the URL and options, or a redirect's signature."""
    for secret in sorted({*url_secrets(url), *_texts(options)} - {""}, key=len, reverse=True):
        text = text.replace(secret, "***")
    return re.sub(r"(://[^\s?]*)\?\S+", r"\1", " ".join(text.split()))


def _texts(options: Mapping[str, Any]) -> Iterator[str]:
    for key, value in options.items():
        if isinstance(value, Mapping):
            yield from _texts(value)
        elif isinstance(value, str) and key not in _NOT_SECRET:
            yield value
