"""Shapes on the ground and on slides, in and out, against rasterio, pyogrio and shapely."""

import tracemalloc

import cv2
import numpy as np
import pyogrio
import pyproj
import pytest
import rasterio
import rasterio.features
import shapely
import tifffile
import torch
from shapely.affinity import affine_transform

import hfvision
from hfvision import DataError, DataWarning
from hfvision import transforms as T
from hfvision.data import masks
from hfvision.formats import geojson
from tests.support.images import save
from tests.support.tiffs import (
    GROUND,
    on_ground,
    save_features,
    save_geotiff,
    save_huge_pyramid,
    save_pyramid,
    slide_levels,
    values,
)

SIZE = 150, 230
HOLES = [[(30, 25), (45, 27), (33, 44)], [(55, 50), (70, 48), (66, 66), (52, 62)]]
SHAPES = [
    shapely.Polygon([(10.3, 12.2), (90.6, 18.4), (82.1, 80.7), (17.5, 66.9)], HOLES),
    shapely.MultiPolygon([shapely.Polygon([(120, 20), (150, 26), (128, 55)]), shapely.box(160.2, 30.2, 181.7, 71.7)]),
    shapely.Polygon([(200, 100), (260, 110), (215, 140)]),  # reaches beyond the scene
]
NAMES = ["lake", "farm", "lake"]
TURNED = GROUND * rasterio.Affine.rotation(20)
ALBERS = "+proj=aea +lat_0=40 +lon_0=12 +lat_1=43 +lat_2=51 +x_0=400000 +y_0=4500000 +ellps=GRS80 +units=m"


def named(names=NAMES, key="class"):
    return [{key: name, "depth": number + 0.5} for number, name in enumerate(names)]


def scene(path, **settings):
    return save_geotiff(path, values(0, *SIZE, 3, "uint8"), **settings)


def read(root, **options):
    return hfvision.stream(hfvision.build("geojson", root / "data", root / "out", progress=False, **options))


def assert_same_but_edges(mask, shapes, burnt=None):
    expected = rasterio.features.rasterize(zip(shapes, burnt or [1] * len(shapes), strict=True), mask.shape)
    rows, columns = np.nonzero(mask != expected)
    edges = shapely.union_all(shapely.boundary(shapes))
    assert expected.any()
    assert (shapely.distance(edges, shapely.points(columns + 0.5, rows + 0.5)) < 0.3).all()


@pytest.mark.parametrize(
    ("suffix", "crs", "settings"),
    [
        ("geojson", "OGC:CRS84", {}),
        ("geojson", None, {}),
        ("geojson", None, {"crs": ALBERS}),
        ("geojson", "OGC:CRS84", {"crs": ALBERS, "transform": TURNED}),
        ("gpkg", "EPSG:4326", {"transform": TURNED}),
        ("shp", "EPSG:3857", {}),
    ],
)
def test_shapes_of_any_system_lie_where_rasterio_puts_them(tmp_path, suffix, crs, settings):
    scene(tmp_path / "data/a.tif", **settings)
    shapes = on_ground(SHAPES, settings.get("transform", GROUND), settings.get("crs", "EPSG:32633"), crs)
    path = tmp_path / f"data/survey.{suffix}"
    if suffix == "geojson":
        save_features(path, shapes, named())
    else:
        fields = [np.array(NAMES, object), np.arange(3) + 0.5]
        pyogrio.raw.write(path, shapely.to_wkb(shapes), fields, ["class", "depth"], geometry_type="Unknown", crs=crs)
    stream = read(tmp_path)
    target = stream[0].target
    assert [stream.metainfo.classes[label] for label in target.labels] == NAMES
    assert target.extras["source_depth" if "source_depth" in target.extras else "depth"].tolist() == [0.5, 1.5, 2.5]
    clipped = shapely.intersection(SHAPES, shapely.box(0, 0, *SIZE[::-1]))
    np.testing.assert_allclose(target.boxes, shapely.bounds(clipped), atol=0.01)
    for mask, shape in zip(target.masks, SHAPES, strict=True):
        assert_same_but_edges(mask, [shape])


