"""`Run`: what a Loader takes its samples from, and how it goes on from a state when something has changed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from hfvision.loader.state import ORDER_VERSION, Place, SavedMix, SavedRemainder, State, digest
from hfvision.streams.seeded_dataset import SeededDataset
from hfvision.streams.stages.base import Source, Stage, identity_details, sources
from hfvision.streams.stages.combine import Mixed, Remainder, ResumedMix, remainders_at
from hfvision.streams.stages.map import Changed


@dataclass(frozen=True)
class Samples:
    """A stream's samples and classes."""

    dataset: SeededDataset
    classes: tuple[str, ...]

    @cached_property
    def digests(self) -> tuple[str, str]:
        """Hashes of the rows and of all that decides their order, for `State.stream` and `State.details`.

        Transforms and the place of the shards have no part in them. Most streams have no `identity_details`.
        """
        return self.digests_with(self.classes)

    def digests_with(self, classes: tuple[str, ...]) -> tuple[str, str]:
        """Return the digests that the samples would have with these classes."""
        identity, details, found_classes = self._identity
        # Black and white masks had no classes in earlier releases, whose states must stay readable.
        counted = () if classes in found_classes else classes
        return digest([counted, identity]), digest(details) if details else ""

    @cached_property
    def _identity(self) -> tuple[list[Any], list[Any], list[Any]]:
        stage = self.dataset.stage
        found_classes = [getattr(getattr(leaf, "source", None), "found_classes", ()) for leaf in sources(stage)]
        return self.dataset.identity, identity_details(stage), found_classes

    @property
    def mix(self) -> Mixed | None:
        """The mix with weights that decides which sample each position has."""
        stage = self.dataset.stage
        while isinstance(stage, Changed):
            stage = stage.parent
        return stage if isinstance(stage, Mixed) and stage.weights is not None and self.dataset.fixed is None else None

    def with_stage(self, stage: Stage) -> "Samples":
        return replace(self, dataset=replace(self.dataset, stage=stage))

    def with_mix(self, mix: Mixed) -> "Samples":
        def rebuild(stage: Stage) -> Stage:
            return stage.with_parents([rebuild(stage.parent)]) if isinstance(stage, Changed) else mix

        return self.with_stage(rebuild(self.dataset.stage))


class Rest(NamedTuple):
    """What was left of an epoch when something changed.

    Its steps are numbered from `first_step`, so that the last has the number that it has in any other epoch. Step 0
    would begin at the position `offset` of `samples`.
    """

    samples: Samples
    offset: int
    first_step: int
    group_size: int


@dataclass(frozen=True)
class Run:
    """The samples of a Loader's epochs, and the `rest` of one that has others or other steps."""

    samples: Samples
    step_size: int
    drop_last: bool
    group_by: str
    rest: Rest | None = None

    def count_steps(self, length: int) -> int:
        return length // self.step_size if self.drop_last else -(-length // self.step_size)

    @property
    def steps(self) -> int:
        """The steps of a whole epoch."""
        return self.count_steps(self.samples.dataset.stage.length)

    def samples_of(self, is_in_rest: bool) -> Samples:
        return self.rest.samples if self.rest and is_in_rest else self.samples

    def steps_before(self, place: Place) -> int:
        return place.epoch * self.steps + place.step if place.total is None else place.total

    def state(self, place: Place) -> State:
        rest = self.rest if place.is_in_rest else None
        samples = self.samples_of(place.is_in_rest)
        stream, details = samples.digests
        mix = samples.mix
        return State(
            order_version=ORDER_VERSION,
            stream=stream,
            seed=str(samples.dataset.seed),
            global_batch_size=self.step_size,
            epoch=place.epoch,
            step=place.step,
            details=details,
            group_by=self.group_by,
            repeats=place.repeats,
            offset=rest.offset if rest else 0,
            steps=self.steps_before(place),
            group_size=rest.group_size if rest and self.group_by else 0,
            shards=_shard_counts(samples.dataset.stage),
            shares=mix.shares if mix else [],
            mix=_save_mix(mix) if isinstance(mix, ResumedMix) else None,
        )

    def resumed(self, state: State) -> tuple["Run", Place]:
        """Return this run as it goes on from a state, and the place of its next batch.

        Raises ValueError unless the stream is that of the state, apart from appends and the weights of its mix.
        """
        saved = _saved_samples(self.samples, state)
        left = saved.dataset.stage.length - state.position
        if left <= 0 < state.position:
            raise ValueError(f"The state's step, {state.step}, lies beyond the end of an epoch.")
        if state.position and state.group_by != self.group_by:
            raise ValueError(f"The state is from a Loader with group_by={state.group_by or None!r}. Give that.")
        total = state.epoch * self.steps + state.step if state.steps is None else state.steps
        place = Place(state.epoch, 0, state.repeats, total)
        samples = self.samples  # of the whole epochs, while `saved` are those of this one
        if (mix := samples.mix) and (saved_mix := saved.mix):
            if saved.digests != samples.digests:
                if state.position and self.group_by:
                    raise ValueError(
                        "With group_by, a mix can change only between epochs. Make it as it was until then."
                    )
                left = min(left, mix.length) if state.position else mix.length
                saved = samples.with_mix(_changed_mix(mix, saved_mix, state.position, place.cycle, left))
            samples = saved
        run = replace(self, samples=samples, rest=None)
        if not state.position:
            return run, place
        steps_left = self.count_steps(left)
        if not steps_left:  # only a last step was left, which drop_last now leaves out
            return run, Place(state.epoch + 1, total=total)
        first_step = self.steps - steps_left
        offset = saved.dataset.stage.length - left - first_step * self.step_size
        group_size = state.group_size or state.global_batch_size
        if saved is samples and offset == 0 and group_size == self.step_size:
            return run, place._replace(step=first_step)
        rest = Rest(saved, offset, first_step, group_size)
        return replace(run, rest=rest), place._replace(step=first_step, is_in_rest=True)


