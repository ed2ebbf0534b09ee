"""What can go wrong with a request, in the same terms for every protocol's library."""

import errno
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
TOO_MANY_REQUESTS = 429
_REFUSALS = frozenset(range(400, 500)) - {408, TOO_MANY_REQUESTS}


class MissingError(FileNotFoundError):
    """The storage has no such file."""


class DamagedError(OSError):
    """What arrived is not what was expected. The message follows the file's name, as in "has 5 bytes"."""


class NoRangesError(OSError):
    """The server gives only whole files."""


class MissingPackageError(ImportError, ValueError):
    """The library of a protocol is not installed."""


class OfflineError(ConnectionError):
    def __init__(self) -> None:
        super().__init__("HF_HUB_OFFLINE is set")


class StatusError(OSError):
    """An HTTP answer that is no success."""

    def __init__(self, status: int, reason: str, headers: Mapping[str, str]) -> None:
        super().__init__(f"HTTP {status} {reason}")
        self.status, self.headers = status, headers


def status_of(error: Exception) -> int | None:
    """The HTTP status, where aiohttp, gcsfs or huggingface_hub keeps it."""
    places = (error, "status"), (error, "code"), (getattr(error, "response", None), "status_code")
    return next((found for owner, name in places if isinstance(found := getattr(owner, name, None), int)), None)


def is_refusal(error: Exception) -> bool:
    is_forbidden = str(error).startswith("Forbidden:")  # gcsfs has no class for it
    lacks_keys = type(error).__name__ in ("NoCredentialsError", "PartialCredentialsError")
    return isinstance(error, PermissionError) or status_of(error) in _REFUSALS or is_forbidden or lacks_keys


def may_pass(error: Exception) -> bool:
    """Whether another try could succeed."""
    is_mistake = isinstance(error, TypeError | ValueError | NotImplementedError | OfflineError)
    return not (is_mistake or is_refusal(error) or getattr(error, "errno", None) == errno.EINVAL)


def asked_pause(error: Exception) -> float | None:
    """The seconds that a server asks us to wait, by Retry-After or by the Hub's RateLimit."""
    headers: Any = getattr(getattr(error, "response", error), "headers", None) or {}
    if status_of(error) == TOO_MANY_REQUESTS and (reset := re.search(r"\bt=(\d+)", headers.get("RateLimit", ""))):
        return float(reset[1])
    if (asked := headers.get("Retry-After", "").strip()).isdecimal():
        return float(asked)
    with suppress(ValueError):
        return max(parsedate_to_datetime(asked).timestamp() - time.time(), 0)
    return None


def described(error: Exception) -> str:
    if isinstance(error, StatusError | OfflineError):
        return str(error)
    if "timeout" in type(error).__name__.lower():
        return f"the server stalled ({type(error).__name__})"
    return f"{type(error).__name__}: {error}"