@pytest.mark.parametrize("most_png_pixels", [2**26, 0])
def test_a_semantic_mask_has_the_later_shape_on_top(tmp_path, monkeypatch, most_png_pixels):
    monkeypatch.setattr(geojson, "_MOST_PNG_PIXELS", most_png_pixels)
    save_geotiff(tmp_path / "data/a.tif", values(0, 300, 530, 3, "uint8"))
    shapes = [*SHAPES, shapely.Polygon([(60, 40), (400, 200), (250, 290)])]
    save_features(tmp_path / "data/a.geojson", on_ground(shapes), named([*NAMES, "farm"]))
    stream = read(tmp_path, label_type="semantic")
    assert stream.metainfo.classes == ("background", "farm", "lake")
    assert_same_but_edges(whole := stream[0].target.semantic, shapes, [2, 1, 2, 1])
    assert all(np.array_equal(tile.target.semantic, whole[tile.window.slices]) for tile in stream.tile(200))


def test_one_file_serves_scenes_of_two_zones_and_tells_what_is_left(tmp_path):
    scene(tmp_path / "data/east.tif")
    scene(tmp_path / "data/west.tif", crs="EPSG:32632")
    scene(tmp_path / "data/unseen.tif", crs="EPSG:32631")
    shapes = [
        on_ground([shape], source=f"EPSG:{code}", crs="OGC:CRS84")[0]
        for shape, code in zip(SHAPES, (32633, 32632, 32610), strict=True)
    ]
    save_features(tmp_path / "data/all.geojson", [*shapes, None], named([*NAMES, "farm"]))
    with pytest.warns(DataWarning) as told:
        found = {item.key: item.target.boxes.round().tolist() for item in read(tmp_path)}
    assert found == {"east.tif": [[10, 12, 91, 81]], "west.tif": [[120, 20, 182, 72]]}
    text = " ".join(str(warning.message) for warning in told)
    assert all(part in text for part in ("feature 3 lies on no image", "feature 4 has no shape", "unseen.tif has no"))


def test_spacenet_and_xview_need_no_option(tmp_path):
    for number in (1, 2):
        scene(tmp_path / f"net/data/PS-RGB/SN2_buildings_train_AOI_2_Vegas_PS-RGB_img{number}.tif")
        shapes = on_ground(SHAPES[: 4 - 2 * number], crs="OGC:CRS84")
        path = (
            tmp_path
            / f"net/data/geojson_buildings/SN2_buildings_train_AOI_2_Vegas_geojson_buildings_img{number}.geojson"
        )
        save_features(path, shapes, [{"partialBuilding": n, "Name": f"b{n}"} for n in range(len(shapes))])
    stream = read(tmp_path / "net")
    assert (stream.metainfo.classes, [len(item.target) for item in stream]) == (("building",), [2, 0])
    scene(tmp_path / "view/data/images/5.tif")
    boxes = [{"image_id": "5.tif", "type_id": kind, "bounds_imcoords": f"4,{kind},40,90"} for kind in (73, 9)]
    save_features(tmp_path / "view/data/xView.geojson", on_ground(SHAPES[:2], crs="OGC:CRS84"), boxes)
    stream = read(tmp_path / "view")
    assert (stream.metainfo.classes, stream[0].target.boxes.tolist()) == (
        ("9", "73"),
        [[4, 73, 40, 90], [4, 9, 40, 90]],
    )


def test_asap_with_decimal_commas(tmp_path):
    save_pyramid(tmp_path / "data/1.svs", slide_levels(), "svs")
    points = [(2, "40,5", 300), (0, 10, 20), (1, 900, "60,25")]
    corners = "".join(f'<Coordinate Order="{n}" X="{x}" Y="{y}"/>' for n, x, y in points)
    shape = f'<Annotation Name="A" Type="Spline" PartOfGroup="tumour"><Coordinates>{corners}</Coordinates></Annotation>'
    save(tmp_path / "data/1.xml", f"<ASAP_Annotations><Annotations>{shape}</Annotations></ASAP_Annotations>")
    stream = read(tmp_path)
    assert stream.metainfo.classes == ("tumour",)
    assert_same_but_edges(stream[0].target.masks[0], [shapely.Polygon([(10, 20), (900, 60.25), (40.5, 300)])])


