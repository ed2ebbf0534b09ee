"""The samples of a tar that others wrote, with the place of each member."""

import re
import tarfile
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from hfvision.errors import DataError, ShardError

_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"\x04\x22\x4d\x18")
_MEMBER = re.compile(r"((?:.*/)?[^./]+)\.([^/]+)")  # webdataset's rule: the key ends at the name's first dot
_READ_BYTES = 2**20


class TarSample(NamedTuple):
    """`members` have their bytes by suffix, with the key as "__key__". `offsets` are in the tar."""

    members: dict[str, bytes | str]
    offsets: dict[str, int]


def tar_samples(path: Path, name: str) -> Generator[TarSample, None, None]:
    """Members that follow one another under one key are a sample. `name` is for messages."""
    sample = None
    for info, data in _files(path, name):
        if not (parts := _MEMBER.fullmatch(info.name)) or re.match(r"__\w+__(/|$)", info.name):
            continue  # as webdataset does with hidden files, those without a suffix, and its own
        key, suffix = parts[1], parts[2].lower()
        if sample and sample.members["__key__"] != key:
            yield sample
            sample = None
        sample = sample or TarSample({"__key__": key}, {})
        if suffix in sample.members:
            raise ShardError(f"{name} has {info.name!r} twice in a row. Give each sample a key of its own.")
        sample.members[suffix], sample.offsets[suffix] = data, info.offset_data
    if sample:
        yield sample


def refuse_compressed(name: object) -> DataError:
    return DataError(
        f"{name} is a compressed tar, in which no image can be reached without reading all before it. Decompress it, "
        "as with gunzip or unzstd, and index the plain .tar. Images take hardly more room that way."
    )


def _files(path: Path, name: str) -> Iterator[tuple[tarfile.TarInfo, bytes]]:
    with path.open("rb") as file:
        if file.read(8).startswith(_COMPRESSED):
            raise refuse_compressed(name)
        file.seek(0)
        try:
            with tarfile.open(fileobj=file, mode="r:") as tar:
                while (info := tar.next()) is not None:
                    tar.members.clear()  # type: ignore[attr-defined]  # or it would keep every header
                    if info.islnk() or info.issym() or info.issparse():
                        raise ShardError(
                            f"{name} has {info.name!r} as a link or a sparse file. Pack it again, with "
                            "`tar --dereference --hard-dereference`."
                        )
                    if info.isfile():
                        file.seek(info.offset_data)
                        if len(data := file.read(info.size)) < info.size:
                            raise tarfile.ReadError("it ends inside a member")
                        yield info, data
                _check_end(file, tar.offset)
        except tarfile.TarError as error:
            raise ShardError(f"{name} is no tar, or is cut off or damaged: {error}. Copy it again.") from None


def _check_end(file: IO[bytes], offset: int) -> None:
    """Python's tarfile ends quietly at a cut between two members, and at a damaged header."""
    file.seek(offset)
    if len(rest := file.read(_READ_BYTES)) < tarfile.BLOCKSIZE:
        raise tarfile.ReadError("it lacks its end")
    while rest:
        if any(rest):
            raise tarfile.ReadError(f"what follows byte {offset} is no member")
        rest = file.read(_READ_BYTES)
