from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

import hfvision
from hfvision import transforms as T
from tests.support.images import blocks, texture
from tests.support.models import grounding_processor


@pytest.fixture
def items(shard_dir):
    return list(hfvision.stream(shard_dir, "train"))[2:5]


def by_processor(processor, item):
    """One image alone, since with padding a processor makes the boxes shares of the padded size."""
    target = item.target
    objects = [
        {"bbox": [x, y, right - x, bottom - y], "category_id": label, "area": area, "iscrowd": crowd}
        for (x, y, right, bottom), label, area, crowd in zip(
            *(field.tolist() for field in (target.boxes, target.labels, target.area, target.iscrowd)), strict=True
        )
    ]
    annotations = {"image_id": item.image_id, "annotations": objects}
    return processor(images=item.image, annotations=annotations, do_resize=False, return_tensors="pt")


@pytest.mark.parametrize("name", ["DetrImageProcessor", "RTDetrImageProcessor"])
def test_detection_inputs_are_those_of_the_processor(items, name):
    processor = getattr(transformers, name)()
    items = items if processor.do_pad else [T.Resize((30, 50))(item) for item in items]
    inputs = hfvision.collate(items).to_transformers(processor)
    whole = processor(images=[item.image for item in items], do_resize=False, return_tensors="pt")
    assert type(inputs) is dict and inputs.keys() == {*whole, "labels"}
    for key, value in whole.items():
        torch.testing.assert_close(inputs[key], value, atol=1e-5, rtol=0)
    assert any(item.target.iscrowd.any() for item in items)
    for item, labels in zip(items, inputs["labels"], strict=True):
        (expected,) = by_processor(processor, item)["labels"]
        for key in ("class_labels", "boxes", "area", "iscrowd", "image_id"):
            torch.testing.assert_close(labels[key], expected[key])
        assert len(labels["masks"]) == len(labels["boxes"])


def test_labels_and_masks():
    pixels, mask = texture(24, 40), blocks([0, 255, 3])
    labelled = hfvision.collate([hfvision.ImageWithLabel(pixels, label) for label in (2, None)])
    assert labelled.to_transformers(transformers.ViTImageProcessor())["labels"].tolist() == [2, -100]
    processor = transformers.SegformerImageProcessor(do_resize=False)
    inputs = hfvision.collate([hfvision.ImageWithMasks(pixels, hfvision.MaskTarget(mask))]).to_transformers(processor)
    torch.testing.assert_close(inputs, dict(processor(pixels, mask.astype(np.int64), return_tensors="pt")))


@pytest.mark.parametrize(
    ("name", "message"), [("RTDetrImageProcessor", "several sizes"), ("SamImageProcessor", "needs prompts")]
)
def test_what_a_model_would_misread_is_refused(items, name, message):
    with pytest.raises(ValueError, match=message):
        hfvision.collate(items).to_transformers(getattr(transformers, name)())


@pytest.mark.parametrize(
    "make",
    [
        lambda: transformers.MobileViTImageProcessor(),
        lambda: transformers.VivitImageProcessor(),
        lambda: transformers.EfficientNetImageProcessor(),
        lambda: transformers.PerceiverImageProcessor(),
        lambda: transformers.TimmWrapperImageProcessor({"mean": (0.1, 0.4, 0.6), "std": (0.2, 0.5, 0.3)}),
    ],
)
def test_pixels_get_the_values_of_any_processor(make):
    processor, pixels = make(), np.full((24, 40, 3), (250, 90, 7), np.uint8)
    ours = hfvision.collate([hfvision.ImageWithLabel(pixels, 0)]).to_transformers(processor)["pixel_values"]
    theirs = processor(pixels, return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(ours[0, :, 9, 9], theirs[..., 99, 99].flatten(), atol=1e-4, rtol=0)


def test_a_processor_that_cuts_patches_is_refused_by_name():
    batch = hfvision.collate([hfvision.ImageWithLabel(texture(24, 40), 0)])
    with pytest.raises(ValueError, match="Siglip2ImageProcessor cuts"):
        batch.to_transformers(transformers.Siglip2ImageProcessor())


def test_a_model_of_depth_gets_the_depth():
    depth = np.arange(24 * 40, dtype=np.float32).reshape(24, 40)
    item = T.RandomHorizontalFlip(1)(hfvision.ImageWithLabel(texture(24, 40), None, rasters={"depth": depth}))
    labels = hfvision.collate([item]).to_transformers(transformers.DPTImageProcessor())["labels"]
    assert np.array_equal(labels[0], depth[:, ::-1])


def test_grounding_dinos_texts_follow_their_boxes():
    def item(texts):
        boxes = [[1, 2, 9, 9], [25, 4, 38, 20], [22, 1, 30, 6]]
        target = hfvision.BoxTarget(boxes, [0] * 3, (24, 40), extras={"text": np.array(texts)})
        return T.functional.crop(hfvision.ImageWithBoxes(texture(24, 40), target), 0, 20, 24, 20)

    processor = grounding_processor()
    batch = hfvision.collate([item(["colour 1", "Colour 2.", "colour 3"]), item(["colour 4", "colour 5", "colour 2"])])
    with pytest.warns(hfvision.DataWarning, match="orig_size"):
        inputs = batch.to_transformers(processor)
    phrases = [processor.tokenizer.decode(ids, skip_special_tokens=True).split(".") for ids in inputs["input_ids"]]
    named = [
        [own[n].strip() for n in labels["class_labels"]] for own, labels in zip(phrases, inputs["labels"], strict=True)
    ]
    assert named == [["colour 2", "colour 3"], ["colour 5", "colour 2"]]
    with pytest.raises(ValueError, match="GroundingDinoImageProcessor needs texts"):
        batch.to_transformers(processor.image_processor)


def perfect_boxes(batch, processor, sizes):
    """What the processor makes of a model's output that equals the labels, for one image."""
    (labels,) = batch.to_transformers(processor)["labels"]
    logits = torch.nn.functional.one_hot(labels["class_labels"], 4) * 20.0
    output = SimpleNamespace(logits=logits[None], pred_boxes=labels["boxes"][None])
    return processor.post_process_object_detection(output, 0.5, [labels[sizes].tolist()])


@pytest.mark.parametrize("transform", [T.Letterbox(64), T.PadToSize(100), T.CenterCrop(28)], ids=str)
def test_a_canvas_for_which_orig_size_misleads_is_told_and_the_remedy_holds(transform):
    item = hfvision.ImageWithBoxes(texture(30, 70), hfvision.BoxTarget([[25, 4, 40, 20]], [1], (30, 70)))
    processor = transformers.DetrImageProcessor()
    (found,) = perfect_boxes(hfvision.collate([T.Resize((45, 50))(item)]), processor, "orig_size")
    np.testing.assert_allclose(found["boxes"], item.target.boxes, atol=1e-3)
    batch = hfvision.collate([transform(item)])
    with pytest.warns(hfvision.DataWarning, match="orig_size gives wrong boxes"):
        (found,) = batch.to_original(perfect_boxes(batch, processor, "size"))
    np.testing.assert_allclose(found["boxes"], item.target.boxes, atol=1e-3)


def test_crowds_reach_torchvision_only_by_choice(items):
    batch = hfvision.collate(items)
    assert any(item.target.iscrowd.any() for item in items)
    for options in ({}, {"crowds": True}):
        for item, target in zip(items, batch.to_torchvision(**options)[1], strict=True):
            kept = item.target if options else item.target[item.target.iscrowd == 0]
            assert target["boxes"].tolist() == kept.boxes.tolist() and len(target["masks"]) == len(kept)
