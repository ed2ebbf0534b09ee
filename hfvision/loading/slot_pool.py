"""Lends the shared memory that workers render batches into, and uses it again and again."""

import weakref

import numpy as np

from hfvision.streaming.shared_memory import SharedSlots

# The batch in use and the one before it, which a loop variable holds while the next is fetched, and one more.
_MAX_LENT = 3


class SlotPool:
    """Decides, in the training process, which slot each batch gets. A slot is not used while a tensor shows it."""

    def __init__(self, in_flight: int) -> None:
        self._count = in_flight + _MAX_LENT + 1
        self.slots = SharedSlots.create(self._count)
        self._with_workers: set[int] = set()
        self._lent: dict[int, weakref.ref[np.ndarray]] = {}

    def reserve(self) -> int:
        """A slot for a worker. The lowest, so that as few as possible ever take memory."""
        self._forget_returned()
        slot = next(slot for slot in range(self._count) if slot not in self._with_workers and slot not in self._lent)
        self._with_workers.add(slot)
        return slot

    def receive(self, slot: int, nbytes: int) -> np.ndarray:
        """What a worker wrote. It is a copy if the user is collecting batches, so that slots never run out."""
        self._with_workers.remove(slot)
        self._forget_returned()
        block = self.slots.block(slot, nbytes)
        if len(self._lent) >= _MAX_LENT:
            return block.copy()
        self._lent[slot] = weakref.ref(block)  # every view, and every tensor made of one, holds this array
        return block

    def recall(self) -> None:
        """Take back the slots of an unfinished pass, once its workers have stopped writing."""
        self._with_workers.clear()

    def _forget_returned(self) -> None:
        self._lent = {slot: block for slot, block in self._lent.items() if block() is not None}
