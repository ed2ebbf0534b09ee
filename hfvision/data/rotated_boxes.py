"""Rotated boxes as xyxyr: the box before turning, then degrees counter-clockwise, on screen, about its centre."""

from typing import Literal

import numpy as np

from hfvision.window import Size

AngleConvention = Literal["le90", "le135", "oc"]

_LEAST_ANGLES = {"le90": -90, "le135": -45}
_CORNER_SIGNS = np.array(((-1, -1), (1, -1), (1, 1), (-1, 1)), np.float64)


def _axes(degrees: np.ndarray) -> np.ndarray:
    """Return the (N, 2, 2) directions that each box's x and y have on the canvas."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return np.stack((cos, -sin, sin, cos), axis=1).reshape(-1, 2, 2)


def to_corners(boxes: np.ndarray) -> np.ndarray:
    """Return the (N, 4, 2) float64 corners of (N, 5) boxes, clockwise from the one that was top left unturned."""
    boxes = boxes.astype(np.float64)
    centres = (boxes[:, :2] + boxes[:, 2:4]) / 2
    halves = (boxes[:, 2:4] - boxes[:, :2]) / 2
    return centres[:, None] + _CORNER_SIGNS * halves[:, None] @ _axes(boxes[:, 4])


def upright_bounds(boxes: np.ndarray) -> np.ndarray:
    """Return the (N, 4) xyxy boxes around (N, 5) ones. Upright ones stay as they are."""
    if boxes.shape[1] == 4:
        return boxes
    corners = to_corners(boxes)
    return np.concatenate((corners.min(axis=1), corners.max(axis=1)), axis=1)


def as_rotated(boxes: np.ndarray) -> np.ndarray:
    """Give (N, 4) boxes an angle of 0. Rotated ones stay as they are."""
    return np.pad(boxes, ((0, 0), (0, 5 - boxes.shape[1])))


def outline_areas(outlines: np.ndarray) -> np.ndarray:
    """Return the (N,) areas of (N, K, 2) polygons."""
    xs, ys = (outlines - outlines[:, :1]).T
    return np.abs((xs[:-1] * ys[1:] - xs[1:] * ys[:-1]).sum(axis=0)) / 2


def in_convention(boxes: np.ndarray, convention: AngleConvention) -> np.ndarray:
    """Bring the angles of (N, 5) boxes into the convention's range, and swap their sides where it asks."""
    centres = (boxes[:, :2] + boxes[:, 2:4]) / 2
    halves = (boxes[:, 2:4] - boxes[:, :2]) / 2
    degrees = boxes[:, 4].astype(np.float64).round(4)  # or a rounding error could end on the range's open end
    swaps = (90 - degrees) % 180 >= 90 if convention == "oc" else halves[:, 0] < halves[:, 1]
    degrees += 90 * swaps
    if convention == "oc":
        degrees = 90 - (90 - degrees) % 180
    else:
        degrees = _LEAST_ANGLES[convention] + (degrees - _LEAST_ANGLES[convention]) % 180
    halves = np.where(swaps[:, None], halves[:, ::-1], halves)
    return np.column_stack((centres - halves, centres + halves, degrees))


def overlaps(first: np.ndarray, second: np.ndarray, metric: Literal["iou", "ios"]) -> np.ndarray:
    """Return the (N, M) area that (N, 5) and (M, 5) boxes share, over their union or over the smaller one."""
    first_areas = np.maximum(first[:, 2:4] - first[:, :2], 0).prod(axis=1)[:, None]
    second_areas = np.maximum(second[:, 2:4] - second[:, :2], 0).prod(axis=1)
    smaller = np.minimum(first_areas, second_areas)
    shared = np.minimum(areas_within(first, to_corners(second)), smaller)
    return shared / np.maximum(first_areas + second_areas - shared if metric == "iou" else smaller, 1e-12)


def areas_within(boxes: np.ndarray, outlines: np.ndarray) -> np.ndarray:
    """Return the (N, M) area that each of (N, 5) boxes has of each of (M, K, 2) polygons."""
    bounds = upright_bounds(boxes)[:, None]
    are_near = (bounds[..., :2] < outlines.max(axis=1)) & (outlines.min(axis=1) < bounds[..., 2:])
    rows, columns = np.nonzero(are_near.all(axis=2))
    areas = np.zeros((len(boxes), len(outlines)))
    areas[rows, columns] = _shared_areas(boxes[rows], outlines[columns])
    return areas


