"""The files and names for the examples of streams, the Loader and training."""

from pathlib import Path

import datasets
import PIL.Image

from tests.docs.given import given, shards
from tests.support.images import photo, texture


def coco_shards():
    shards("coco_detection", "coco", "coco")


STREAM_METHODS = ("filter", "hold_out", "sample", "with_targets", "tile", "objects", "views", "bags", "map")
OTHER_NAMES = ("stream", "Stream", "concat", "mix", "collate", "Loader", "Loader.state_dict", "Batch.to_torchvision")
for name in (*OTHER_NAMES, *(f"Stream.{method}" for method in STREAM_METHODS)):
    given(f"hfvision.{name}")(coco_shards)
given("guides/slow-loader.md")(coco_shards)


@given("guides/sampling.md")
def _():
    coco_shards()
    shards("coco_detection", "coco", "other")


@given("guides/distributed.md")
def _(monkeypatch):
    """The script runs here as the only rank of its job."""
    for number in range(16):
        photo(Path(f"photos/train/{('cat', 'dog')[number % 2]}/{number}.jpg"), number)
    shards("image_folder", "photos", "photos")
    for number, name in enumerate(("cat", "dog"), start=16):
        photo(Path(f"new_photos/{name}/{number}.jpg"), number)
    ranks = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    for variable, value in (
        ranks | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "GLOO_SOCKET_IFNAME": "lo"}
    ).items():
        monkeypatch.setenv(variable, value)
    return {"__name__": "__main__"}


@given("guides/datasets-and-webdataset.md")
def _():
    row = {"image": PIL.Image.fromarray(texture(30, 50)), "objects": {"bbox": [[2, 2, 9, 8]], "category": [0]}}
    datasets.Dataset.from_list([row]).to_parquet("data/0.parquet")


@given("guides/training.md")
def _():
    """A tiny DETR in a local folder stands in for the model of that name."""
    import transformers

    photo(Path("street.jpg"), 0)
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16, 32, 32, 32], depths=[1] * 4, layer_type="basic"
    )
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.DetrConfig(backbone_config=backbone, d_model=32, num_queries=6, **halves)
    for part in (transformers.DetrForObjectDetection(config), transformers.DetrImageProcessor()):
        part.save_pretrained("facebook/detr-resnet-50")
