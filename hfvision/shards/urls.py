"""Addresses as messages show them."""

import re
from urllib.parse import unquote

_LOGIN = re.compile(r"(?<=://)([^/]*)@")
_QUERY = re.compile(r"\?(.*)")


def shown_url(url: str) -> str:
    """Without its login and its query, either of which may be a token."""
    return _QUERY.sub("", _LOGIN.sub("", url)).rstrip("/")


def url_secrets(url: str) -> set[str]:
    """The password or token, and the query, as they are written and as a library may repeat them."""
    found = [*(login.split(":", 1)[-1] for login in _LOGIN.findall(url)), *_QUERY.findall(url)]
    return {*found, *map(unquote, found)}
