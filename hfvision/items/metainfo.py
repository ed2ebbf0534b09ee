"""What the labels of a dataset mean."""

import colorsys

import msgspec

Color = tuple[int, int, int]


class Metainfo(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Facts that travel with the data. Label i is `classes[i]`, drawn in `palette[i]` (RGB, 0 to 255).

    `category_ids[i]` is the id that the source files give to class i. `task` decides the class of the items.
    """

    task: str = "detection"
    classes: tuple[str, ...] = ()
    palette: tuple[Color, ...] = ()
    category_ids: tuple[int | str, ...] = ()


def distinct_color(label: int) -> Color:
    """A colour for a class whose source names none. Golden-ratio steps keep neighbouring hues apart."""
    red, green, blue = colorsys.hsv_to_rgb(label * 0.618034 % 1, 0.85 - 0.2 * (label % 3), 1 - 0.2 * (label % 2))
    return round(red * 255), round(green * 255), round(blue * 255)
