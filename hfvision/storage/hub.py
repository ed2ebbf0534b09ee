"""A folder of a repository on the Hugging Face Hub, and URLs as the `datasets` library reaches them.

Its fsspec file system is not used: that lists a folder before it reads a file, keeps the listing, and makes a commit of
every write. The Hub limits both listings and commits.
"""

import re
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urljoin

import datasets
import huggingface_hub
import pyarrow as pa
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, get_session, http_stream_backoff

from hfvision.storage.clients import OfflineError, Response, StatusError, WebClient, status_of
from hfvision.storage.urls import is_protocol

_ADDRESS = re.compile(
    r"hf://(?:(?P<kind>dataset|space|model)s/)?(?P<repository>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/\w+|[^/]+))?(?:/+(?P<folder>.*?))?/*"
)
_RESOLVE = re.compile(r"https://(?:huggingface|hf)\.co/((?:datasets/|spaces/)?[^/]+/[^/]+)/resolve/([^/]+)/([^?]+).*")
_FIRST_ERROR = 400
_FORBIDDEN = 403
_OTHER_PARENT = 412
_MOST_RENAMES = 5
# They tune the caches of the Hub's fsspec file system, and there are no such caches here.
_IGNORED_OPTIONS = (
    "block_size",
    "expand_info",
    "use_listings_cache",
    "listings_expiry_time",
    "max_paths",
    "skip_instance_cache",
)


class OvertakenError(ValueError):
    """The branch has moved on since the commit that a new one was to follow."""


def is_repository(url: str) -> bool:
    """Tell whether a URL names a repository on the Hub. The Hub's buckets are plain object storage."""
    return url.startswith("hf://") and not url.startswith("hf://buckets/")


def as_hub_url(url: str) -> str:
    """Convert an address on huggingface.co to hf://, so that tokens and HF_ENDPOINT apply. Other URLs stay."""
    return f"hf://{found[1]}@{found[2]}/{unquote(found[3])}" if (found := _RESOLVE.fullmatch(url)) else url


def is_same_revision(url: str, other: str) -> bool:
    """Tell whether both URLs name one revision of one repository."""
    first = _ADDRESS.fullmatch(url)
    second = _ADDRESS.fullmatch(other)
    return bool(first and second and first.groups()[:3] == second.groups()[:3])


