"""Sizes and rectangles of whole pixels."""

from typing import NamedTuple, Self

Size = tuple[int, int]
"""(height, width) in pixels."""


class Window(NamedTuple):
    """A rectangle of whole pixels, counted from 0."""

    top: int
    left: int
    height: int
    width: int

    @classmethod
    def whole(cls, size: Size) -> Self:
        return cls(0, 0, *size)

    @classmethod
    def between(cls, left: int, top: int, right: int, bottom: int) -> Self:
        """The pixels from (left, top) up to but without (right, bottom); none if the edges are crossed."""
        return cls(top, left, max(bottom - top, 0), max(right - left, 0))

    @property
    def bottom(self) -> int:
        return self.top + self.height

    @property
    def right(self) -> int:
        return self.left + self.width

    @property
    def size(self) -> Size:
        return self.height, self.width

    @property
    def xyxy(self) -> tuple[int, int, int, int]:
        return self.left, self.top, self.right, self.bottom

    @property
    def is_empty(self) -> bool:
        return self.height == 0 or self.width == 0

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def overlap(self, other: "Window") -> "Window":
        return Window.between(
            max(self.left, other.left),
            max(self.top, other.top),
            min(self.right, other.right),
            min(self.bottom, other.bottom),
        )

    def relative_to(self, outer: "Window") -> "Window":
        return Window(self.top - outer.top, self.left - outer.left, self.height, self.width)
