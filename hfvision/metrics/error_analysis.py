"""Finds out where a detector errs, and draws that."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hfvision.data.item import Item
from hfvision.data.metainfo import Metainfo
from hfvision.data.rotated_boxes import as_rotated, to_corners
from hfvision.data.targets import Objects
from hfvision.draw.annotations import drawable_pixels
from hfvision.metrics.average_precision import RECALLS, RIGHT, WRONG, Curve, Matches, Pairs, ScoredImage, curves
from hfvision.render.warps import map_points
from hfvision.transforms import Resize
from hfvision.transforms.history import History

_MOST_CLASSES = 24
_NAMED_CURVES = 10
_WORST_IMAGES = 6
_MOST_NAMED_BOXES = 12
_PICTURE_SIDE = 1000
_COLORS = {"right": "#00c853", "wrong": "#ff1744", "missed": "#ffea00"}


class MatchedImage(NamedTuple):
    image: ScoredImage
    pairs: Pairs
    matches: Matches


def confusions_of_best(matched: Sequence[MatchedImage], class_count: int) -> np.ndarray:
    """Count as (C, C) the class of the best prediction on each true object. It is 0 unless a third have one."""
    confusions = np.zeros((class_count, class_count), np.int64)
    for image, pairs, _ in matched:
        pairs = pairs.where(~image.is_ignored[pairs.true])
        best = pairs.where(np.unique(pairs.true, return_index=True)[1])
        np.add.at(confusions, (image.true.labels[best.true], image.found.labels[best.found]), 1)
    true_count = sum(np.count_nonzero(~entry.image.is_ignored) for entry in matched)
    return confusions if 3 * confusions.sum() >= true_count else np.zeros_like(confusions)


def _best_threshold(curve: Curve) -> dict[str, float]:
    # A threshold cannot part predictions of one score.
    ends = np.flatnonzero(np.diff(curve.scores, append=-np.inf))
    scores, precision, recall = (values[ends] for values in curve)
    f1 = 2 * precision * recall / np.maximum(precision + recall, 1e-12)
    if not f1.any():
        return {"score": np.nan, "f1": 0.0, "precision": 0.0, "recall": 0.0}
    figures = {"score": scores, "f1": f1, "precision": precision, "recall": recall}
    return {name: float(values[f1.argmax()]) for name, values in figures.items()}


def analyse(
    matched: Sequence[MatchedImage], items: Sequence[Item[Any]], classes: tuple[str, ...]
) -> tuple[dict[str, Any], list[Item[Any]]]:
    """Make `CocoMetric.analysis`, and list the items of its `images`."""
    images, _, matches = zip(*matched, strict=True)
    at_half = [Matches(outcomes[:1, :1], partners, is_counted[:1]) for outcomes, partners, is_counted in matches]
    by_label = {label: curve for label, _, (curve,) in curves(images, at_half, len(classes))}
    best = {label: _best_threshold(curve) for label, curve in by_label.items()}
    # A class that was never found has no best score, and gets a usual one.
    scores = {label: figures["score"] for label, figures in best.items() if figures["f1"]}
    thresholds = np.full(len(classes), np.median(list(scores.values())) if scores else 0.5)
    thresholds[list(scores)] = list(scores.values())
    confusion = np.zeros((len(classes) + 1,) * 2, np.int64)
    errors = [(_image_errors(entry, thresholds, confusion), item) for entry, item in zip(matched, items, strict=True)]
    errors = [(found, item) for found, item in errors if len(found["wrong"]) + len(found["missed"])]
    errors.sort(key=lambda pair: -len(pair[0]["wrong"]) - len(pair[0]["missed"]))
    analysis = {
        "recall": RECALLS.copy(),
        "precision": {classes[label]: curve.precision_at(RECALLS) for label, curve in by_label.items()},
        "best_threshold": {classes[label]: figures for label, figures in best.items()},
        "confusion": confusion,
        "images": [{"key": item.key, **found} for found, item in errors],
    }
    return analysis, [item for _, item in errors]


def _image_errors(matched: MatchedImage, thresholds: np.ndarray, confusion: np.ndarray) -> dict[str, Objects]:
    """Sort an image's objects into right, wrong and missed ones, and add them to `confusion`."""
    (found, true, *_), pairs, matches = matched
    is_kept = found.extras["scores"] >= thresholds[found.labels]
    is_right, is_wrong = (is_kept & (matches.outcomes[0, 0] == outcome) for outcome in (RIGHT, WRONG))
    is_missed = matches.is_counted[0].copy()
    is_missed[matches.partners[is_right]] = False
    errors = {"right": found[is_right], "wrong": found[is_wrong], "missed": true[is_missed]}
    np.add.at(confusion, (found.labels[is_right],) * 2, 1)
    for prediction, annotation in zip(pairs.found.tolist(), pairs.true.tolist(), strict=True):
        if is_wrong[prediction] and is_missed[annotation]:
            confusion[true.labels[annotation], found.labels[prediction]] += 1
            is_wrong[prediction] = is_missed[annotation] = False
    np.add.at(confusion[-1], found.labels[is_wrong], 1)
    np.add.at(confusion[:, -1], true.labels[is_missed], 1)
    return errors