@pytest.mark.parametrize(
    ("shapes", "properties", "message", "remedy"),
    [
        (SHAPES, named(), "do not lie on .*a.tif. Name their coordinate system", {"crs": "pixels"}),
        (on_ground(SHAPES), named(key="cover"), "It may be 'cover'", {"class_property": "cover"}),
        (on_ground([shapely.LineString([(9, 9), (90, 40)])]), [{}], "feature 1 is a LineString", {"line_width": 4}),
        (on_ground(SHAPES), named(["lake", None, "farm"]), "feature 2 has no 'class'", {"class_property": ""}),
    ],
)
def test_what_is_unclear_is_refused_with_its_remedy(tmp_path, shapes, properties, message, remedy):
    scene(tmp_path / "data/a.tif")
    save_features(tmp_path / "data/a.geojson", shapes, properties)
    with pytest.raises(DataError, match=message):
        read(tmp_path)
    assert read(tmp_path, **remedy)[0].target.masks.any(axis=(1, 2)).tolist() == [True] * len(shapes)


@pytest.mark.parametrize("depth", ["0.5", "NaN"])
def test_a_slip_in_the_json_is_shown_by_its_line(tmp_path, depth):
    scene(tmp_path / "data/a.tif")
    save(tmp_path / "data/a.geojson", f'{{"type": "Feature",\n"properties": {{"depth": {depth}}}\n"geometry": null}}')
    with pytest.raises(DataError, match=r"a\.geojson is not valid JSON.* line 3"):
        read(tmp_path)


@pytest.mark.parametrize("depth", ["0.5", "NaN"])
def test_a_number_too_long_to_read_names_its_file(tmp_path, depth):
    scene(tmp_path / "data/a.tif")
    properties = f'{{"depth": {depth}, "count": {"9" * 5000}}}'
    save(tmp_path / "data/a.geojson", f'{{"type": "Feature", "properties": {properties}, "geometry": null}}')
    with pytest.raises(DataError, match=r"a\.geojson.*out of range"):
        read(tmp_path)


def test_a_file_that_gdal_would_take_for_another_format_is_refused(tmp_path):
    scene(tmp_path / "data/a.tif")
    save(tmp_path / "data/a.gpkg", "<OGRVRTDataSource></OGRVRTDataSource>")
    with pytest.raises(DataError, match=r"a\.gpkg is no \.gpkg file"):
        read(tmp_path)


def classes_of(stream):
    return [stream.metainfo.classes[label] for item in stream for label in item.target.labels]


def save_layer(path, shapes, layer=None, crs="EPSG:32633"):
    pyogrio.raw.write(path, shapely.to_wkb(shapes), [], [], layer=layer, geometry_type="Unknown", crs=crs)


@pytest.mark.parametrize(("crs", "east"), [("EPSG:32633", 399_960), ("EPSG:32660", 723_500)])
def test_shapes_far_larger_than_a_scene_keep_their_place(tmp_path, crs, east):
    """The second scene lies on the date line."""
    transform = rasterio.Affine(10, 0, east, 0, -10, 5_300_040)
    scene(tmp_path / "data/a.tif", crs=crs, transform=transform)
    middle = on_ground([shapely.Point(100, 60)], transform, crs, "OGC:CRS84")[0]
    ocean = shapely.box(-175, -20, -150, 20).segmentize(1)
    save_features(tmp_path / "data/world.geojson", [ocean, shapely.box(-180, middle.y, 180, 70)], named(NAMES[:2]))
    with pytest.warns(DataWarning, match="feature 1 lies on no image"):
        (mask,) = read(tmp_path)[0].target.masks
    rows, columns = np.indices(SIZE) + 0.5
    _, latitudes = pyproj.Transformer.from_crs(crs, "OGC:CRS84").transform(east + 10 * columns, 5_300_040 - 10 * rows)
    assert np.abs(latitudes[mask != (latitudes > middle.y)] - middle.y).max(initial=0) < 3e-5


