"""Datasets in which whole images have one label, or any number of them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from datasets import ClassLabel, List

from hfvision.formats.records.contents import Contents
from hfvision.formats.records.images import ExifOrientation, Sample, image_records
from hfvision.items.metainfo import with_classes
from hfvision.shards.schema import Row, image_features


def target_column(labels: Iterable[int], multilabel: bool) -> Row:
    distinct = sorted(set(labels))
    return {"labels": distinct} if multilabel else {"label": distinct[0] if distinct else None}


def labelled_contents(
    classes: Sequence[str],
    multilabel: bool,
    samples: Mapping[str, Sequence[Sample]],
    extras: Mapping[str, Any],
    exif_orientation: ExifOrientation,
) -> Contents:
    label = ClassLabel(names=list(classes))
    features = image_features(**{"labels": List(label)} if multilabel else {"label": label}, **extras)
    metainfo = with_classes("multilabel" if multilabel else "classification", classes)
    return Contents(features, metainfo, image_records(samples, exif_orientation))
