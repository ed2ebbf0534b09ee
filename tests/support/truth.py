"""Checks items against what a generated dataset is known to hold."""

import datasets
import numpy as np

import hfvision


def load(name, root, **options):
    return datasets.load_dataset(f"hfvision/{name}", data_dir=str(root), **options)


def streams(name, root, **options):
    return {split: hfvision.stream(rows) for split, rows in load(name, root, **options).items()}


def assert_item(item, facts):
    target, classes, facts = item.target, item.metainfo.classes, dict(facts)
    image = facts.pop("image")
    assert np.array_equal(item.image, image if image.shape == item.image.shape else np.stack([image] * 3, axis=-1))
    for name, expected in facts.pop("extras", {}).items():
        assert np.array_equal(target.extras[name], expected), name
    if "label" in facts:
        assert (None if target is None else classes[target]) == facts.pop("label")
    if "names" in facts:
        assert [classes[label] for label in target.labels] == facts.pop("names")
    if "captions" in facts:
        assert target == facts.pop("captions")
    if "polygons" in facts:
        assert [(label, points.tolist()) for label, points in target.polygons] == facts.pop("polygons")
    for name, expected in facts.items():
        found = getattr(target, name)
        assert len(found) == len(expected), name
        np.testing.assert_allclose(found, np.reshape(expected, found.shape), atol=1e-4, err_msg=name)


def assert_streams(found, truth):
    assert {split: len(stream) for split, stream in found.items()} == {s: len(own) for s, own in truth.splits.items()}
    for split, samples in truth.splits.items():
        items = list(found[split])
        assert len({item.key for item in items}) == len(items)
        for item, facts in zip(items, samples, strict=True):
            assert type(item) is truth.item_class
            assert_item(item, facts)


def labelled(name, root, **options):
    found = streams(name, root, **options)
    return {split: [(s.info(i)["key"], *s.info(i)["classes"]) for i in range(len(s))] for split, s in found.items()}
