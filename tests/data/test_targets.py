import numpy as np
import pytest

from hfvision import BoxTarget, ImageWithBoxes, MaskTarget, collate
from hfvision import transforms as T


def three_objects():
    masks = np.zeros((3, 6, 9), bool)
    masks[0, 0, 1] = masks[1, 2, 3] = masks[2, 4, 5] = True
    boxes = [(1, 0, 2, 1), (3, 2, 5, 3), (5, 4, 8, 5)]
    extras = {"id": np.array([70, 80, 90]), "place": "shop"}
    return BoxTarget(boxes, [7, 8, 9], (6, 9), iscrowd=[0, 0, 1], masks=masks, extras=extras)


@pytest.mark.parametrize("index", [2, -1, [2], slice(2, None), np.array([False, False, True])])
def test_one_index_selects_all_fields_of_an_object(index):
    last = three_objects()[index]
    assert last.boxes.tolist() == [[5, 4, 8, 5]]
    assert (last.labels.tolist(), last.area.tolist(), last.iscrowd.tolist()) == ([9], [3], [1])
    assert np.argwhere(last.masks).tolist() == [[0, 4, 5]]
    assert (last.extras["id"].tolist(), last.extras["place"]) == ([90], "shop")


def test_no_objects_keep_their_shapes():
    none = three_objects()[[]]
    assert (none.boxes.shape, none.masks.shape, none.labels.dtype) == ((0, 4), (0, 6, 9), np.int64)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labels": [1]}, "3 boxes, but labels"),
        ({"boxes": np.zeros((3, 5))}, r"\(N, 4\)"),
        ({"masks": np.zeros((2, 6, 9))}, "2 masks"),
        ({"masks": np.zeros((3, 9, 6))}, "as the canvas"),
    ],
)
def test_fields_that_do_not_fit_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        three_objects().replace(**changes)


@pytest.mark.parametrize("label", [0.9, np.nan])
def test_a_label_that_is_no_whole_number_does_not_become_class_0(label):
    with pytest.raises(ValueError, match="whole numbers"):
        BoxTarget([[1, 2, 5, 4]], [label], (6, 9))
    assert BoxTarget([[1, 2, 5, 4]], [2.0], (6, 9)).labels.tolist() == [2]


def test_a_batch_has_boxes_of_ones_own_only_on_the_image():
    target = BoxTarget([[7, -2, 12, 4], [10, 1, 14, 3], [1, 2, 5, 4]], [0, 1, 2], (6, 9))
    with pytest.warns(UserWarning, match="outside its image"):
        (batched,) = collate([ImageWithBoxes(np.zeros((6, 9, 3), np.uint8), target)]).targets
    assert (batched["boxes"].tolist(), batched["labels"].tolist()) == ([[7, 0, 9, 4], [1, 2, 5, 4]], [0, 2])


@pytest.mark.parametrize("ignore_index", [0, 1000])
def test_a_mask_is_padded_with_its_new_ignore_index(ignore_index):
    target = MaskTarget(np.arange(1, 7).reshape(2, 3)).replace(ignore_index=ignore_index)
    padded = T.Pad((1, 0, 0, 0))(target)
    assert padded.semantic.tolist() == [[ignore_index, 1, 2, 3], [ignore_index, 4, 5, 6]]
