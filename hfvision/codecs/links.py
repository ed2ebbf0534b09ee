"""What a shard holds in the place of a TIFF that stays where it is."""

import msgspec

from hfvision.errors import DataError

LINK_MAGIC = b"hfvision link\n"


class Link(msgspec.Struct, frozen=True, omit_defaults=True):
    """`url` is an absolute path, or a URL without its secrets. `fingerprint` is that of its `TiffImage`.

    Of a uint8 mask, `labels` has the label for each value, or -1 where there is none.
    """

    url: str
    height: int
    width: int
    fingerprint: int
    labels: tuple[int, ...] = ()

    def to_bytes(self) -> bytes:
        return LINK_MAGIC + msgspec.json.encode(self)


def is_link(data: bytes | memoryview) -> bool:
    return data[: len(LINK_MAGIC)] == LINK_MAGIC


def parse_link(data: bytes | memoryview, name: str) -> Link:
    try:
        return msgspec.json.decode(data[len(LINK_MAGIC) :], type=Link)
    except msgspec.DecodeError as error:
        raise DataError(f"{name} is a damaged link to a file: {error}. Build the shards again.") from None
