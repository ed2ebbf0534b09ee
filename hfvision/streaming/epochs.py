"""The internal side of a stream, where each lookup takes the epoch as an argument."""

from dataclasses import dataclass
from typing import Any

from hfvision.pipeline.context import Context, sample_rng
from hfvision.streaming.partners import Place, partner_distances
from hfvision.streaming.stages.base import ShardSpan, Stage


@dataclass(frozen=True)
class Epochs:
    """`fixed` is the epoch that stands for every other, after `Stream.at_epoch`."""

    stage: Stage
    seed: int = 0
    fixed: int | None = None

    @property
    def identity(self) -> list[Any]:
        return self.stage.identity if self.fixed is None else ["at epoch", self.fixed, self.stage.identity]

    def actual(self, epoch: int) -> int:
        return epoch if self.fixed is None else self.fixed

    def item(
        self, position: int, epoch: int, stand_in: int | None = None, skip_keys: frozenset[str] = frozenset()
    ) -> Any:
        """With `stand_in`, the sample at that position takes this one's place, and its draws."""
        epoch, taken = self.actual(epoch), position if stand_in is None else stand_in
        drawing = taken if self.stage.mixes else position  # or each stand-in might draw the same bad partner
        context = Context(sample_rng(self.seed, epoch, self.stage.seed_position(drawing)), epoch)
        if self.stage.mixes:
            context._place = Place(self.stage, taken, epoch, skip_keys)
        return self.stage.item(taken, epoch, context)

    def raw_item(self, position: int, epoch: int) -> Any:
        return self.stage.raw_item(position, self.actual(epoch))

    def spans(self, epoch: int) -> list[ShardSpan]:
        spans = list(self.stage.spans(self.actual(epoch)))
        if not self.stage.mixes:
            return spans
        stride, count = partner_distances(self.stage)
        return [span.widened(stride * count, stride, self.stage.length) for span in spans]
