"""What can be told from the text of an address."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import fsspec

# Only on the web is a name without a password a secret. Elsewhere it is a container, a bucket or a user.
_LOGIN = re.compile(r"(?:(?<=http://)|(?<=https://))([^/?]*)@|(?<=://)[^/:@]*:([^/]*)@", re.IGNORECASE)
# Elsewhere, a question mark is a wildcard unless a parameter follows.
_QUERY = re.compile(r"(?i:https?://[^?]*)\?|[^?]*\?(?=[\w-]+=)")
_SIGNATURE = re.compile(r"(^|&)([\w-]*signature|sig)=", re.IGNORECASE)
_NOT_SECRET = ("endpoint", "endpoint_url", "region_name")


def local_path(place: str | os.PathLike[str]) -> Path | None:
    """Return the local path of a path or a file:// URL, or None for any other URL."""
    protocol, path = fsspec.core.split_protocol(os.fspath(place))
    return Path(path).expanduser() if protocol in (None, "file", "local") else None


def is_protocol(name: str) -> bool:
    return name in fsspec.available_protocols()


def split_query(url: str) -> tuple[str, str]:
    """Split a URL into its address, and any query with its question mark."""
    found = _QUERY.match(url)
    return (url[: found.end() - 1], url[found.end() - 1 :]) if found else (url, "")


def is_signed(url: str) -> bool:
    return bool(_SIGNATURE.search(split_query(url)[1][1:]))


def join_url(url: str, name: str) -> str:
    """Return the address of `name` in the folder at `url`. A query, which may be a token, stays at the end."""
    folder, query = split_query(url)
    return f"{folder.rstrip('/')}/{name}{query}"


def folder_and_name(url: str) -> tuple[str, str]:
    """Split a file's URL into that of its folder, with any query, and its name."""
    address, query = split_query(url)
    folder, _, name = address.rpartition("/")
    return folder + query, name


def shown_url(url: str) -> str:
    """Strip a URL of its password or token and of its query, for a message or a manifest."""
    address, _ = split_query(url)
    return _LOGIN.sub(lambda login: "" if login[2] is None else f"{login[0].partition(':')[0]}@", address).rstrip("/")


def url_secrets(url: str) -> set[str]:
    """Return the URL's password or token and its query, as they are written and as a library may repeat them."""
    address, query = split_query(url)
    found = [*(password or login.split(":", 1)[-1] for login, password in _LOGIN.findall(address)), query[1:]]
    return {*found, *map(unquote, found)} - {""}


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
