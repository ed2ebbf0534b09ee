import numpy as np
import pytest
import torch
import transformers

import hfvision
from hfvision import DataWarning
from hfvision import transforms as T
from hfvision.loader.image_processors import resizing_as
from tests.support import models
from tests.support.images import texture
from tests.support.painted import CLASSES, COLORS, painted_stream


class Trainer(hfvision.TrainerMixin, transformers.Trainer):
    pass


def trainer(model, processor, stream, tmp_path, **options):
    arguments = transformers.TrainingArguments(
        tmp_path, use_cpu=True, num_train_epochs=2, per_device_train_batch_size=4, report_to="none", disable_tqdm=True
    )
    return Trainer(model, arguments, train_dataset=stream, eval_dataset=stream, processing_class=processor, **options)


class ColourDetector(torch.nn.Module):
    """Finds the painted objects by their colours, and answers as DETR does."""

    def __init__(self):
        super().__init__()
        self.weight, self.shapes = torch.nn.Parameter(torch.ones(())), []

    def forward(self, pixel_values, pixel_mask, labels):
        self.shapes.append(tuple(pixel_values.shape[2:]))
        masks = (pixel_values[:, None] == torch.tensor(COLORS)[:, :, None, None]).all(dim=2)
        corners = torch.stack([hfvision.ops.masks_to_boxes(mask) for mask in masks])
        sides = torch.stack([label["size"].flip(0).repeat(2) for label in labels])[:, None]
        boxes = hfvision.ops.box_convert((corners / sides).flatten(0, 1), "xyxy", "cxcywh").reshape(corners.shape)
        logits = torch.eye(27, 28) * (masks.any(dim=(2, 3))[..., None] * 40 - 20)
        outputs = transformers.models.detr.modeling_detr.DetrObjectDetectionOutput
        return outputs(loss=self.weight * 2, logits=logits, pred_boxes=boxes)


def test_the_trainer_reports_map_and_follows_a_schedule(tmp_path):
    stream = painted_stream(tmp_path / "out").shuffle(1)
    processor = transformers.DetrImageProcessor(do_rescale=False, do_normalize=False)
    figures = trainer(ColourDetector(), processor, stream.map(T.RandomHorizontalFlip()), tmp_path).evaluate()
    assert (figures["eval_map"], figures["eval_loss"]) == (1, 2)
    model, scheduled = ColourDetector(), stream.map(T.During(range(1), T.Resize((30, 40)), T.Resize((50, 20))))
    trainer(model, processor, scheduled, tmp_path, loader_options={"pad_multiple": 16}).train()
    assert model.shapes == [(32, 48)] * 4 + [(64, 32)] * 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "semantic", "figure"),
    [
        (models.segformer, True, "miou"),
        (models.mask2former, True, "miou"),
        (models.mask2former, False, "mask_map"),
        (models.eomt, True, "miou"),
        (models.eomt, False, "mask_map"),
        (models.detr_segmenter, False, "mask_map"),
        (models.grounding_dino, False, "map"),
    ],
)
def test_each_kind_of_model_has_a_loss_and_a_score(make, semantic, figure, tmp_path):
    stream = painted_stream(tmp_path / "out", 5, semantic).map(T.Resize((64, 64)))
    figures = trainer(*make(), stream, tmp_path).evaluate()
    assert figures["eval_loss"] > 0 and 0 <= figures[f"eval_{figure}"] < 0.5


def test_a_models_own_order_of_the_classes_is_followed(tmp_path):
    stream = painted_stream(tmp_path / "out").select_classes(CLASSES[::-1])
    model = ColourDetector()
    model.config = transformers.PreTrainedConfig(id2label=dict(enumerate(CLASSES)))
    seen = []
    model.register_forward_pre_hook(lambda model, _, given: seen.extend(given["labels"]), with_kwargs=True)
    processor = transformers.DetrImageProcessor(do_rescale=False, do_normalize=False)
    assert trainer(model, processor, stream, tmp_path).evaluate()["eval_map"] == 1
    assert [CLASSES[label] for label in seen[1]["class_labels"]] == stream.info(1)["classes"]


@pytest.mark.slow
def test_a_model_of_depth_learns(tmp_path):
    depth = np.full((32, 32), 3, np.float32)
    depth[:4] = 0
    items = [hfvision.ImageWithLabel(texture(32, 32, n), None, rasters={"depth": depth}) for n in range(16)]
    stream = hfvision.stream(hfvision.write(items, tmp_path / "out", progress=False))
    training = trainer(*models.dpt(), stream, tmp_path)
    before = training.evaluate()["eval_loss"]
    training.train()
    assert 0 < training.evaluate()["eval_loss"] < before


@pytest.mark.parametrize(
    ("name", "transform"),
    [
        ("DetrImageProcessor", T.Resize(50, max_size=100)),
        ("DetrImageProcessor", T.Resize((30, 70))),
        ("RTDetrImageProcessor", T.Letterbox((64, 96), position="top_left")),
        ("SegformerImageProcessor", T.Resize((32, 64))),
        ("CLIPImageProcessor", T.Compose([T.Resize(48), T.CenterCrop(40)])),
    ],
    ids=str,
)
def test_the_saved_processor_resizes_as_the_stream(name, transform, tmp_path):
    stream = painted_stream(tmp_path / "out", 5)
    trainer(ColourDetector(), getattr(transformers, name)(), stream.map(transform), tmp_path).save_model(
        tmp_path / "saved"
    )
    saved = getattr(transformers, name).from_pretrained(tmp_path / "saved", do_normalize=False, do_rescale=False)
    theirs = saved(stream[0].image, return_tensors="np")["pixel_values"][0].transpose(1, 2, 0)
    ours = transform(stream[0]).image
    assert theirs.shape == ours.shape and np.median(np.abs(theirs - ours.astype(int))[:20, :20]) <= 1


def test_the_saved_processor_has_no_limit_that_the_stream_lacks(tmp_path):
    stream = painted_stream(tmp_path / "out", 5).map(T.Resize(50))
    processor = resizing_as(transformers.DetrImageProcessor(), stream)
    assert processor(np.zeros((20, 200, 3), np.uint8), return_tensors="np")["pixel_values"].shape[2:] == (50, 500)


def test_mask_labels_are_those_of_the_processor(tmp_path):
    item = T.Letterbox(64)(painted_stream(tmp_path / "out", 1, semantic=True)[0])
    processor = transformers.Mask2FormerImageProcessor(do_resize=False, ignore_index=255)
    expected = processor([item.image], [item.target.semantic], return_tensors="pt")
    torch.testing.assert_close(hfvision.collate([item]).to_transformers(processor), dict(expected))
    assert np.isin(255, item.target.semantic)
    with pytest.warns(DataWarning, match="do_reduce_labels"):
        hfvision.collate([item]).to_transformers(transformers.SegformerImageProcessor(do_reduce_labels=True))
