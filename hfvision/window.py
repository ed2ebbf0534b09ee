"""Sizes and rectangles of whole pixels."""

from typing import NamedTuple, Self

Size = tuple[int, int]
"""(height, width) in pixels."""
# Windows are made by the dozen for each sample. This skips a named tuple's own constructor, which is written in Python.
_new = tuple.__new__


class Window(NamedTuple):
    """A rectangle of whole pixels, counted from 0."""

    top: int
    left: int
    height: int
    width: int

    @classmethod
    def whole(cls, size: Size) -> Self:
        return _new(cls, (0, 0, size[0], size[1]))

    @classmethod
    def between(cls, left: int, top: int, right: int, bottom: int) -> Self:
        """The pixels from (left, top) up to but without (right, bottom); none if the edges are crossed."""
        return _new(cls, (top, left, bottom - top if bottom > top else 0, right - left if right > left else 0))

    @property
    def bottom(self) -> int:
        """The first row below it."""
        return self.top + self.height

    @property
    def right(self) -> int:
        """The first column to the right of it."""
        return self.left + self.width

    @property
    def size(self) -> Size:
        """(height, width)."""
        return self.height, self.width

    @property
    def xyxy(self) -> tuple[int, int, int, int]:
        """(left, top, right, bottom)."""
        top, left, height, width = self
        return left, top, left + width, top + height

    @property
    def is_empty(self) -> bool:
        return self.height == 0 or self.width == 0

    @property
    def slices(self) -> tuple[slice, slice]:
        """Rows and columns, as in `image[window.slices]`."""
        top, left, height, width = self
        return slice(top, top + height), slice(left, left + width)

    def overlap(self, other: "Window") -> "Window":
        top, left, height, width = self
        other_top, other_left, other_height, other_width = other
        right, bottom = min(left + width, other_left + other_width), min(top + height, other_top + other_height)
        return Window.between(max(left, other_left), max(top, other_top), right, bottom)

    def relative_to(self, outer: "Window") -> "Window":
        return Window(self.top - outer.top, self.left - outer.left, self.height, self.width)