def test_a_shape_may_step_over_the_date_line(tmp_path):
    transform = rasterio.Affine(10, 0, 724_000, 0, -10, 5_300_040)
    scene(tmp_path / "data/a.tif", crs="EPSG:32660", transform=transform)
    shapes = on_ground(SHAPES[:2], transform, "EPSG:32660", "OGC:CRS84")
    assert shapes[0].bounds[0] < 0 < shapes[0].bounds[2]
    save_features(tmp_path / "data/a.geojson", shapes, named(NAMES[:2]))
    np.testing.assert_allclose(read(tmp_path)[0].target.boxes, shapely.bounds(SHAPES[:2]), atol=0.01)


@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:4269"])
@pytest.mark.parametrize(("west", "turn"), [(250, -360), (179.9, -360), (-110, 360)])
def test_longitudes_land_on_a_scene_that_counts_them_otherwise(tmp_path, crs, west, turn):
    transform = rasterio.Affine(0.001, 0, west, 0, -0.001, 40)
    scene(tmp_path / "data/a.tif", crs=crs, transform=transform)
    first, second = on_ground(SHAPES[:2], transform)
    save_features(tmp_path / "data/a.geojson", [first, shapely.affinity.translate(second, turn)], named(NAMES[:2]))
    np.testing.assert_allclose(read(tmp_path)[0].target.boxes, shapely.bounds(SHAPES[:2]), atol=0.05)


def test_a_shape_on_the_seam_of_a_world_map_lies_at_both_edges(tmp_path):
    transform = rasterio.Affine(1, 0, 0, 0, -1, 90)
    save_geotiff(tmp_path / "data/a.tif", values(0, 180, 360, 3, "uint8"), crs="EPSG:4326", transform=transform)
    shapes = [shapely.box(-7, 40, 12, 50), shapely.box(-100, -20, -70, 5), shapely.box(0, -60, 9, -55)]
    save_features(tmp_path / "data/a.geojson", shapes, named())
    expected = np.zeros((3, 180, 360), bool)
    expected[0, 40:50, :12] = expected[0, 40:50, 353:] = expected[1, 85:110, 260:290] = expected[2, 145:150, :9] = True
    assert np.array_equal(read(tmp_path)[0].target.masks, expected)


def test_a_local_grid_is_not_converted(tmp_path):
    scene(tmp_path / "data/a.tif")
    save_layer(tmp_path / "data/a.gpkg", on_ground(SHAPES[:1]), crs='LOCAL_CS["site",UNIT["metre",1]]')
    assert_same_but_edges(read(tmp_path)[0].target.masks[0], SHAPES[:1])


def test_points_on_the_ground_are_not_taken_for_pixels(tmp_path):
    (tmp_path / "data").mkdir()
    cv2.imwrite(str(tmp_path / "data/a.png"), values(0, *SIZE, 3, "uint8"))
    points = on_ground(shapely.points([(20, 30), (100, 90)]), crs="OGC:CRS84")
    save_features(tmp_path / "data/a.geojson", points, named(NAMES[:2]))
    with pytest.raises(DataError, match="has no georeference"):
        read(tmp_path, line_width=6)


@pytest.mark.parametrize("names", [("all.gpkg", "all.gpkg"), ("lake.shp", "farm.shp"), ("a.gpkg", "b.gpkg")])
def test_layers_on_different_scenes_stay_apart(tmp_path, names):
    for image, name, layer, shift in zip("ab", names, NAMES, (0, 1000), strict=False):
        scene(tmp_path / f"data/{image}.tif", transform=(transform := GROUND * rasterio.Affine.translation(shift, 0)))
        save_layer(tmp_path / "data" / name, on_ground(SHAPES[:1], transform), layer)
    if names[0] == "all.gpkg":
        assert classes_of(read(tmp_path)) == ["lake", "farm"]
    elif names[0] == "lake.shp":
        with pytest.raises(DataError, match="two classes or two areas"):
            read(tmp_path)
    assert classes_of(read(tmp_path, class_property="layer", overwrite=True)) == ["lake", "farm"]
    assert classes_of(read(tmp_path, class_property="", overwrite=True)) == ["object", "object"]


