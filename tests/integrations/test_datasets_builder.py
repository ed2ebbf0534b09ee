import datasets
import PIL.Image
import pytest
import torch

import hfvision
from hfvision import DataError
from hfvision.integrations import datasets_builder
from tests.support.coco import edit_json, load, undecoded, write_lone, write_official
from tests.support.images import encode, save, texture
from tests.support.processes import run_python


def test_rows_are_real_datasets_with_typed_features(coco_dir):
    rows, streamed = (load(coco_dir, split="validation", streaming=streaming) for streaming in (False, True))
    assert (type(rows), type(streamed)) == (datasets.Dataset, datasets.IterableDataset)
    assert rows.features == streamed.features
    assert isinstance(rows.features["objects"]["category"].feature, datasets.ClassLabel)
    assert isinstance(next(iter(streamed))["image"], PIL.Image.Image)
    assert len(load(coco_dir, split="train[:5]")) == 5


def test_num_proc_gives_the_same_rows(coco_dir, tmp_path):
    parallel = load(coco_dir, "coco_segmentation", split="train", num_proc=2, cache_dir=tmp_path)
    assert len(parallel.cache_files) == 2
    assert list(undecoded(parallel)) == list(undecoded(load(coco_dir, "coco_segmentation", split="train")))


def test_an_error_in_another_process_keeps_its_message(tmp_path):
    save(write_official(tmp_path) / "train2017/000003.jpg", "no image")
    with pytest.raises(DataError, match=r"000003\.jpg is not an image"):
        load(tmp_path, num_proc=2)


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_dataloader_workers_share_a_streamed_split(coco_dir, start_method):
    rows = load(coco_dir, split="train", streaming=True).shuffle(seed=0, buffer_size=2)
    loader = torch.utils.data.DataLoader(rows, 3, num_workers=2, collate_fn=list, multiprocessing_context=start_method)
    assert sorted(row["image_id"] for batch in loader for row in batch) == list(range(1, 24))


def test_changed_files_are_never_served_from_the_cache(tmp_path):
    data, outside = write_lone(tmp_path / "data"), write_lone(tmp_path / "outside") / "labels.json"
    assert load(data)["train"].cache_files == load(data)["train"].cache_files
    for path, options in ((data / "labels.json", {}), (outside, {"ann_file": outside})):
        assert load(data, **options)["train"][0]["objects"]["id"] == [7]
        edit_json(path, lambda document: document["annotations"][0].update(id=8))
        assert load(data, **options)["train"][0]["objects"]["id"] == [8]
    image = save(data / "a.jpg", encode(texture(40, 100, seed=3)))
    assert undecoded(load(data))["train"][0]["image"]["bytes"] == image.read_bytes()


def test_the_inspection_functions_know_our_names(coco_dir):
    assert datasets.get_dataset_config_names("hfvision/coco_detection") == ["default"]
    assert datasets.get_dataset_split_names("hfvision/coco_detection", data_dir=coco_dir) == ["train", "validation"]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("coco_detect", {}, "no dataset named 'hfvision/coco_detect'. Did you mean 'coco_detection'"),
        ("coco_detection", {"annfile": "x"}, "no option 'annfile'. Did you mean 'ann_file'"),
        ("coco_detection", {"ann_file": 3}, "cannot take ann_file=3"),
        ("coco_detection", {"exif_orientation": "no"}, "Choose from: auto, apply, ignore"),
        ("coco_detection", {"data_files": "x.json"}, "takes data_dir, not data_files"),
    ],
)
def test_unknown_names_and_options(coco_dir, name, options, message):
    with pytest.raises(DataError, match=message):
        load(coco_dir, name, **options)


def test_other_names_pass_through(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "hfvision/mine/train.csv", "a\n4\n")
    assert datasets.load_dataset("hfvision/mine")["train"][0] == {"a": 4}


def test_a_datasets_that_moved_the_seam_is_reported(monkeypatch):
    monkeypatch.delattr(datasets.load, "dataset_module_factory")
    with pytest.warns(UserWarning, match="cannot work with datasets"):
        datasets_builder.install()


def test_import_order_does_not_matter_and_torch_is_not_loaded(coco_dir, tmp_path):
    code = """
        import sys
        from datasets import load_dataset
        before = set(sys.modules)  # datasets 4 loads torch itself
        import hfvision
        print([name for name in ("torch", "torchvision", "webdataset") if name in sys.modules.keys() - before])
        print(len(load_dataset("hfvision/coco_detection", data_dir=sys.argv[1], split="train")))
    """
    assert run_python(tmp_path, code, coco_dir).stdout.split() == ["[]", "23"]


def test_the_import_and_the_help_load_no_dependency_of_a_single_feature(tmp_path):
    code = """
        import sys
        import datasets
        before = set(sys.modules)
        from hfvision.cli import app
        app(["--help"], standalone_mode=False)
        print("loaded:", *sys.modules.keys() - before)
    """
    loaded = set(run_python(tmp_path, code).stdout.rpartition("loaded:")[2].split())
    unwanted = "braceexpand llvmlite numba pycocotools ray tensordict tifffile torch torchvision webdataset"
    assert "hfvision" in loaded and not loaded.intersection(unwanted.split())


def test_streaming_a_dataset_follows_its_selection_and_refuses_resized_images(coco_dir):
    rows = load(coco_dir, split="train").select([7, 2])
    assert [item.image_id for item in hfvision.stream(rows)] == [8, 3]
    resized = rows.map(lambda row: {"image": row["image"].resize((9, 9))})
    with pytest.raises(DataError, match="is 9x9, but its row says"):
        hfvision.stream(resized)[0]
    with pytest.raises(TypeError, match="without streaming=True"):
        hfvision.stream(load(coco_dir, split="train", streaming=True))


@pytest.mark.slow
def test_when_datasets_renames_its_private_names_only_their_features_fail(coco_dir, tmp_path):
    code = """
        import sys
        import datasets, datasets.utils.file_utils
        rows = datasets.Dataset.from_dict({"image": ["a.jpg"], "label": [0]}).cast_column("image", datasets.Image())
        rows = rows.cast_column("label", datasets.ClassLabel(names=["owl"])).to_iterable_dataset()
        del datasets.iterable_dataset._BaseExamplesIterable, datasets.load.DatasetModule
        del datasets.utils.file_utils.xopen, datasets.utils.file_utils.hash_url_to_filename
        del datasets.Features._to_yaml_list
        import hfvision
        folder = hfvision.build("coco_detection", sys.argv[1], "shards", progress=False)
        print(sum(map(len, hfvision.Loader(hfvision.stream(folder, "train").shuffle(), 4, 1))))
        for feature in (lambda: datasets.load_dataset("hfvision/coco_detection"), lambda: hfvision.map_dataset(rows)):
            try:
                feature()
            except ImportError as error:
                print(error)
    """
    count, by_name, mapping = run_python(tmp_path, code, coco_dir).stdout.splitlines()
    assert count == "23"
    assert by_name.startswith("load_dataset('hfvision/coco_detection') cannot work with datasets")
    assert mapping.startswith("map_dataset") and "_BaseExamplesIterable" in mapping and "hfvision.stream" in mapping
