"""One dense numbering of classes for all the annotation files of a dataset."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from hfvision.errors import DataError
from hfvision.formats.coco.document import Category, Id, plain_id
from hfvision.formats.coco.layout import SplitFile
from hfvision.formats.records.class_names import Level, plain_name
from hfvision.formats.records.findings import remark
from hfvision.items.metainfo import Color, Metainfo, distinct_color


@dataclass(frozen=True)
class Classes:
    """`labels` maps each split's category ids to labels."""

    metainfo: Metainfo
    labels: dict[str, dict[Id, int]]

    def deviating_ids(self) -> dict[str, tuple[Id, ...]]:
        """The category ids by label, for the splits that have other ones than the metainfo."""
        usual, deviating = self.metainfo.category_ids, {}
        for split, labels in self.labels.items():
            own = {label: category_id for category_id, label in labels.items()}
            if (ids := tuple(own.get(label, default) for label, default in enumerate(usual))) != usual:
                deviating[split] = ids
        return deviating


def unify_classes(splits: Mapping[str, SplitFile]) -> Classes:
    """Classes are matched by name, since exports often number each split anew, and ordered by their first id."""
    for split in splits.values():
        _add_absent_categories(split)
    named = _by_name(splits)
    placeholders = _placeholders(splits, named)
    first: dict[str, Category] = {}
    for categories in named.values():
        for name, category in categories.items():
            if name not in placeholders:
                first.setdefault(name, category)
    ids = {name: plain_id(category.id) for name, category in first.items()}
    names = sorted(first, key=lambda name: (isinstance(ids[name], str), ids[name], name))
    label_of = {name: label for label, name in enumerate(names)}
    metainfo = Metainfo(
        classes=tuple(names),
        palette=tuple(_color(first[name], label) for name, label in label_of.items()),
        category_ids=tuple(ids[name] for name in names),
    )
    labels = {
        split: {plain_id(category.id): label_of[name] for name, category in categories.items() if name in label_of}
        for split, categories in named.items()
    }
    return Classes(metainfo, labels)


def _add_absent_categories(split: SplitFile) -> None:
    """MMPose needs no list of them."""
    if split.document.categories is None:
        ids = dict.fromkeys(plain_id(a.category_id) for a in split.annotations if a.category_id is not None)
        split.document.categories = [Category(category_id) for category_id in ids]


def _by_id(split: SplitFile) -> dict[Id, Category]:
    by_id: dict[Id, Category] = {}
    for number, category in enumerate(split.document.categories or ()):
        other = by_id.setdefault(plain_id(category.id), category)
        if not _stated_name(category):
            message = f"{split.file}: categories[{number}] has no name, so it is called {_name(category)!r}."
            remark("similar_classes", split.file, message, "no name")
        if _name(other) != _name(category):
            raise DataError(
                f"{split.file}: categories[{number}] has id {category.id!r} for {category.name!r}, which is also "
                f"the id of {other.name!r}. Give each category its own id."
            )
    return by_id


def _by_name(splits: Mapping[str, SplitFile]) -> dict[str, dict[str, Category]]:
    """A name that several categories share, in any split, gets their ids added in all, as in "crane (134)"."""
    kept, shared = {}, set()
    for name, split in splits.items():
        by_id = _by_id(split)
        counts = Counter(_name(category) for category in by_id.values())
        # An unused Roboflow parent often has the name of its only child, who keeps it.
        kept[name] = {
            i: c for i, c in by_id.items() if counts[_name(c)] == 1 or not _is_parent(c, split) or split.uses(i)
        }
        shared |= {text for text, count in Counter(map(_name, kept[name].values())).items() if count > 1}
    return {
        name: {f"{_name(c)} ({i})" if _name(c) in shared else _name(c): c for i, c in categories.items()}
        for name, categories in kept.items()
    }


def _placeholders(splits: Mapping[str, SplitFile], named: dict[str, dict[str, Category]]) -> set[str]:
    """Roboflow lists a parent of all classes as a category. It is a class only if it has annotations."""
    parents = {name for split in splits for name, c in named[split].items() if _is_parent(c, splits[split])}
    return {
        name
        for name in parents
        if not any(name in named[split] and splits[split].uses(plain_id(named[split][name].id)) for split in splits)
    }


def _is_parent(category: Category, split: SplitFile) -> bool:
    others = split.document.categories or ()
    return category.supercategory == "none" and any(other.supercategory == category.name for other in others)


def _stated_name(category: Category) -> str:
    return "" if category.name is None else plain_name(category.name)


def _name(category: Category) -> str:
    return _stated_name(category) or f"class_{plain_id(category.id)}"


def _color(category: Category, label: int) -> Color:
    try:
        return msgspec.json.decode(category.color, type=tuple[Level, Level, Level])
    except ValueError:
        return distinct_color(label)
