import json
import signal

import numpy as np
import pytest
import torch

import hfvision
from hfvision import Loader
from hfvision import transforms as T
from hfvision.codecs.encoded import Encoded
from hfvision.codecs.jpeg.segments import read_baseline
from hfvision.codecs.seek_tables import make_seek_table
from hfvision.data import file_raster as rasters
from hfvision.render.batch_plan import RenderCommand, RenderSource, pack_commands
from hfvision.render.gpu.packing import pack_plans
from hfvision.window import Window
from tests.support.gpu import skip_without_emulator
from tests.support.images import difference, encode, save, texture
from tests.support.jpegs import random_jpeg, random_window, reference
from tests.support.processes import python
from tests.transforms.test_contract import TRANSFORMS

FOR_OTHER_TARGETS = T.NormalizeAngles, T.TrimapToMasks, T.ClampKeyPoints
FOR_PHOTOS = [
    transform
    for transform in TRANSFORMS
    if not isinstance(transform, FOR_OTHER_TARGETS) and not getattr(transform, "cat_max_ratio", None)
]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """JPEGs of every sampling and orientation, one that is large, and two that the GPU cannot decode."""
    root = tmp_path_factory.mktemp("photos")
    files = [
        encode(texture(90 + 7 * n, 150 - 3 * n, n), subsampling=n % 3, orientation=n + 1, quality=90) for n in range(8)
    ]
    files += [encode(texture(70, 100), mode="L"), encode(texture(1003, 1309, grain=40), orientation=7)]
    files += [encode(texture(80, 120), progressive=True), encode(texture(130, 75), "PNG")]
    for number, data in enumerate(files):
        save(root / f"data/{number}.jpg", data)
    document = {
        "images": [{"id": number, "file_name": f"{number}.jpg"} for number in range(len(files))],
        "annotations": [
            {"image_id": number, "category_id": 1, "segmentation": [[10, 12, 60, 20 + number, 30, 65]]}
            for number in range(len(files))
        ],
        "categories": [{"id": 1, "name": "kite"}],
    }
    save(root / "data/all.json", json.dumps(document))
    return hfvision.stream(hfvision.build("coco_segmentation", root / "data", root / "out", progress=False))


@pytest.fixture
def decoded_on_cpu(monkeypatch):
    names, decode = [], rasters.decode_region
    monkeypatch.setattr(rasters, "decode_region", lambda file, *rest: names.append(file.name) or decode(file, *rest))
    return names


def assert_alike(found, expected, most=2):
    assert found.keys == expected.keys and found.images.shape == expected.images.shape
    assert found.images.stride() == expected.images.stride()
    for target, wanted in zip(found.targets, expected.targets, strict=True):
        assert target.keys() == wanted.keys() and all(torch.equal(target[name].cpu(), wanted[name]) for name in wanted)
    errors = difference(found.images.cpu(), expected.images)
    assert errors.max() <= most and errors.mean() < 0.5


def pairs(stream, device, *arguments, **options):
    on_gpu = list(Loader(stream, *arguments, device=device, render="device", **options))
    return list(zip(on_gpu, Loader(stream, arguments[0], **options), strict=True))