@pytest.mark.parametrize(
    ("stems", "covers"), [(["anna", "ben"], NAMES), (["a"], [1.0, 2.0, 1.0]), (["a"], list(map(str, range(60))) * 10)]
)
def test_a_likely_class_is_not_passed_over(tmp_path, stems, covers):
    scene(tmp_path / "data/a.tif")
    for stem in stems:
        save_features(tmp_path / f"data/{stem}.geojson", on_ground(SHAPES[:1] * len(covers)), named(covers, "cover"))
    with pytest.raises(DataError, match="It may be 'cover'"):
        read(tmp_path)


def test_an_object_type_of_a_survey_is_not_qupaths(tmp_path):
    scene(tmp_path / "data/a.tif")
    properties = [{"objectType": "parcel", "label": "farm"}]
    save_features(tmp_path / "data/a.geojson", on_ground(SHAPES[:1], crs="OGC:CRS84"), properties)
    stream = read(tmp_path)
    assert classes_of(stream) == ["farm"]
    assert_same_but_edges(stream[0].target.masks[0], SHAPES[:1])


def test_qupaths_measurements_stay_numbers(tmp_path):
    scene(tmp_path / "data/a.tif")
    measurements = [{"Size": "NaN"}, [{"name": "Size", "value": 2.5}], {"Size": float("nan")}]
    properties = [{"objectType": "cell", "measurements": own} for own in measurements]
    save_features(tmp_path / "data/a.geojson", SHAPES, properties)
    assert read(tmp_path)[0].target.extras["Size"].tolist() == [-1, 2.5, -1]


def test_a_negative_pixel_scale_is_read_as_gdal_does(tmp_path):
    tags = [(33550, "d", 3, (10, -20, 0)), (33922, "d", 6, (3, 5, 0, 399_960, 5_300_040, 0))]
    tifffile.imwrite(path := tmp_path / "a.tif", values(0, *SIZE, 3, "uint8"), extratags=tags)
    with rasterio.open(path) as file:
        assert hfvision.stream(path)[0].georeference.transform == file.transform[:6]


def test_a_resolution_on_a_map_whose_angles_are_grads(tmp_path):
    path = scene(tmp_path / "a.tif", crs="EPSG:27572", transform=rasterio.Affine(1, 0, 850_000, 0, -1, 1_820_000))
    assert hfvision.stream(path).tile(500, resolution=2, pad=False)[0].size == (75, 115)


@pytest.mark.parametrize("settings", [{}, {"driver": "COG", "blocksize": 128}])
def test_dark_water_and_snow_are_not_blank(tmp_path, settings):
    pixels = np.full((256, 384, 3), (4, 9, 13), np.uint8)
    pixels[:, 256:] = 235
    pixels[:128, :128], pixels[128:, 128:256] = 0, 255
    tiles = hfvision.stream(save_geotiff(tmp_path / "a.tif", pixels, **settings)).tile(128, 0, keep=0.5)
    assert [tile.window[:2] for tile in tiles] == [(0, 128), (0, 256), (128, 0), (128, 256)]


def exported(path, crs):
    facts, _, shapes, fields = pyogrio.raw.read(path)
    assert crs is None or pyproj.CRS(facts["crs"]).equals(pyproj.CRS(crs))
    return shapely.from_wkb(shapes), dict(zip(facts["fields"], fields, strict=True))


