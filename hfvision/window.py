"""Sizes and rectangles of whole pixels."""

from typing import NamedTuple, Self

Size = tuple[int, int]
"""(height, width) in pixels."""
# Each sample needs dozens of windows, so they bypass the named tuple's slow constructor, which is written in Python.
_new = tuple.__new__


class Window(NamedTuple):
    """A rectangle of whole pixels, such as a tile's place in its image.

    Attributes:
        top: The first row, counted from 0.
        left: The first column, counted from 0.
        height: The number of rows.
        width: The number of columns.
    """

    top: int
    left: int
    height: int
    width: int

    @classmethod
    def whole(cls, size: Size) -> Self:
        return _new(cls, (0, 0, size[0], size[1]))

    @classmethod
    def between(cls, left: int, top: int, right: int, bottom: int) -> Self:
        """Make the window from (left, top) up to but without (right, bottom). It is empty if the edges are crossed."""
        return _new(cls, (top, left, bottom - top if bottom > top else 0, right - left if right > left else 0))

    @property
    def bottom(self) -> int:
        """The first row below the window."""
        return self.top + self.height

    @property
    def right(self) -> int:
        """The first column to the right of the window."""
        return self.left + self.width

    @property
    def size(self) -> Size:
        """The window's (height, width)."""
        return self.height, self.width

    @property
    def xyxy(self) -> tuple[int, int, int, int]:
        """The window as a box: (left, top, right, bottom)."""
        top, left, height, width = self
        return left, top, left + width, top + height

    @property
    def is_empty(self) -> bool:
        return self.height == 0 or self.width == 0

    @property
    def slices(self) -> tuple[slice, slice]:
        """The slices of rows and columns, for use as `image[window.slices]`."""
        top, left, height, width = self
        return slice(top, top + height), slice(left, left + width)

    def overlap(self, other: "Window") -> "Window":
        top, left, height, width = self
        other_top, other_left, other_height, other_width = other
        right, bottom = min(left + width, other_left + other_width), min(top + height, other_top + other_height)
        return Window.between(max(left, other_left), max(top, other_top), right, bottom)

    def relative_to(self, outer: "Window") -> "Window":
        return Window(self.top - outer.top, self.left - outer.left, self.height, self.width)
