"""What LabelMe, CVAT and Label Studio mean by each of their shapes."""

import base64
import json

import numpy as np
import pytest

import hfvision
from hfvision import DataError
from tests.support.formats import block_ring, labelme_json, percent, studio_result
from tests.support.images import HEIGHT, WIDTH, block_box, block_masks, encode, photo, save, texture
from tests.support.told import assert_told, built, only_item

PATCH = np.array([[1, 1, 0], [0, 1, 0]], np.uint8)


def names(item):
    return [item.metainfo.classes[label] for label in item.target.labels]


def patch_at(left, top):
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    mask[top : top + 2, left : left + 3] = PATCH
    return mask


def as_base64(pixels):
    return base64.b64encode(encode(pixels, "PNG")).decode()


def from_labelme(root, *shapes, options=None, **more):
    photo(root / "a.png", 0)
    save(root / "a.json", labelme_json(*shapes, imagePath="a.png", **more))
    return only_item("labelme", root, **options or {})


def from_cvat(root, shapes, meta="", **options):
    photo(root / "images/a.png", 0)
    image = f'<image name="a.png" width="{WIDTH}" height="{HEIGHT}">{shapes}</image>'
    save(root / "annotations.xml", f"<annotations><meta><task>{meta}</task></meta>{image}</annotations>")
    return only_item("cvat", root, **options)


def from_studio(root, *results, **options):
    photo(root / "a.png", 0)
    task = {"id": 1, "data": {"image": "/data/local-files/?d=set%2Fa.png"}, "annotations": [{"result": results}]}
    save(root / "export.json", json.dumps([task]))
    return only_item("label_studio", root, **options)


def test_labelme_has_masks_only_if_a_shape_is_no_rectangle(root):
    rectangle = ("owl", "rectangle", [[9, 6], [2, 1]], {"flags": {"young": True}})
    item, _ = from_labelme(root, rectangle)
    assert item.target.masks is None and item.target.boxes.tolist() == [block_box(0)]
    assert item.target.extras["young"].tolist() == [True]
    item, _ = from_labelme(root, rectangle, ("sun", "circle", [[25, 12], [28, 16]]))
    assert item.target.boxes[1].tolist() == [20, 7, 30, 17]
    assert np.array_equal(item.target.masks[0], block_masks(0)[0])
    assert item.target.masks[1].sum() == pytest.approx(25 * np.pi, abs=4)


def test_labelme_joins_a_group_and_places_a_mask(root):
    parts = [("owl", "polygon", block_ring(number), {"group_id": 0}) for number in (0, 2)]
    item, _ = from_labelme(root, *parts, ("hen", "mask", [[30, 2], [32, 3]], {"mask": as_base64(PATCH * 255)}))
    assert names(item) == ["owl", "hen"]
    assert np.array_equal(item.target.masks, [block_masks(0, 2).max(axis=0), patch_at(30, 2)])


def test_labelme_points_in_a_group_are_keypoints(root):
    group = {"group_id": 1}
    item, _ = from_labelme(root, ("beak", "point", [[4, 2]], group), ("owl", "rectangle", [[2, 1], [9, 6]], group))
    assert (names(item), item.metainfo.keypoint_names) == (["owl"], ("beak",))
    assert item.target.keypoints.tolist() == [[[4, 2, 2]]]


def test_labelme_reads_an_embedded_image(root):
    pixels = texture(HEIGHT, WIDTH, 3)
    save(
        root / "a.json",
        labelme_json(("owl", "polygon", block_ring(0)), imagePath="gone.png", imageData=as_base64(pixels)),
    )
    assert np.array_equal(only_item("labelme", root)[0].image, pixels)


def test_flags_tags_and_choices_are_labels_where_nothing_is_drawn(root):
    choice = {"from_name": "kind", "type": "choices", "value": {"choices": ["owl"]}}
    for item, _ in (
        from_labelme(root / "1", flags={"hen": False, "owl": True}),
        from_cvat(root / "2", '<tag label="owl"/>'),
        from_studio(root / "3", choice),
    ):
        assert item.metainfo.classes[item.target] == "owl"


def test_all_three_tools_give_the_same_turned_box(root):
    """It is 10 by 5, and its long side points along (4, 3)."""
    corners, degrees = [[15, 5], [23, 11], [20, 15], [12, 9]], np.degrees(np.arctan2(3, 4))
    (x, y), (width, height) = percent([corners[0], (10, 5)])
    for item, _ in (
        from_labelme(root / "1", ("owl", "rotation", corners, {"direction": 0.6435})),
        from_cvat(root / "2", f'<box label="owl" xtl="12.5" ytl="7.5" xbr="22.5" ybr="12.5" rotation="{degrees}"/>'),
        from_studio(
            root / "3", studio_result("p", x=x, y=y, width=width, height=height, rotation=degrees, labels=["owl"])
        ),
    ):
        found = hfvision.ops.box_convert(np.asarray(item.target.boxes), "xyxyr", "xyxyxyxy").reshape(4, 2)
        np.testing.assert_allclose(sorted(found.tolist()), sorted(corners), atol=1e-3)