@pytest.mark.parametrize("crs", ["EPSG:32633", ALBERS])
def test_labels_go_through_tiles_and_a_perfect_model_back_to_the_ground(tmp_path, crs):
    planes = rasterio.features.rasterize(zip(SHAPES, (1, 2, 3), strict=True), SIZE)
    save_geotiff(tmp_path / "data/a.tif", np.dstack([planes] * 3).astype(np.uint8), crs=crs, transform=TURNED)
    truth = on_ground(shapely.intersection(SHAPES, shapely.box(0, 0, *SIZE[::-1])), TURNED, crs)
    save_features(tmp_path / "data/a.geojson", truth, named())
    stream = read(tmp_path)

    def model(tiles):
        for tile in (tiles[:, 0] * 255).round().numpy():
            numbers = np.setdiff1d(tile, 0).astype(int)
            shown = tile == numbers[:, None, None]
            boxes = np.reshape([cv2.boundingRect(mask.view(np.uint8)) for mask in shown], (-1, 4))
            boxes[:, 2:] += boxes[:, :2]
            yield {"boxes": boxes, "labels": numbers % 2, "scores": 1 - numbers / 10, "masks": shown}

    found = hfvision.predict_tiled(lambda tiles: list(model(tiles)), stream[0], 100, 0.5)
    sources = {
        "labels": stream,
        "found": stream.with_targets({"a.tif": found}),
        "flipped": stream.map(T.RandomVerticalFlip(1)),
    }
    hfvision.export(sources, tmp_path / "shapes", "geojson", progress=False)
    for name, pixels in (("labels", 0.001), ("found", 1), ("flipped", 1)):
        shapes, fields = exported(tmp_path / f"shapes/{name}/a.geojson", crs)
        assert fields["class"].tolist() == NAMES
        # A sharp corner has no pixel, so the areas are compared.
        assert shapely.covers(shapely.buffer(truth, 10 * pixels), shapes).all()
        assert shapely.covers(shapes, shapely.buffer(truth, -10 * pixels)).all()
        assert shapely.get_num_interior_rings(shapes[0]) == 2


def test_tiles_of_a_slide_are_exported_in_its_pixels_and_read_again(tmp_path):
    save_pyramid(tmp_path / "data/1.svs", slide_levels(), "svs")
    region = shapely.box(400, 200, 1000, 680).difference(shapely.box(600, 400, 700, 440))
    save_features(tmp_path / "data/1.geojson", [region], [{"classification": {"name": "Tumor"}}])
    hfvision.export(
        read(tmp_path, label_type="semantic").tile(128, 0, level=1), tmp_path / "shapes", "geojson", progress=False
    )
    shapes, fields = exported(tmp_path / "shapes/train/1.geojson", None)
    assert shapely.union_all(shapes).equals(region)
    assert set(fields["objectType"]) == {"annotation"}
    again = read(tmp_path, ann_file=tmp_path / "shapes/train/1.geojson", label_type="semantic", overwrite=True)
    assert np.count_nonzero(again[0].target.semantic) == region.area


def test_a_tile_that_only_a_box_reaches_has_no_object(tmp_path):
    scene(tmp_path / "data/a.tif")
    truth = on_ground([shapely.Polygon([(10, 10), (220, 12), (12, 120)])])
    save_features(tmp_path / "data/a.geojson", truth, named(NAMES[:1]))
    tiles = read(tmp_path).tile(80, 0, min_area_ratio=0)
    assert all(mask.any() for tile in tiles for mask in tile.target.masks)
    hfvision.export(tiles, tmp_path / "shapes", "geojson", progress=False)
    shapes = [shapely.from_geojson((tmp_path / "shapes/train/a.geojson").read_text())]
    assert shapely.covers(shapely.buffer(truth, 10), shapes).all()


@pytest.mark.parametrize("way", ["max_size", "write"])
def test_a_scene_that_is_stored_anew_keeps_its_place(tmp_path, way):
    scene(tmp_path / "data/a.tif")
    truth = on_ground([shapely.box(20, 30, 140, 90)])
    save_features(tmp_path / "data/a.geojson", truth, named(NAMES[:1]))
    if way == "write":
        stream = hfvision.stream(hfvision.write(read(tmp_path).map(T.Resize(60)), tmp_path / "small", progress=False))
    else:
        stream = read(tmp_path, max_size=100)
    hfvision.export(stream, tmp_path / "shapes", "geojson", progress=False)
    shapes, _ = exported(tmp_path / "shapes/train/a.geojson", "EPSG:32633")
    assert shapely.hausdorff_distance(shapes[0], truth[0]) < 0.03 * truth[0].length / 4


