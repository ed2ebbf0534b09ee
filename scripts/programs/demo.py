"""Build shards, stream them through workers into a few steps of a small detector, and draw a batch."""

import argparse
import sys
from itertools import islice
from pathlib import Path

import PIL.Image
import torch
from shapes import write_dataset
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

import hfvision
from hfvision import transforms as T

SIZE = 256
BATCH_SIZE = 4


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/demo", description=__doc__)
    parser.add_argument("--data-dir", type=Path, help="a COCO-format folder (default: generated shapes)")
    parser.add_argument("--split", default="train")
    parser.add_argument("--out", type=Path, default=Path("shards/demo"), help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=10)
    arguments = parser.parse_args()

    data_dir = arguments.data_dir
    if data_dir is None:
        data_dir = arguments.out / "source"
        write_dataset(data_dir, {"train": 64, "valid": 8})
    shards = hfvision.build("coco_detection", data_dir=data_dir, out=arguments.out / "shards")

    augment = T.Compose(
        [
            T.RandomResizedCrop(SIZE, scale=(0.5, 1)),
            T.RandomHorizontalFlip(),
            T.RandomAffine(10),
            T.ColorJitter(0.3, 0.3, 0.3),
        ]
    )
    stream = hfvision.stream(shards, split=arguments.split).shuffle(seed=0).repeat(max(arguments.steps, 1) * BATCH_SIZE)
    loader = hfvision.Loader(stream.map(augment), batch_size=BATCH_SIZE, num_workers=2)

    picture = arguments.out / "batch.png"
    PIL.Image.fromarray(hfvision.draw_grid(next(iter(loader)), metainfo=stream.metainfo)).save(picture)
    train(loader, len(stream.metainfo.classes), arguments.steps)
    print(f"The shards are in {shards}, and a picture of the first batch is {picture}")


def train(loader: hfvision.Loader, classes: int, steps: int) -> None:
    torch.manual_seed(0)
    backbone = resnet_fpn_backbone(
        backbone_name="resnet18", weights=None, norm_layer=torch.nn.BatchNorm2d, trainable_layers=5
    )
    model = FasterRCNN(backbone, classes + 1, min_size=SIZE, rpn_post_nms_top_n_train=100, box_batch_size_per_image=32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4)
    for step, batch in enumerate(islice(loader, steps), 1):
        loss = sum(model(*batch.to_torchvision()).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    try:
        main()
    except hfvision.DataError as error:
        sys.exit(f"Error: {error}")