def _shared_areas(first: np.ndarray, outlines: np.ndarray) -> np.ndarray:
    """Return the (N,) area that each of (N, 5) boxes shares with its partner among (N, K, 2) polygons.

    Seen from the box, that is the integral along the outline of its height within the box, which
    needs no list of crossings and so has no trouble with sides that touch or coincide.
    """
    first = first.astype(np.float64)
    sides = np.maximum(first[:, 2:4] - first[:, :2], 0)
    centred = outlines - (first[:, None, :2] + first[:, None, 2:4]) / 2
    starts = centred @ _axes(first[:, 4]).swapaxes(1, 2) + sides[:, None] / 2
    steps = np.roll(starts, -1, axis=1) - starts
    width, height = sides.T[..., None]
    xs = np.clip((starts[..., 0], starts[..., 0] + steps[..., 0]), 0, width)
    ys = starts[..., 1] + steps[..., 1] * ((xs - starts[..., 0]) / np.where(steps[..., 0], steps[..., 0], 1)).clip(0, 1)
    inside = ys.clip(0, height)
    integrals = inside**2 / 2 + height * np.maximum(ys - height, 0)
    rise = ys[1] - ys[0]
    level = np.abs(rise) < 1e-6
    mean_heights = np.where(level, inside[0], (integrals[1] - integrals[0]) / np.where(level, 1, rise))
    return np.abs((mean_heights * (xs[1] - xs[0])).sum(axis=1))


def enclosing_at(points: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    """Return the smallest (N, 5) boxes of the given (N,) angles around (N, K, 2) points."""
    axes = _axes(degrees)
    along = points @ axes.swapaxes(1, 2)
    low, high = along.min(axis=1), along.max(axis=1)
    centres = ((low + high)[:, None] / 2 @ axes)[:, 0]
    halves = (high - low) / 2
    return np.column_stack((centres - halves, centres + halves, degrees))


def from_corners(corners: np.ndarray) -> np.ndarray:
    """Return the smallest (N, 5) boxes around (N, 4, 2) quadrilaterals, each with its width along the first edge."""
    corners = corners.astype(np.float64)
    # The smallest rectangle has a side on an edge of the hull, and each such edge joins two of the corners.
    edges = corners[:, (1, 2, 3, 0, 2, 3)] - corners[:, (0, 1, 2, 3, 0, 1)]
    angles = np.degrees(np.arctan2(-edges[..., 1], edges[..., 0]))
    angles = angles[:, :1] + (angles - angles[:, :1] + 45) % 90 - 45
    boxes = enclosing_at(corners.repeat(6, axis=0), angles.ravel()).reshape(-1, 6, 5)
    areas = (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])
    smallest = (areas <= areas.min(axis=1, keepdims=True) * (1 + 1e-9)).argmax(axis=1)
    return boxes[np.arange(len(boxes)), smallest]


def clip_rotated(boxes: np.ndarray, canvas: Size) -> tuple[np.ndarray, np.ndarray]:
    """Shrink each box, at its angle, to what is on the canvas. Also return the (N,) share of its area that is."""
    height, width = canvas
    corners = to_corners(boxes)
    low, high = corners.min(axis=1), corners.max(axis=1)
    clipped = boxes.astype(np.float64)
    shares = np.where((boxes[:, 2:4] > boxes[:, :2]).all(axis=1), 1.0, 0.0)
    shares[((high <= 0) | (low >= (width, height))).any(axis=1)] = 0
    cut = np.flatnonzero((shares > 0) & ((low < -1e-4) | (high > (width + 1e-4, height + 1e-4))).any(axis=1))
    if len(cut):
        inside = clipped_outlines(corners[cut], canvas)
        areas = outline_areas(inside)
        shares[cut] = np.minimum(areas / (clipped[cut, 2:4] - clipped[cut, :2]).prod(axis=1), 1)
        clipped[cut] = enclosing_at(inside, clipped[cut, 4])
    return clipped, shares


def clipped_outlines(corners: np.ndarray, canvas: Size) -> np.ndarray:
    """Cut (N, 4, 2) rectangles to the canvas, as (N, 8, 2). Repeating the last corner changes no area and no bounds."""
    rings = [clip_ring(ring, canvas)[:8] or [[0.0, 0.0]] for ring in corners.tolist()]
    return np.array([ring + ring[-1:] * (8 - len(ring)) for ring in rings])


def clip_ring(ring: list[list[float]], canvas: Size) -> list[list[float]]:
    """Cut a ring to the canvas, by one edge at a time."""
    for axis, sign, limit in ((0, -1, 0), (1, -1, 0), (0, 1, canvas[1]), (1, 1, canvas[0])):
        kept = []
        for start, end in zip(ring, ring[1:] + ring[:1], strict=True):
            start_beyond, end_beyond = sign * start[axis] - limit, sign * end[axis] - limit
            if start_beyond <= 0:
                kept.append(start)
            if start_beyond * end_beyond < 0:
                way = start_beyond / (start_beyond - end_beyond)
                kept.append([start[0] + way * (end[0] - start[0]), start[1] + way * (end[1] - start[1])])
        ring = kept
    return ring
