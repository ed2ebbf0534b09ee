"""Where a run stands, as a few plain values."""

import hashlib
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from hfvision.streams.stages.base import identity_details
from hfvision.streams.stream import Stream, epochs_of

ORDER_VERSION = 1
"""Goes up with any change to which sample, or which draws, a position gets."""

_Count = Annotated[int, msgspec.Meta(ge=0)]


class _OrderVersion(msgspec.Struct):
    order_version: int


class State(_OrderVersion, omit_defaults=True):
    """`step` batches of `epoch` have been received. `seed` is text, as it may be too large for other JSON readers."""

    stream: str
    seed: str
    global_batch_size: _Count
    epoch: _Count
    step: _Count
    details: str = ""
    group_by: str = ""


def stream_digest(stream: Stream) -> str:
    """Of the rows, and of all that decides their order. Transforms and the place of the shards have no part in it."""
    return hashlib.sha256(msgspec.json.encode([stream.metainfo.classes, epochs_of(stream).identity])).hexdigest()[:32]


def details_digest(stream: Stream) -> str:
    """Hash the `identity_details`. Most streams have none, and get an empty text."""
    details = identity_details(epochs_of(stream).stage)
    return hashlib.sha256(msgspec.json.encode(details)).hexdigest()[:32] if details else ""


def checked_state(given: Mapping[str, Any], own: State, length: int) -> State:
    """`own` is the state of the Loader that is to go on from `given`."""
    try:
        if (version := msgspec.convert(given, _OrderVersion).order_version) != ORDER_VERSION:
            raise ValueError(
                f"The state is of order version {version}, and this hfvision has {ORDER_VERSION}. Upgrade hfvision."
            )
        state = msgspec.convert(given, State)
    except msgspec.ValidationError as error:
        raise ValueError(f"This is not a state from Loader.state_dict(): {error}.") from None
    anew = f"To begin that epoch anew, call set_epoch({state.epoch}) instead."
    if state.seed != own.seed:
        raise ValueError(f"The state is from a stream with seed {state.seed}, and this has seed {own.seed}. {anew}")
    if state.stream != own.stream or state.details not in ("", own.details):
        raise ValueError(
            "The state is from other data: the shards, split, classes, tiles, filter, sampling or shuffle differ from "
            f"this stream's. Make the stream as it was. {anew}"
        )
    if state.step and state.global_batch_size != own.global_batch_size:
        raise ValueError(
            f"The state is from a global batch size of {state.global_batch_size}, and batch_size times the ranks is "
            f"{own.global_batch_size} here. Make them equal. {anew}"
        )
    if state.step and state.group_by != own.group_by:
        raise ValueError(f"The state is from a Loader with group_by={state.group_by or None!r}. Give that. {anew}")
    if state.step * state.global_batch_size >= max(length, 1):
        raise ValueError(f"The state's step, {state.step}, lies beyond the end of an epoch. {anew}")
    return state
