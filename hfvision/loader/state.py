"""Where a run stands: the few plain values that are saved, and the cursor that follows a Loader's passes."""

import hashlib
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import msgspec

from hfvision.errors import at_least
from hfvision.streams.stages.base import repeat_of

ORDER_VERSION = 1
"""Goes up with any change to which sample, or which draws, a position gets."""

_Count = Annotated[int, msgspec.Meta(ge=0)]


class _OrderVersion(msgspec.Struct):
    order_version: int


class SavedRemainder(msgspec.Struct, array_like=True, omit_defaults=True):
    """A `Remainder`. `used` is hexadecimal, with a bit for each index from `start`. `earlier` has counts of shards."""

    cycle: _Count
    start: _Count
    used: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]+\Z")] = "0"
    earlier: list[list[_Count]] = []


class SavedMix(msgspec.Struct, array_like=True):
    """The latest change of a mix: the fields of a `ResumedMix`."""

    first_cycle: _Count
    rest: Annotated[int, msgspec.Meta(ge=1)]
    remainders: list[SavedRemainder]


class State(_OrderVersion, omit_defaults=True):
    """A run whose next batch is `step` of `epoch`. `seed` is text, as it may be too large for JSON readers.

    Attributes:
        offset: The position of that batch is this plus `step` times `global_batch_size`.
        steps: The batches of all epochs so far. Without it, the earlier epochs count as whole ones.
        group_size: The global batch size by which `group_by` has sorted this epoch, if that is another.
        shards: How many shards each source has, so that the stream can be made as it was before an append.
        shares: The samples that each stream of a mix gives to an epoch.
    """

    stream: str
    seed: str
    global_batch_size: Annotated[int, msgspec.Meta(ge=1)]
    epoch: _Count
    step: _Count
    details: str = ""
    group_by: str = ""
    repeats: _Count = 0
    offset: int = 0
    steps: _Count | None = None
    group_size: _Count = 0
    shards: list[_Count] = []
    shares: list[_Count] = []
    mix: SavedMix | None = None

    @property
    def position(self) -> int:
        return self.offset + self.step * self.global_batch_size


def digest(values: list[Any]) -> str:
    return hashlib.sha256(msgspec.json.encode(values)).hexdigest()[:32]


def parse_state(given: Mapping[str, Any]) -> State:
    try:
        if (version := msgspec.convert(given, _OrderVersion).order_version) != ORDER_VERSION:
            raise ValueError(
                f"The state is of order version {version}, and this hfvision has {ORDER_VERSION}. Upgrade hfvision."
            )
        state = msgspec.convert(given, State)
    except msgspec.ValidationError as error:
        raise ValueError(f"This is not a state from Loader.state_dict(): {error}.") from None
    if state.repeats > state.epoch or state.position < 0:
        raise ValueError("This is not a state from Loader.state_dict(): its place is in no epoch.")
    return state


class Place(NamedTuple):
    """A step of a pass. `epoch` counts the passes, of which the last `repeats` were in one epoch of a framework.

    Attributes:
        total: The steps of the run before this one, or None if all earlier epochs count as whole.
        is_in_rest: The step is one of a `Run.rest`.
    """

    epoch: int = 0
    step: int = 0
    repeats: int = 0
    total: int | None = None
    is_in_rest: bool = False

    @property
    def cycle(self) -> int:
        """The number that decides the pass's order and draws."""
        return repeat_of(self.epoch - self.repeats, self.repeats)


class Pass:
    """A pass that is under way. `place` is that of its next batch."""

    def __init__(self, start: Place, steps: int) -> None:
        self.start = self.place = start
        self.steps = range(start.step, steps)


class Cursor:
    """The Loader's place. It is exposed as `sampler`, because frameworks call `loader.sampler.set_epoch`.

    Attributes:
        saved: Where a state resumes.
        next_start: Where the next pass begins. After a pass that was broken off, that is the next epoch.
    """

    def __init__(self) -> None:
        self.saved = self.next_start = Place()
        self._latest_start = Place()
        self._open: list[Pass] = []
        self._has_looked = False
        self._follows_framework = False

    @property
    def epoch(self) -> int:
        return (self.saved if self._open else self.next_start).epoch

    @property
    def before_look(self) -> Place:
        """Where a state resumes or, after one look at a first batch, where that batch is."""
        return self.next_start if self._has_looked and self.next_start[:2] < self.saved[:2] else self.saved

    @property
    def is_in_pass(self) -> bool:
        return bool(self._open)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch for a framework, which may pass through the Loader several times in it."""
        start = self._latest_start
        resumes_repeat = start.repeats and self.saved == start and start.epoch - start.repeats == epoch
        if not resumes_repeat:
            self.choose_epoch(epoch)
        self._follows_framework = True

    def choose_epoch(self, epoch: int) -> None:
        """Make the next pass give this epoch. A state that was loaded into it keeps its place."""
        epoch = at_least(0, epoch, "epoch")
        start = self._latest_start
        if start.epoch == self.saved.epoch == epoch and not start.repeats:
            self.next_start = start
            self._has_looked = False
        else:
            goes_on = epoch == self.next_start.epoch or start.epoch - start.repeats < epoch < self.next_start.epoch
            self.load(Place(epoch, total=self.next_start.total if goes_on else None))
        self._follows_framework = False

    def load(self, place: Place) -> None:
        self.saved = self.next_start = self._latest_start = place
        self._open.clear()
        self._has_looked = False

    def begin(self, steps: int) -> Pass:
        """Open a pass through an epoch of that many steps."""
        start = self.next_start
        if not (self._follows_framework or start.step or start.is_in_rest):
            start = start._replace(repeats=0)
        if start.total is None:
            start = start._replace(total=start.epoch * steps + start.step)
        self._open.append(Pass(start, steps))
        return self._open[-1]

    def advance(self, current: Pass) -> None:
        """Note that the user gets the next batch of a pass."""
        start = current.start
        current.place = current.place._replace(step=current.place.step + 1, total=(current.place.total or 0) + 1)
        if current not in self._open:  # another epoch was chosen in the meantime
            return
        following = Place(start.epoch + 1, 0, start.repeats + 1 if self._follows_framework else 0, current.place.total)
        is_first = current.place.step == start.step + 1
        is_last = current.place.step == current.steps.stop
        # One look at a first batch does not use up its epoch. More in a row do, or `next(iter(loader))` would repeat.
        if self._has_looked or is_last or not is_first:
            self.next_start = max(following, self.next_start, key=lambda place: place[:3])
        self._has_looked = is_first and not is_last
        if is_last:  # since frameworks that know len() never ask for one more batch
            self.saved = self.next_start
            self.end(current)
        else:
            self.saved = current.place
            self._latest_start = start

    def end(self, current: Pass) -> None:
        """Close a pass. If it ran inside another, as `next(iter(loader))` in a loop does, the place is that one's."""
        if current in self._open:
            self._open.remove(current)
            # An iterator that gave only one batch may be a look that was never closed.
            loops = [outer for outer in self._open if outer.place.step > outer.start.step + 1]
            if loops and current.place.step < current.steps.stop:
                self.saved = loops[-1].place