def plot_analysis(
    analysis: dict[str, Any], worst: Sequence[Item[Any]], metainfo: Metainfo, path: str | os.PathLike[str]
) -> None:
    try:
        from matplotlib import rc_context
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError("plot needs matplotlib. Install hfvision[plot].") from None

    confusion = analysis["confusion"]
    counts = confusion.sum(axis=1)[:-1]
    labels = [label for label in np.argsort(-counts, kind="stable")[:_MOST_CLASSES].tolist() if counts[label]]
    names = [metainfo.classes[label] for label in labels]
    worst = worst[:_WORST_IMAGES]
    rows = 1 + -(-len(worst) // 3)
    with rc_context({"text.parse_math": False}):  # class names are text, even with dollar signs
        figure = Figure((20, 6 * rows), layout="constrained")
        if len(labels) < np.count_nonzero(counts):
            figure.suptitle(f"The {len(labels)} classes with the most objects, of {np.count_nonzero(counts)}")
        _plot_curves(figure.add_subplot(rows, 3, 1), analysis, names)
        _plot_confusion(figure.add_subplot(rows, 3, 2), confusion, labels, names)
        _plot_thresholds(figure.add_subplot(rows, 3, 3), analysis["best_threshold"], names)
        for number, (item, errors) in enumerate(zip(worst, analysis["images"], strict=False), 4):
            _plot_errors(figure.add_subplot(rows, 3, number), item, errors, metainfo.classes)
        figure.savefig(path, dpi=90)


def _plot_curves(axes: Any, analysis: dict[str, Any], names: list[str]) -> None:
    precision = analysis["precision"]
    for name in names[:_NAMED_CURVES]:
        axes.plot(RECALLS, precision[name], linewidth=1, label=f"{precision[name].mean():.2f} {name}")
    if precision:
        mean = np.mean(list(precision.values()), axis=0)
        axes.plot(RECALLS, mean, "k", linewidth=3, label=f"{mean.mean():.2f} all classes")
        axes.legend(loc="lower left")
    axes.set(title="Precision and recall at an IoU of 0.5", xlabel="Recall", ylabel="Precision", ylim=(0, 1.02))


def _plot_confusion(axes: Any, confusion: np.ndarray, labels: list[int], names: list[str]) -> None:
    shown = confusion[np.ix_([*labels, -1], [*labels, -1])]
    shares = shown / confusion[[*labels, -1]].sum(axis=1, keepdims=True).clip(1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for row, column in np.argwhere(shown):
        color = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, shown[row, column], ha="center", va="center", color=color, size=7)
    axes.set_xticks(range(len(shown)), [*names, "(missed)"], rotation=90)
    axes.set_yticks(range(len(shown)), [*names, "(background)"])
    axes.set(title="Confusions at the best thresholds", xlabel="Predicted", ylabel="True")


def _plot_thresholds(axes: Any, best: dict[str, dict[str, float]], names: list[str]) -> None:
    places = range(len(names))
    axes.barh(places, [best[name]["f1"] for name in names], color="#90caf9", label="F1")
    axes.plot([best[name]["score"] for name in names], places, "kD", label="Score threshold")
    axes.set_yticks(places, names)
    axes.set(title="The threshold with the highest F1", xlim=(0, 1.02), ylim=(len(names) - 0.5, -0.6))
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.04), ncols=2)


def _plot_errors(axes: Any, item: Item[Any], errors: dict[str, Any], classes: tuple[str, ...]) -> None:
    if max(item.size) > _PICTURE_SIDE:
        item = Resize(tuple(max(side * _PICTURE_SIDE // max(item.size), 1) for side in item.size))(item)
    height, width = item.size
    axes.imshow(drawable_pixels(item), extent=(0, width, height, 0))
    for kind, color in _COLORS.items():
        objects = errors[kind]
        outlines = map_points(History.of(item).matrix, to_corners(as_rotated(objects.boxes)))
        for number, (outline, label) in enumerate(zip(outlines, objects.labels, strict=True)):
            axes.fill(*outline.T, fill=False, edgecolor=color, linewidth=0.8 if kind == "right" else 1.5)
            if kind != "right" and number < _MOST_NAMED_BOXES:
                axes.text(*outline[0], classes[label], color=color, size=8, va="bottom", clip_on=True)
    counts = (
        f"{len(errors['wrong'])} wrong (red), {len(errors['missed'])} missed (yellow), {len(errors['right'])} right"
    )
    axes.set(title=f"{item.key[-50:]}\n{counts}", xlim=(0, width), ylim=(height, 0), xticks=[], yticks=[])
