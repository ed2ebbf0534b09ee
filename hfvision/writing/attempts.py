"""One attempt at writing a folder, and the hidden store in which its files gather."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from hfvision.errors import DataError
from hfvision.storage.store import Store

_MARK = "attempt"


@dataclass(frozen=True)
class Attempt:
    store: Store
    name: str = field(default_factory=lambda: uuid.uuid4().hex)

    @contextmanager
    def running(self, is_wanted: Callable[[str], bool] = lambda name: False) -> Iterator[None]:
        """Marks the store as this attempt's, and clears it of the earlier files that are not wanted."""
        self.store.write(_MARK, self.name.encode())
        try:
            for name in self.store.names():
                if name != _MARK and not is_wanted(name):
                    self.store.remove(name)
            yield
        finally:
            self.remove_mark()

    def remove_mark(self) -> None:
        with suppress(OSError):  # must not hide why the attempt failed
            if self.sees_mark():
                self.store.remove(_MARK)

    def sees_mark(self) -> bool:
        return self.store.read(_MARK) == self.name.encode()

    def check_turn(self) -> None:
        """Where there are no locks, the later of two attempts goes on."""
        if not self.sees_mark():
            raise DataError(f"Another build has taken over {self.store}. Wait for it, or choose another folder.")