def test_cvat_masks_run_row_by_row_and_attributes_are_typed(root):
    attribute = '<attribute name="age">3</attribute>'
    item, _ = from_cvat(
        root, f'<mask label="owl" rle="0, 2, 2, 1, 1" left="30" top="2" width="3" height="2">{attribute}</mask>'
    )
    assert np.array_equal(item.target.masks, [patch_at(30, 2)])
    assert item.target.extras["age"].tolist() == [3]


def test_cvat_skeletons_keep_visibility(root):
    points = (("beak", "4,2", ""), ("tail", "9,6", 'occluded="1"'), ("foot", "30,20", 'outside="1"'))
    inner = "".join(f'<points label="{name}" points="{where}" {more}/>' for name, where, more in points)
    item, _ = from_cvat(root, f'<skeleton label="owl">{inner}</skeleton>')
    assert item.target.keypoints.tolist() == [[[4, 2, 2], [9, 6, 1], [0, 0, 0]]]
    assert item.target.boxes.tolist() == [[4, 2, 9, 6]]


def test_cvat_tracks_end_where_they_are_outside(root):
    for frame in range(3):
        photo(root / f"images/frame_{frame:06d}.png", frame)
    boxes = "".join(
        f'<box frame="{frame}" outside="{frame // 2}" xtl="{frame}" ytl="1" xbr="9" ybr="6"/>' for frame in (1, 2)
    )
    save(root / "annotations.xml", f'<annotations><track id="7" label="owl">{boxes}</track></annotations>')
    items = list(built("cvat", root)[0]["train"])
    assert [item.target.boxes.tolist() for item in items] == [[], [[1, 1, 9, 6]], []]
    assert items[1].target.extras["track_id"].tolist() == [7]


def brush_code(mask):
    """One repeated run for each stretch of equal RGBA values."""
    values = mask.ravel().repeat(4) * 255
    starts = [0, *np.flatnonzero(np.diff(values)) + 1]
    runs = (
        f"111{stop - start - 1:016b}{values[start]:08b}"
        for start, stop in zip(starts, [*starts[1:], len(values)], strict=True)
    )
    bits = f"{len(values):032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}" + "".join(runs)
    return np.packbits(list(map(int, bits))).tolist()


def test_label_studio_brushes(root):
    item, _ = from_studio(root, studio_result("p", format="rle", rle=brush_code(patch_at(30, 2)), brushlabels=["owl"]))
    assert np.array_equal(item.target.masks, [patch_at(30, 2)])
    with pytest.raises(DataError, match=r"export\.json, task 1, region p.*cut off"):
        from_studio(root, studio_result("p", rle=brush_code(patch_at(30, 2))[:-3], brushlabels=["owl"]))


def test_label_studio_keypoints_belong_to_their_parent(root):
    box = studio_result("p", x=5, y=25, width=50, height=50, rectanglelabels=["owl"])
    item, _ = from_studio(
        root, box, studio_result("q", x=10, y=50, width=0.3, keypointlabels=["beak"]) | {"parentID": "p"}
    )
    assert item.target.boxes.tolist() == [[2, 6, 22, 18]] and item.target.keypoints.tolist() == [[[4, 12, 2]]]


def test_label_studio_counts_neither_predictions_nor_cancelled_annotations(root):
    def marked(label, **more):
        return {"result": [studio_result("p", points=percent(block_ring(0)), polygonlabels=[label])], **more}

    tasks = [
        {"data": {"image": "a.png"}, "annotations": [marked("owl"), marked("hen", was_cancelled=True)]},
        {"data": {"image": "b.png"}, "annotations": [], "predictions": [marked("yak")]},
    ]
    photo(root / "a.png", 0), photo(root / "b.png", 1)
    save(root / "export.json", json.dumps(tasks))
    item, told = only_item("label_studio", root)
    assert item.metainfo.classes == ("owl",)
    assert_told(told, "no submitted annotation")


def test_grouped_skeletons_stay_two_objects(root):
    skeletons = (
        f'<skeleton label="owl" group_id="1"><points label="beak" points="{x},2"/>'
        '<points label="tail" points="20,6"/></skeleton>'
        for x in (4, 7)
    )
    assert from_cvat(root, "".join(skeletons))[0].target.keypoints[:, 0, 0].tolist() == [4, 7]


def test_label_studio_refuses_what_it_would_lose(root):
    box = studio_result("p", x=5, y=25, width=50, height=50, rectanglelabels=["owl"])
    eyes = (studio_result(name, x=10, y=50, keypointlabels=["eye"]) | {"parentID": "p"} for name in "qr")
    with pytest.raises(DataError, match="region r repeats the keypoint 'eye'"):
        from_studio(root, box, *eyes)
    with pytest.raises(DataError, match="regions on left, right"):
        from_studio(root, box | {"to_name": "left"}, box | {"id": "q", "to_name": "right"})
    assert_told(from_studio(root, box | {"original_width": HEIGHT, "original_height": WIDTH})[1], "drawn on 24x40")