class HubClient(WebClient):
    """A client for a repository on the Hub. Its options are `token`, `endpoint` and `revision`."""

    tries = 2
    refusal_remedy = (
        "Check the name and the revision. For a private or gated repository, or to write, log in with `hf auth login` "
        "or set HF_TOKEN."
    )

    def __init__(self, url: str, options: Mapping[str, Any], silence: float) -> None:
        found = _ADDRESS.fullmatch(url)
        if not found or found["repository"].startswith("datasets/"):
            raise ValueError("an address on the Hub is hf://datasets/OWNER/NAME, maybe with @REVISION and /FOLDER")
        if unknown := options.keys() - {"token", "endpoint", "revision", *_IGNORED_OPTIONS}:
            raise ValueError(f"the Hub takes the options token, endpoint and revision, not {min(unknown)}")
        revision = options.get("revision") or unquote(found["revision"] or "main")
        self._repository: dict[str, Any] = {"repo_id": found["repository"], "repo_type": found["kind"] or "model"}
        self._branch = self._repository | {"revision": revision}
        self._folder = found["folder"] or ""
        self._api = huggingface_hub.HfApi(options.get("endpoint"), options.get("token"), library_name="hfvision")
        self._silence = silence
        self._signed: dict[str, str] = {}
        self._signing = threading.Lock()
        self._uploaded: dict[str, Any] = {}

    def path(self, name: str) -> str:
        return f"{self._folder}/{name}".lstrip("/")

    def version(self, name: str) -> str | None:
        """Return the current commit."""
        with self._head(name) as response:
            return response.headers.get("X-Repo-Commit")

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        """Read a range from the file's signed address, where requests do not count against the limit."""
        signed = self._signed_address(name)
        try:
            return super().read_range(name, start, stop)
        except StatusError as error:
            if error.status != _FORBIDDEN or not signed:
                raise
        self._signed_address(name, expired=signed)
        return super().read_range(name, start, stop)

    def _signed_address(self, name: str, expired: str | None = None) -> str:
        """Return where the Hub sends us for a file, or "" if it has the file itself.

        It is asked without a range, since an address may be signed for only the range that it was asked with.
        """
        with self._signing:
            if self._signed.get(name, expired) == expired:
                with self._head(name) as response:
                    place = response.headers.get("Location", "")
                    if response.status_code >= _FIRST_ERROR:
                        raise self._error(_as_response(response))
                self._signed[name] = place if re.match(r"https?://.*\?", place) else ""
            return self._signed[name]

    @contextmanager
    def _head(self, name: str) -> Iterator[Any]:
        """Ask for a file's headers. A repository that was renamed redirects to its new name."""
        url = self._url(name)
        for renames in range(_MOST_RENAMES + 1):
            with self._stream("HEAD", url, self._login(), follow_redirects=False) as response:
                moved_to = response.headers.get("Location", "")
                if "X-Repo-Commit" in response.headers or not re.match("/[^/]", moved_to) or renames == _MOST_RENAMES:
                    yield response
                    return
            url = urljoin(url, moved_to)

    def names(self, depth: int | None) -> list[str]:
        return [name for name in self.sizes() if depth is None or name.count("/") < depth]

    def sizes(self) -> dict[str, int]:
        """Return the size of every file in the folder and its subfolders."""
        with suppress(errors.EntryNotFoundError), _offline_as_error():
            tree = self._api.list_repo_tree(path_in_repo=self._folder or None, recursive=True, **self._branch)
            files = (entry for entry in tree if isinstance(entry, huggingface_hub.RepoFile))
            return {file.path.removeprefix(self.path("")): file.size for file in files}
        return {}

    def prepare_commits(self) -> bool:
        """Check, without a commit, that the token may write. Return True if the repository had to be created."""
        with _offline_as_error():
            if is_new := not self._api.repo_exists(**self._repository):
                self._api.create_repo(private=True, **self._repository)
            probe = huggingface_hub.CommitOperationAdd(self.path("probe.txt"), b"probe")
            self._api.preupload_lfs_files(additions=[probe], **self._branch)
        return is_new

    def upload(self, files: Mapping[str, Path]) -> None:
        """Send the files' bytes, which nobody sees before a commit names them. The Hub skips those that it has."""
        added = {name: huggingface_hub.CommitOperationAdd(self.path(name), file) for name, file in files.items()}
        self._api.preupload_lfs_files(additions=added.values(), **self._branch)
        self._uploaded |= added  # or the commit would hash and offer each file again

    def commit(
        self, files: Mapping[str, Path | bytes], removed: Collection[str], message: str, parent: str | None
    ) -> str:
        """Commit the files and removals on top of `parent`, and return the new commit.

        This is safe to repeat after a lost response, since the first of `files` tells whether the commit is there.
        """
        present = self.sizes().keys() & set(removed) if removed else ()
        operations: list[Any] = [huggingface_hub.CommitOperationDelete(self.path(name)) for name in sorted(present)]
        operations += [
            self._uploaded.get(name) or huggingface_hub.CommitOperationAdd(self.path(name), file)
            for name, file in files.items()
        ]
        try:
            settings = self._branch | {"commit_message": message, "parent_commit": parent}
            new = self._api.create_commit(operations=operations, **settings).oid
        except errors.HfHubHTTPError as error:
            if status_of(error) != _OTHER_PARENT:
                raise
            name, mark = next(iter(files.items()))
            with suppress(FileNotFoundError):
                if self.read(name) == mark:
                    return self.version(name) or ""
            raise OvertakenError from None
        for name in files:
            self._uploaded.pop(name, None)
        return new

    def _error(self, response: Response) -> OSError:
        """Translate a failure. Only EntryNotFound is a missing file, since a hidden repository also gives 404."""
        code = response.headers.get("X-Error-Code", "")
        if code == "EntryNotFound":
            return FileNotFoundError()
        reason = response.headers.get("X-Error-Message") or code or response.reason
        return StatusError(response.status, reason, response.headers)

    @contextmanager
    def _request(self, name: str, headers: dict[str, str]) -> Iterator[Response]:
        is_part = bool(re.fullmatch(r"bytes=\d+-\d+", headers.get("Range", "")))
        signed = self._signed.get(name) if is_part else None
        if signed:  # not through the library's backoff, which would log the signature
            stream = get_session().stream("GET", signed, headers=headers, timeout=self._silence)
        else:
            stream = self._stream("GET", self._url(name), headers | self._login())
        with stream as response:
            yield _as_response(response)

    @contextmanager
    def _stream(self, method: Any, url: str, headers: dict[str, str], **settings: Any) -> Iterator[Any]:
        pauses = {"base_wait_time": self._silence / 20, "max_wait_time": self._silence / 2}
        with (
            _offline_as_error(),
            http_stream_backoff(method, url, headers=headers, timeout=self._silence, **pauses | settings) as response,
        ):
            yield response

    def _url(self, name: str) -> str:
        return huggingface_hub.hf_hub_url(filename=self.path(name), endpoint=self._api.endpoint, **self._branch)

    def _login(self) -> dict[str, str]:
        return build_hf_headers(token=self._api.token, library_name="hfvision")


def _as_response(response: Any) -> Response:
    return Response(response.status_code, response.reason_phrase, response.headers, response.iter_bytes())


@contextmanager
def _offline_as_error() -> Iterator[None]:
    try:
        yield
    except errors.OfflineModeIsEnabled:
        raise OfflineError from None


def options_for(url: str, config: datasets.DownloadConfig) -> dict[str, Any]:
    """Pick a URL's options from those of `datasets`, which are for one file system or are a dict by protocol."""
    given = config.storage_options
    protocol = url.partition("://")[0]
    options = given.get(protocol, {name: value for name, value in given.items() if not is_protocol(name)})
    if is_repository(url):
        hub = given.get(protocol, {})
        return {**hub, "token": config.token if hub.get("token") is None else hub["token"]}
    return dict(options)


def read_image_at(url: str) -> bytes:
    """Read the file that a row of a dataset names, in an archive, on a server or on the Hub."""
    image = datasets.Image()
    return image.embed_storage(pa.array([{"bytes": None, "path": url}], image.pa_type))[0]["bytes"].as_py()
