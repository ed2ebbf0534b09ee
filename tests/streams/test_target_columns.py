"""Keypoints, further rasters, masks and box formats of others' data, on each route that takes `columns`."""

import datasets
import numpy as np
import pytest
import webdataset

import hfvision
from hfvision import DataError
from hfvision import transforms as T
from hfvision.streams.sources import target_columns
from hfvision.targets.registry import to_row
from tests.support.foreign_shards import write_parquet
from tests.support.images import blocks, encode, texture

SIZE = 50, 90
BOXES = [[50, 10, 88, 45], [4, 30, 30, 48]]
POINTS = [[[60, 12, 2], [70, 40, 1], [0, 0, 0]], [[5, 31, 2], [0, 0, 0], [29, 47, 2]]]
ROUTES = ["stream", "mapped", "streaming", "stage", "tars", "parquet", "write", "dicts"]
every_route = pytest.mark.parametrize("route", ROUTES)


def png(values):
    return encode(values, "PNG")


def read(route, folder, rows, **options):
    """Give rows, with their pictures as PNG bytes, to a route. Return the rows that come out."""
    rows = [{"image": png(texture(*SIZE, number)), **row} for number, row in enumerate(rows)]
    pictures = [name for name, value in rows[0].items() if isinstance(value, bytes)]
    dataset = datasets.Dataset.from_list(rows)
    for name in pictures:
        dataset = dataset.cast_column(name, datasets.Image())
    if route in ("stage", "tars"):
        with webdataset.TarWriter(str(folder / "0.tar")) as tar:
            for number, row in enumerate(rows):
                fields = {name: value for name, value in row.items() if name not in pictures}
                members = {f"{name}.png": row[name] for name in pictures}
                tar.write({"__key__": str(number), **members} | ({"json": fields} if fields else {}))
        if "columns" in options:
            stated = options["columns"].items()
            options["columns"] = {role: f"{name}.png" if name in pictures else name for role, name in stated}
    if route in ("mapped", "streaming"):
        return list(hfvision.map_dataset(dataset if route == "mapped" else dataset.to_iterable_dataset(), **options))
    if route == "stream":
        return list(map(to_row, hfvision.stream(dataset, **options)))
    if route == "stage":
        samples = webdataset.WebDataset(str(folder / "0.tar"), shardshuffle=False)
        return list(map(to_row, samples.compose(hfvision.webdataset_stage(**options))))
    if route in ("tars", "parquet"):
        files = folder / "0.tar" if route == "tars" else write_parquet(folder / "data", dataset, "train", 1, "zstd")
        out = hfvision.index(files, folder / "out", progress=False, **options)
    else:
        dicts = (row | {name: {"bytes": row[name], "path": None} for name in pictures} for row in rows)
        out = hfvision.write(dataset if route == "write" else dicts, folder / "out", progress=False, **options)
    return list(map(to_row, hfvision.stream(out)))


def posed(points, name="keypoints"):
    nobody = {"objects": {"bbox": [], "category": [], name: []}}
    return [nobody, {"objects": {"bbox": BOXES, "category": [1, 0], name: points}}]


@every_route
def test_keypoints_are_kept(route, tmp_path):
    rows = read(route, tmp_path, posed(np.reshape(POINTS, (2, 9)).tolist()), box_format="xyxy")
    assert np.reshape(rows[1]["objects"]["keypoints"], (2, 3, 3)).tolist() == POINTS
    assert len(rows[0]["objects"]["keypoints"]) == 0


@pytest.mark.parametrize("shape", [(2, 3, 2), (2, 6)])
def test_keypoints_without_visibility_under_a_stated_name(shape, tmp_path):
    pairs = np.array(POINTS)[..., :2].reshape(shape).tolist()
    rows = read("stream", tmp_path, posed(pairs, "joints"), box_format="xyxy", columns={"keypoints": "joints"})
    assert rows[1]["objects"]["keypoints"][0] == [60, 12, 2, 70, 40, 2, 0, 0, 0]


def test_normalised_keypoints_in_a_column_of_their_own(tmp_path):
    objects = {"bbox": [[0.1, 0.2, 0.9, 0.8]], "category": [0]}
    row = {"objects": objects, "keypoints": [[[0.5, 0.5, 2.0], [0.2, 0.6, 1.0]]]}
    (found,) = read("stream", tmp_path, [row], box_format="xyxy", normalized_boxes=True)
    assert found["objects"]["keypoints"] == [[45, 25, 2, 18, 30, 1]]


@every_route
def test_second_images_and_depth_maps_are_kept(route, tmp_path):
    after, depth = texture(*SIZE, 7), blocks([300, 0, 40000], SIZE, np.uint16)
    mask = blocks([0, 2], SIZE)
    (row,) = read(route, tmp_path, [{"after": png(after), "depth_map": png(depth), "mask": png(mask)}])
    np.testing.assert_equal(
        [np.asarray(row[name]) for name in ("after", "depth_map", "semantic")], [after, depth, mask]
    )


@every_route
def test_a_depth_map_under_a_stated_name(route, tmp_path):
    depth = blocks([300, 0, 40000], SIZE, np.uint16)
    (row,) = read(route, tmp_path, [{"lidar": png(depth)}], columns={"depth": "lidar"})
    np.testing.assert_equal(np.asarray(row["lidar"]), depth)