def raster_of(data, table, reduced_by):
    header = read_baseline(data)
    file = Encoded(np.frombuffer(data, np.uint8), header[:2], 1, "a.jpg", _seek_table=np.frombuffer(table, np.uint8))
    raster = rasters.FileRaster(file)
    raster.size, raster._reduced_by = tuple(-(-side // reduced_by) for side in header[:2]), reduced_by
    return raster


def decoded(sources, device):
    from hfvision.render.gpu.renderer import render_on_gpu

    shape = len(sources), *np.max([source.window.size for source in sources], axis=0).tolist(), 3
    plans = pack_plans(
        pack_commands([[RenderCommand(Window.whole(source.window.size), source)] for source in sources]), shape
    )
    plans.sent.write(sent := np.empty(plans.sent.nbytes, np.uint8))
    return render_on_gpu(plans._replace(sent=torch.from_numpy(sent).to(device))).cpu().numpy()


@pytest.mark.parametrize("reduced_by", [1, 2, 4, 8])
def test_windows_of_jpegs_have_the_pixels_of_libjpeg_turbo(gpu, reduced_by):
    rng, sources, expected = np.random.default_rng(reduced_by), [], []
    while len(sources) < 150:
        if (table := make_seek_table(data := random_jpeg(rng), "a.jpg")) is None:
            continue
        raster, whole = raster_of(data, table, reduced_by), reference(data, reduced_by)
        if whole.shape[:2] == raster.size:  # Pillow chooses another scale for a very small file
            sources.append(RenderSource(raster, window := random_window(rng, raster.size)))
            expected.append(whole[window.slices])
    for image, wanted in zip(decoded(sources, gpu), expected, strict=True):
        assert np.array_equal(image[: wanted.shape[0], : wanted.shape[1]], wanted)


@pytest.mark.parametrize("size", [(64, 48), (31, 200), (20, 9), (3, 2), (250, 333)])
def test_a_crop_of_any_scale_is_within_two_levels(photos, gpu, size):
    augment = T.Compose([T.RandomResizedCrop(size), T.RandomHorizontalFlip(), T.RandomRotation(30, fill=(9, 99, 199))])
    for found, expected in pairs(photos.repeat(3).map(augment), gpu, 12):
        assert_alike(found, expected)


@pytest.mark.parametrize("transform", FOR_PHOTOS, ids=lambda transform: type(transform).__name__)
def test_every_transform_gives_what_the_workers_give(photos, gpu, transform):
    for found, expected in pairs(photos.select([0, 1, 5, 8, 10, 11]).map(transform), gpu, 3):
        assert_alike(found, expected)


def test_contrast_takes_the_mean_of_each_part_of_a_mosaic(photos, gpu):
    stream = photos.map(T.Resize((60, 90))).map(T.ColorJitter(0.2, (0.2, 0.5))).map(T.Mosaic(96))
    for found, expected in pairs(stream.map(T.ColorJitter(0.2, 0.2, 0.2, 0.1)), gpu, 6):
        assert_alike(found, expected, most=6)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "make",
    [
        lambda stream: stream.shuffle().map(hfvision.recipes.yolo(96)),
        lambda stream: stream.select(range(9)).tile(48, overlap=0.5).shuffle(),
        lambda stream: stream.cache().map(T.Letterbox(70)),
    ],
    ids=["yolo", "tiles", "cached"],
)
def test_streams_that_share_pixels(photos, gpu, make, workers):
    for found, expected in pairs(make(photos), gpu, 6, workers):
        assert_alike(found, expected, most=6)


@pytest.mark.parametrize(
    "make",
    [
        lambda stream: stream.map(T.Compose([T.RandomResizedCrop(40), T.ColorJitter(0.3, 0.3, 0.3, 0.1)])),
        lambda stream: stream.map(hfvision.recipes.yolo(96)),
        lambda stream: stream.tile(48, overlap=0.5),
        lambda stream: stream.views({"small": [T.RandomResizedCrop(24)] * 5}),
    ],
    ids=["crops", "yolo", "tiles", "views"],
)
def test_the_processor_decodes_no_jpeg_that_has_a_seek_table(photos, gpu, decoded_on_cpu, make):
    stream = make(photos.select(range(9)))
    assert list(Loader(stream, 4, device=gpu, render="device")) and not decoded_on_cpu
    assert list(Loader(stream, 4, device=gpu)) and decoded_on_cpu


def test_each_view_is_rendered(photos, gpu):
    stream = photos.views({"large": T.RandomResizedCrop(64), "small": [T.RandomResizedCrop((20, 28))] * 2})
    for found, expected in pairs(stream, gpu, 6):
        assert_alike(found.view_batches["large"], expected.view_batches["large"])
        assert_alike(found.view_batches["small"][1], expected.view_batches["small"][1])


def test_a_batch_transform_still_gets_the_pixels(photos, gpu):
    options = {"batch_transform": lambda batch: {"top": batch.images.amax()}, "pad_multiple": 32}
    for found, expected in pairs(photos.select(range(4)), gpu, 2, **options):
        assert_alike(found, expected, most=0)
        assert found.extras["top"].item() == expected.images.amax()


def test_a_state_resumes_with_the_other_renderer(photos, gpu):
    stream = photos.shuffle(seed=3).map(T.RandomResizedCrop((40, 56)))
    first, resumed = Loader(stream, 4), Loader(stream, 4, 2, device=gpu, render="device")
    next(iter(first))
    resumed.load_state_dict(first.state_dict())
    batches = list(resumed)
    assert len(batches) == 2 and torch.equal(batches[1].images, resumed.batch_at(0, 2).images)
    assert_alike(batches[0], first.batch_at(0, 1))


def test_a_damaged_file_is_named_or_skipped(tmp_path, gpu):
    files = [encode(texture(110, 130, number)) for number in range(4)]
    for number, data in enumerate(files):
        save(tmp_path / f"data/a/{number}.jpg", data)
    (shard,) = hfvision.build("image_folder", tmp_path / "data", tmp_path / "out", progress=False).glob("train*.arrow")
    shard.write_bytes(shard.read_bytes().replace(files[2], files[2][:-50] + bytes(50)))
    stream = hfvision.stream(tmp_path / "out")
    with pytest.raises(hfvision.DataError, match=f"{stream[2].key}.*checksum"):
        list(Loader(stream, 4, device=gpu, render="device"))
    with pytest.warns(hfvision.DataWarning, match="Skipped"):
        ((found, expected),) = pairs(stream, gpu, 4, on_error="skip")
    assert found.valid.tolist() == [True, True, False, True]
    assert_alike(found, expected, most=0)


def test_real_photographs(real_data, tmp_path, gpu):
    shards = hfvision.build("coco_detection", real_data / "coco2017", tmp_path, progress=False)
    stream = hfvision.stream(shards, "train").select(range(32))
    for found, expected in pairs(stream, gpu, 8):
        assert_alike(found, expected, most=0)
    for found, expected in pairs(stream.map(T.RandomResizedCrop(224)), gpu, 8):
        assert_alike(found, expected)


@pytest.mark.slow
def test_no_damage_makes_the_kernels_leave_their_buffers():
    skip_without_emulator()
    result = python("-m", "tests.render.guarded_gpu", 0, 2000)
    assert result.returncode == 0, result.stderr
    outcomes = json.loads(result.stdout)
    assert len(outcomes) == 6 and min(outcomes.values()) > 20
    assert python("-m", "tests.render.guarded_gpu", 0, 100, 16).returncode == -signal.SIGSEGV


@pytest.mark.parametrize("capability", [(7, 5), (9, 0)])
def test_the_kernels_compile_for_a_gpu(capability):
    pytest.importorskip("cuda.bindings")
    from hfvision.render.gpu.renderer import compile_kernels

    assert b"decode_segments" in compile_kernels(capability)
