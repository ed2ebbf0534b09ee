import numpy as np
import pytest
import torch
import transformers

import hfvision
from hfvision import DataWarning
from hfvision import transforms as T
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


def segformer():
    sizes = {"depths": [1] * 4, "hidden_sizes": [8] * 4, "num_attention_heads": [1] * 4, "decoder_hidden_size": 8}
    config = transformers.SegformerConfig(num_labels=len(CLASSES), **sizes)
    return transformers.SegformerForSemanticSegmentation(config), transformers.SegformerImageProcessor()


def mask2former():
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_features=[f"stage{n}" for n in range(1, 5)]
    )
    sizes = dict.fromkeys(
        ("feature_size", "mask_feature_size", "hidden_dim", "encoder_feedforward_dim", "dim_feedforward"), 32
    )
    counts = {"encoder_layers": 1, "decoder_layers": 2, "num_queries": 5, "train_num_points": 64}
    config = transformers.Mask2FormerConfig(backbone_config=backbone, num_labels=len(CLASSES), **sizes, **counts)
    return transformers.Mask2FormerForUniversalSegmentation(config), transformers.Mask2FormerImageProcessor()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "semantic", "figure"),
    [(segformer, True, "miou"), (mask2former, True, "miou"), (mask2former, False, "mask_map")],
)
def test_models_of_masks_have_a_loss_and_a_score(make, semantic, figure, tmp_path):
    figures = trainer(*make(), painted_stream(tmp_path / "out", 5, semantic), tmp_path).evaluate()
    assert figures["eval_loss"] > 0 and 0 <= figures[f"eval_{figure}"] < 0.5


def test_mask_labels_are_those_of_the_processor(tmp_path):
    item = T.Letterbox(64)(painted_stream(tmp_path / "out", 1, semantic=True)[0])
    processor = transformers.Mask2FormerImageProcessor(do_resize=False, ignore_index=255)
    expected = processor([item.image], [item.target.semantic], return_tensors="pt")
    torch.testing.assert_close(hfvision.collate([item]).to_transformers(processor), dict(expected))
    assert np.isin(255, item.target.semantic)
    with pytest.warns(DataWarning, match="do_reduce_labels"):
        hfvision.collate([item]).to_transformers(transformers.SegformerImageProcessor(do_reduce_labels=True))
