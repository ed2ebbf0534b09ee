import pytest

from hfvision import transforms as T
from hfvision.transforms.size_only import plans_from_size

PARENTS = [
    (T.RandomCrop, 8),
    (T.RandomRotation, 10),
    (T.ColorJitter, 0.3),
    (T.Compose, [T.RandomHorizontalFlip()]),
]


@pytest.mark.parametrize(("parent", "argument"), PARENTS)
def test_an_empty_subclass_plans_from_the_size_as_its_parent_does(parent, argument):
    assert plans_from_size(type("Empty", (parent,), {})(argument))


@pytest.mark.parametrize("method", ["__call__", "apply", "plan"])
@pytest.mark.parametrize(("parent", "argument"), PARENTS)
def test_a_subclass_that_overrides_a_method_needs_items(parent, argument, method):
    step = type("Changed", (parent,), {method: lambda self, item, context: item})(argument)
    assert not plans_from_size(step)
    assert not plans_from_size(T.RandomApply([step]))


@pytest.mark.parametrize(
    "step",
    [
        T.RandomCrop(8, cat_max_ratio=0.5),
        T.RandomIoUCrop(),
        T.Rescale(0, 255),
        T.Compose([T.Resize(8)], fuse=False),
        T.Compose([lambda item: item]),
        T.MixUp(),
        T.FilterObjects(),
    ],
)
def test_a_step_that_reads_more_than_the_size_needs_items(step):
    assert not plans_from_size(step)
