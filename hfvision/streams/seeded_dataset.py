"""A stage with the seed of its draws: what a stream and a Loader take their samples from."""

import sys
from dataclasses import dataclass
from types import FrameType
from typing import Any

from hfvision.streams.stages.base import EPOCHS, Pinned, ShardSpan, Stage, training_epoch
from hfvision.streams.stages.combine import Mixed
from hfvision.streams.stages.partners import StreamPosition, partner_distances
from hfvision.streams.stages.weighted import Sampled
from hfvision.transforms.base import Context, sample_rng
from hfvision.utils import key_of


def dataloader_seed(caller: str) -> int | None:
    """Draw a seed from torch's generator if torch's DataLoader is asking the module `caller` for a sample.

    It may ask through other datasets, such as a ConcatDataset, and without workers only the call stack shows it. What
    is read from elsewhere in hfvision, as by a user's transform, must stay repeatable and gets None.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module == "torch.utils.data._utils.fetch":
            return int(sys.modules["torch"].randint(1, 2**63 - 1, ()))
        if module.startswith("hfvision.") and module != caller:
            return None
        frame = frame.f_back
    return None


@dataclass(frozen=True)
class SeededDataset:
    """A stage with the seed of its draws. After `Stream.at_epoch`, the epoch `fixed` stands for every other."""

    stage: Stage
    seed: int = 0
    fixed: int | None = None

    @property
    def identity(self) -> list[Any]:
        return self.stage.identity if self.fixed is None else ["at epoch", self.fixed, self.stage.identity]

    def actual(self, epoch: int) -> int:
        """Return the epoch whose samples are given when that one is asked for."""
        return epoch if self.fixed is None else self.fixed

    def item(
        self,
        position: int,
        epoch: int,
        stand_in: int | None = None,
        skip_keys: frozenset[str] = frozenset(),
        drafts: bool = False,
        step: int | None = None,
    ) -> Any:
        """Make a sample, or with `drafts` maybe its draft.

        With `stand_in`, the sample at that position takes this one's place, and its draws. `step` is that of the run.
        """
        epoch = self.actual(epoch)
        taken = position if stand_in is None else stand_in
        needs_partners = self.stage.traits.needs_partners
        drawing = taken if needs_partners else position  # or each stand-in might draw the same bad partner
        context = Context(sample_rng(self.seed, epoch, self.stage.seed_position(drawing)), training_epoch(epoch))
        context._wants_draft = drafts
        context.step = 0 if step is None and not epoch else step
        if needs_partners:
            context._place = StreamPosition(self.stage, taken, epoch, skip_keys)
        return self.stage.item(taken, epoch, context)

    def fresh_item(self, position: int, seed: int) -> Any:
        """Make a sample for a caller that knows no epoch, with draws from `seed`."""
        rng = sample_rng(key_of(self.seed, seed), 0, position)
        # In any one cycle, a mix may show only a part of a stream.
        cycle = seed % EPOCHS if _leaves_samples_out(self.stage) else 0
        place = StreamPosition(self.stage, position, cycle)
        return self.stage.item(position, cycle, Context(rng, None, _place=place))

    def raw_item(self, position: int, epoch: int) -> Any:
        return self.stage.raw_item(position, self.actual(epoch))

    def spans(self, epoch: int) -> list[ShardSpan]:
        """List when each remote shard is read, for a sample or for its partners."""
        spans = list(self.stage.spans(self.actual(epoch)))
        if not self.stage.traits.needs_partners:
            return spans
        stride, count = partner_distances(self.stage)
        return [span.widen(stride * count, stride, self.stage.length) for span in spans]


def _leaves_samples_out(stage: Stage) -> bool:
    if isinstance(stage, Sampled):
        return True
    if isinstance(stage, Mixed) and any(
        0 < share < part.length for share, part in zip(stage.shares, stage.parts, strict=True)
    ):
        return True
    return not isinstance(stage, Pinned) and any(map(_leaves_samples_out, stage.parents))