def _saved_samples(current: Samples, state: State) -> Samples:
    """Make the samples that a state was saved with, from the stream as it is now."""
    if state.seed != (seed := str(current.dataset.seed)):
        raise ValueError(f"The state is from a stream with seed {state.seed}, and this has seed {seed}.")
    for samples in _earlier_versions(current, state):
        # An append may have added classes, after the others.
        fewest = len(current.classes) if samples is current else 0
        for count in range(len(current.classes), fewest - 1, -1):
            stream, details = samples.digests_with(current.classes[:count])
            if stream == state.stream and state.details in ("", details):
                found = samples if count == len(current.classes) else replace(samples, classes=current.classes[:count])
                return found.with_mix(_load_mix(found.mix, state.mix)) if state.mix and found.mix else found
    raise ValueError(
        "The state is from other data: the shards, split, classes, tiles, filter, sampling or shuffle differ from this "
        "stream's. Only the weights of the last mix may, and appends, unless balance, sample or an inner mix draws "
        "from them. Make the stream as it was, and add files only by `write` or `index` with mode='append'. For a "
        "state of 0.2.0 or earlier over a hold_out, give that allow_leaks=True, which chooses the images as they did."
    )


def _earlier_versions(current: Samples, state: State) -> Iterator[Samples]:
    """Yield the samples as they are, and as they may have been before appends and with the state's weights."""
    yield current
    stage = current.dataset.stage
    leaves = _appendable(stage)
    mix = current.mix
    if state.shards or state.shares:
        candidates = [state.shards]
    else:  # a state of an earlier release does not tell its shards, but those of one source can be tried
        candidates = [[count] for count in leaves[0].appends] if len(leaves) == 1 else []
    for counts in candidates:
        earlier = _before_appends(mix or stage, counts, is_mix=bool(mix)) if len(counts) == len(leaves) else None
        if earlier is None:
            return
        if mix is None:
            yield current.with_stage(earlier)
        elif len(state.shares) == len(mix.parts) and any(state.shares):
            yield current.with_mix(Mixed(earlier.parents, tuple(state.shares), sum(state.shares)))


def _appendable(stage: Stage) -> list[Source]:
    return [leaf for leaf in sources(stage) if leaf.takes_appends]


def _shard_counts(stage: Stage) -> list[int]:
    return [len(leaf.block_sizes) for leaf in _appendable(stage)]


def _before_appends(stage: Stage, counts: Sequence[int], is_mix: bool = False) -> Stage | None:
    """Give each source only its first shards. Return None for a mix within, whose parts could not go on evenly."""
    remaining = iter(counts)

    def cut(node: Stage) -> Stage | None:
        if isinstance(node, Source):
            count = next(remaining, 0) if node.takes_appends else 0
            return node.first_blocks(count) if count in node.appends else node
        parents = [parent for parent in map(cut, node.parents) if parent is not None]
        if tuple(parents) == node.parents:
            return node
        has_weights = isinstance(node, Mixed) and node.weights is not None and not (is_mix and node is stage)
        return None if has_weights or len(parents) < len(node.parents) else node.with_parents(parents)

    return cut(stage)


def _changed_mix(mix: Mixed, saved: Mixed, position: int, cycle: int, rest: int) -> ResumedMix:
    remainders = []
    for remainder, part in zip(remainders_at(saved, position, cycle), mix.parts, strict=True):
        is_earlier = (_shard_counts(stage) != _shard_counts(part) for stage in remainder.earlier)
        remainders.append(remainder._replace(earlier=remainder.earlier[: sum(is_earlier)]))
    return ResumedMix(mix.parts, mix.weights, mix.given_length, cycle, rest, tuple(remainders))


def _save_mix(mix: ResumedMix) -> SavedMix:
    remainders = []
    for cycle, start, used, earlier in mix.remainders:
        bits = sum(1 << (index - start) for index in used)
        remainders.append(SavedRemainder(cycle, start, f"{bits:x}", [_shard_counts(stage) for stage in earlier]))
    return SavedMix(mix.first_cycle, mix.rest, remainders)


def _load_mix(mix: Mixed, saved: SavedMix) -> ResumedMix:
    remainders = []
    for remainder, part in zip(saved.remainders, mix.parts, strict=True):
        bits = int(remainder.used, 16)
        used = tuple(remainder.start + bit for bit in range(bits.bit_length()) if bits >> bit & 1)
        earlier = tuple(_before_appends(part, counts) or part for counts in remainder.earlier)
        remainders.append(Remainder(remainder.cycle, remainder.start, used, earlier))
    return ResumedMix(mix.parts, mix.weights, mix.given_length, saved.first_cycle, saved.rest, tuple(remainders))
