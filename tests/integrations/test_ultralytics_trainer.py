import numpy as np
import pytest
import torch

import hfvision
from hfvision import transforms as T
from tests.support.gpu import DEVICE
from tests.support.painted import CLASSES, painted_stream

pytestmark = pytest.mark.slow

HEADS = {
    "detect": ["Detect", ["nc"]],
    "segment": ["Segment", ["nc", 4, 8]],
    "pose": ["Pose", ["nc", "kpt_shape"]],
    "obb": ["OBB", ["nc", 1]],
}


@pytest.fixture
def yolo(tmp_path, monkeypatch):
    """Make tiny models, and keep Ultralytics off the network and out of the home folder."""
    monkeypatch.setenv("YOLO_OFFLINE", "1")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    import ultralytics
    import yaml

    monkeypatch.setattr("ultralytics.data.utils.check_font", lambda font: None)
    monkeypatch.setattr("ultralytics.utils.plotting.check_font", lambda font: None)
    threads = torch.get_num_threads()

    def make(task):
        layers = {"backbone": [[-1, 1, "Conv", [8, 3, 2]]] * 5, "head": [[[2, 3, 4], 1, *HEADS[task]]]}
        (path := tmp_path / f"tiny-{task}.yaml").write_text(yaml.safe_dump({"nc": 2, "kpt_shape": [2, 3], **layers}))
        return ultralytics.YOLO(path, task)

    yield make
    torch.set_num_threads(threads)
    torch.use_deterministic_algorithms(False)


def options(tmp_path, **others):
    return {
        "imgsz": 64,
        "batch": 4,
        "epochs": 1,
        "project": tmp_path / "runs",
        "device": DEVICE,
        "amp": False,  # on a GPU, Ultralytics would download a model to check it
        "plots": False,
    } | others


def rotated(stream, tmp_path):
    return hfvision.stream(
        hfvision.write(stream.map(T.RandomRotation(30, rotated_boxes=True)), tmp_path / "turned", progress=False)
    )


@pytest.mark.filterwarnings("ignore:.*reaches outside the image")
@pytest.mark.parametrize("task", HEADS)
def test_each_task_trains_on_tiles_and_its_model_predicts_tiled(yolo, task, tmp_path):
    stream = painted_stream(tmp_path / "out", 4)
    stream = rotated(stream, tmp_path) if task == "obb" else stream
    model = yolo(task)
    validation = stream.select_classes(CLASSES[:4][::-1])
    results = hfvision.train_ultralytics(
        model, stream.tile(64), validation, **options(tmp_path, plots=task == "detect")
    )
    assert list(results.names.values()) == list(CLASSES)
    counts = np.bincount(np.concatenate([item.target.labels for item in stream]), minlength=27)
    assert results.nt_per_class.tolist() == [*counts[:4], *[0] * 23]
    assert (results.save_dir / "train_batch0.jpg").exists() == (task == "detect")
    image = np.random.default_rng(0).integers(0, 255, (64, 96, 3), np.uint8)
    found = hfvision.predict_tiled(model, image, (64, 96), min_score=1e-6)
    (direct,) = model.predict(image[..., ::-1], imgsz=(64, 96), conf=1e-6, max_det=3000, verbose=False)
    assert len(found) > 0 and found.scores[0] == pytest.approx(float((direct.obb or direct.boxes).conf[0]), rel=1e-4)
    assert (found.shapes is not None, found.keypoints is not None) == (task == "segment", task == "pose")
    if task == "obb":
        inside = hfvision.ops.box_iou(found.to_upright().boxes, direct.obb.xyxy.numpy().clip(0, (96, 64) * 2))
        assert np.median(inside.max(axis=1)) > 0.7


def test_a_resumed_run_gets_the_batches_of_an_unbroken_one_and_mosaics_close(yolo, tmp_path):
    stream = painted_stream(tmp_path / "out", 4)

    def train(model, stop_at=None, **others):
        seen = []

        def watch(trainer):
            if trainer.epoch == stop_at:
                raise KeyboardInterrupt
            trainer.preprocess_batch = lambda batch: (
                seen.append(dict(batch)) or type(trainer).preprocess_batch(trainer, batch)
            )

        model.add_callback("on_train_epoch_start", watch)
        hfvision.train_ultralytics(model, stream, stream, **others)
        return seen

    settings = options(tmp_path, epochs=3, close_mosaic=1, scale=0, translate=0)
    whole = train(yolo("detect"), **settings)
    objects = sum(len(item.target) for item in stream)
    assert [len(batch["cls"]) == objects for batch in whole] == [False, False, True]
    with pytest.raises(KeyboardInterrupt):
        train(broken := yolo("detect"), 1, **settings)
    resumed = train(type(broken)(broken.trainer.last), resume=True)
    assert len(resumed) == 2 and all(torch.equal(a["img"], b["img"]) for a, b in zip(whole[1:], resumed, strict=True))


def test_what_would_be_ignored_or_misread_is_refused(yolo, tmp_path):
    stream = painted_stream(tmp_path / "out", 4)
    with pytest.raises(ValueError, match=r"perspective=0\.001"):
        hfvision.train_ultralytics(yolo("detect"), stream, stream, **options(tmp_path, perspective=0.001))
    with pytest.raises(ValueError, match="needs streams for rotated_detection"):
        hfvision.train_ultralytics(yolo("obb"), stream, stream)
    with pytest.raises(ValueError, match="Only the validation stream has"):
        hfvision.train_ultralytics(yolo("detect"), stream.select_classes(CLASSES[:2]), stream)


@pytest.mark.parametrize("task", ["detect", "segment"])
def test_the_trained_model_validates_on_its_streams_and_a_loaded_one_names_the_remedy(yolo, task, tmp_path):
    stream = painted_stream(tmp_path / "out", 4)
    validation = stream.select([1, 3])
    model = yolo(task)
    trained = hfvision.train_ultralytics(model, stream, validation, **options(tmp_path))
    quiet = {"project": tmp_path / "runs", "plots": False}
    again = model.val(**quiet)
    assert again.nt_per_class.tolist() == trained.nt_per_class.tolist()
    assert again.results_dict == pytest.approx(trained.results_dict)
    assert model.val(split="train", imgsz=70, **quiet).nt_per_class.sum() == sum(len(item.target) for item in stream)
    with pytest.raises(ValueError, match="select_classes"):
        model.val(classes=[0], **quiet)
    with pytest.raises(FileNotFoundError, match=r"give data=.*hfvision\.export"):
        type(model)(model.trainer.best).val(**quiet)
    if task == "detect":
        with pytest.warns(hfvision.DataWarning, match="YOLO export"):
            hfvision.export(stream.select([0]), tmp_path / "files", format="yolo", split="val")
        from_files = model.val(data=tmp_path / "files" / "data.yaml", **quiet)
        assert from_files.nt_per_class.sum() == len(stream[0].target)