def test_stored_tiles_that_have_lost_their_place_are_refused(tmp_path):
    save_pyramid(tmp_path / "data/1.svs", slide_levels(), "svs")
    save_features(tmp_path / "data/1.geojson", SHAPES, named())
    tiles = hfvision.write(read(tmp_path).tile(200, resolution=2), tmp_path / "tiles", progress=False)
    with pytest.raises(DataError, match="stored resized or padded"):
        hfvision.export(hfvision.stream(tiles), tmp_path / "shapes", "geojson", progress=False)


@pytest.mark.parametrize("stride", [1, 7])
def test_a_segmenters_map_is_a_tiled_geotiff(tmp_path, stride):
    pixels = values(0, 300, 530, 3)
    pixels[:28, :70] = 0
    path = save_geotiff(tmp_path / "a.tif", pixels, nodata=0, transform=TURNED)
    logits = hfvision.predict_tiled(torch.nn.Identity(), path, 128, stride=stride, out=tmp_path / "map.tif")
    expected = logits.argmax(axis=0)
    expected[: 28 // stride, : 70 // stride] = 255
    with rasterio.open(tmp_path / "map.tif") as file:
        assert (file.crs, file.nodata, file.block_shapes) == ("EPSG:32633", 255, [(256, 256)])
        assert file.transform.almost_equals(TURNED * rasterio.Affine.scale(stride))
        assert np.array_equal(file.read(1), expected)


@pytest.mark.parametrize(("settings", "level"), [({}, 0), ({"driver": "COG", "blocksize": 128}, 1)])
def test_the_collar_of_an_orthophoto_gets_no_class(tmp_path, settings, level):
    pixels = values(0, *SIZE, 3, "uint8")
    pixels[:28, :70] = 0
    path = save_geotiff(tmp_path / "data/a.tif", pixels, nodata=0, **settings)
    save_features(tmp_path / "data/a.geojson", on_ground(SHAPES), named())
    for name, image in (("path.tif", path), ("item.tif", read(tmp_path)[0])):
        hfvision.predict_tiled(torch.nn.Identity(), image, 64, level=level, out=tmp_path / name)
        with rasterio.open(path, overview_level=level - 1) as given, rasterio.open(tmp_path / name) as file:
            assert np.array_equal(file.read_masks(1), given.dataset_mask())


@pytest.mark.slow
def test_a_tile_of_a_huge_slide_makes_only_its_own_shapes(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    save_huge_pyramid(tmp_path / "data/1.tif", 66_000, 70_000, side=1024)
    lefts, tops = np.random.default_rng(0).integers(0, 65_000, (2, 6000))
    cells = [shapely.Polygon([(x, y), (x + 60, y + 9), (x + 14, y + 41)]) for x, y in zip(lefts, tops, strict=True)]
    cells.append(shapely.Polygon([(0, 0), (69_000, 900), (300, 65_000)]))
    save_features(tmp_path / "data/1.geojson", cells, [{"classification": {"name": "cell"}}] * len(cells))
    stream = read(tmp_path)
    made = []
    monkeypatch.setattr(masks, "stored_shape", lambda *given, make=masks.stored_shape: made.append(1) or make(*given))
    tracemalloc.start()
    for level in (0, 1):
        tile = stream.tile(512, 0, min_area_ratio=0, level=level)[300]
        window = tile.window
        shown = [cell for cell in cells if cell.envelope.intersection(shapely.box(*window.xyxy)).area]
        assert len(tile.target) == len(shown) > level
        for mask, cell in zip(tile.target.masks, shown, strict=True):
            scale = 4**-level
            own = affine_transform(cell, (scale, 0, 0, scale, -window.left * scale, -window.top * scale))
            assert mask.sum() == pytest.approx(own.intersection(shapely.box(0, 0, 512, 512)).area, abs=25)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(made) < 50
    assert peak < 50e6