def test_a_depth_array_follows_the_transforms():
    depth = np.arange(50 * 90, dtype=np.float32).reshape(SIZE)
    rows = datasets.Dataset.from_dict({"image": [png(texture(*SIZE))], "depth": [depth]})
    rows = rows.cast_column("image", datasets.Image())
    for dataset in rows, rows.cast_column("depth", datasets.Array2D(SIZE, "float32")):
        flipped = hfvision.stream(dataset).map(T.RandomHorizontalFlip(p=1))
        np.testing.assert_equal(to_row(flipped[0])["depth"], depth[:, ::-1])


def test_a_picture_of_another_size_is_left_out_or_refused(tmp_path):
    rows = [{"icon": png(texture(8, 6)), "label": 0}]
    with pytest.warns(hfvision.DataWarning, match="Left out the columns icon"):
        assert "icon" not in read("stream", tmp_path, rows)[0]
    with pytest.raises(DataError, match="has no icon of its image's size, 90x50"):
        read("stream", tmp_path, rows, columns={"second_image": "icon"})


@every_route
def test_black_and_white_masks_are_two_classes(route, tmp_path):
    masks = [blocks([0, 0], SIZE), blocks([0, 255, 0], SIZE)]
    rows = read(route, tmp_path, [{"mask": png(mask)} for mask in masks])
    np.testing.assert_equal([np.asarray(row["semantic"]) for row in rows], [mask // 255 for mask in masks])


@every_route
def test_255_is_no_class_beside_other_values(route, tmp_path):
    masks = [blocks([0, 255], SIZE), blocks([3, 255, 0], SIZE)]
    rows = read(route, tmp_path, [{"mask": png(mask)} for mask in masks])
    np.testing.assert_equal([np.asarray(row["semantic"]) for row in rows], masks)


def test_masks_that_only_seem_black_and_white(tmp_path):
    rows = [{"mask": png(blocks([0, 255], SIZE))}] * 10 + [{"mask": png(blocks([0, 3], SIZE))}]
    with pytest.raises(DataError, match=r"row 10 has the value 3.*classes=\[\]"):
        read("stream", tmp_path, rows)
    assert read("stream", tmp_path, rows, classes=[])[0]["semantic"].max() == 255
    with pytest.raises(DataError, match="soft edges"):
        read("stream", tmp_path, [{"mask": png(blocks([0, 0, 0, 200, 255, 255], SIZE))}])


def test_a_state_from_before_masks_had_two_classes_loads():
    rows = datasets.Dataset.from_dict({"image": [png(texture(*SIZE))] * 2, "mask": [png(blocks([0, 255], SIZE))] * 2})
    rows = rows.cast_column("image", datasets.Image()).cast_column("mask", datasets.Image())
    now, before = hfvision.stream(rows), hfvision.stream(rows, classes=[])
    assert (now.metainfo.classes, before.metainfo.classes) == (("background", "foreground"), ())
    hfvision.Loader(now, 1, num_workers=0).load_state_dict(hfvision.Loader(before, 1, num_workers=0).state_dict())


@every_route
def test_reduce_zero_label(route, tmp_path):
    rows = [{"annotation": png(blocks([0, 1, 3, 255], SIZE))}]
    (row,) = read(route, tmp_path, rows, reduce_zero_label=True, classes=["wall", "sky", "tree"])
    np.testing.assert_equal(np.asarray(row["semantic"]), blocks([255, 0, 2, 255], SIZE))


@every_route
def test_boxes_in_another_format_are_refused(route, tmp_path):
    with pytest.raises(DataError, match=r"box_format='xywh', 2 of the first 2 boxes.*fit as box_format='xyxy'"):
        read(route, tmp_path, [{"objects": {"bbox": BOXES, "category": [1, 0]}}], box_format="xywh")


def test_boxes_that_reach_beyond_their_image_in_any_format_are_clipped(tmp_path):
    objects = {"bbox": [[-9, 5, 30, 20], [70, 30, 30, 10]], "category": [1, 0]}
    with pytest.warns(hfvision.DataWarning, match="reaches outside"):
        (row,) = read("stream", tmp_path, [{"objects": objects}], box_format="xywh")
    assert row["objects"]["bbox"] == [[0, 5, 21, 20], [70, 30, 20, 10]]


@every_route
@pytest.mark.parametrize("value", [1, 255])
def test_the_second_of_two_classes_is_found_although_the_first_masks_are_blank(route, value, tmp_path, monkeypatch):
    monkeypatch.setattr(target_columns, "_MASKS_SEARCHED", 2)
    masks = [blocks([0, 0], SIZE)] * 2 + [blocks([0, value, 0], SIZE)]
    rows = read(route, tmp_path, [{"mask": png(mask)} for mask in masks], classes=["sound", "cracked"])
    np.testing.assert_equal([np.asarray(row["semantic"]) for row in rows], [mask.clip(0, 1) for mask in masks])


@pytest.mark.parametrize(("values", "classes"), [([0, 255], None), ([0, 1, 255], ["sound", "cracked"])])
def test_255_is_not_guessed_after_blank_masks(tmp_path, monkeypatch, values, classes):
    monkeypatch.setattr(target_columns, "_MASKS_SEARCHED", 2)
    rows = [{"mask": png(blocks([0, 0], SIZE))}] * 2 + [{"mask": png(blocks(values, SIZE))}]
    with pytest.raises(DataError, match=r"row 2 has the value 255.*classes=\[\]"):
        read("stream", tmp_path, rows, classes=classes)
    assert read("stream", tmp_path, rows, classes=[])[2]["semantic"].max() == 255
