"""Train torchvision's Mask R-CNN in a plain loop.

python scripts/examples/mask_rcnn.py shards/coco
"""

import argparse
from statistics import mean

import torch
from torch import nn
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import Conv2dNormActivation

import hfvision
from hfvision import transforms as T


def main(argv: list[str] | None = None) -> list[dict[str, float]]:
    """Returns the mean losses of each epoch."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards", help="a shard folder with instance masks")
    parser.add_argument("--size", type=int, default=256)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--num-workers", type=int, default=2)
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"

    # torchvision would train on a crowd as on one object.
    stream = hfvision.stream(args.shards, split="train", target_transform=lambda target: target[target.iscrowd == 0])
    augment = T.Compose([T.Letterbox(args.size), T.RandomHorizontalFlip()])
    loader = hfvision.Loader(stream.shuffle(seed=0).map(augment), args.batch_size, args.num_workers, device=device)
    model = small_mask_rcnn(len(stream.metainfo.classes) + 1, args.size).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)

    history = []
    for epoch in range(args.epochs):
        steps = []
        for batch in loader:
            losses = model(*batch.to_torchvision())
            optimizer.zero_grad()
            sum(losses.values()).backward()
            optimizer.step()
            steps.append({name: loss.item() for name, loss in losses.items()})
        history.append({name: mean(step[name] for step in steps) for name in steps[0]})
        print(f"epoch {epoch}:", ", ".join(f"{name} {loss:.3f}" for name, loss in history[-1].items()))
    return history


def small_mask_rcnn(classes: int, size: int) -> nn.Module:
    """Small enough for a CPU. `maskrcnn_resnet50_fpn(num_classes=classes)` fits here too."""
    backbone = nn.Sequential(*(Conv2dNormActivation(a, b, stride=2) for a, b in ((3, 16), (16, 32), (32, 32))))
    backbone.out_channels = 32
    return MaskRCNN(
        backbone,
        min_size=size,
        rpn_anchor_generator=AnchorGenerator(((size // 8, size // 4, size // 2),), ((1.0,),)),
        box_head=TwoMLPHead(32 * 7 * 7, 64),
        box_predictor=FastRCNNPredictor(64, classes),
        box_batch_size_per_image=32,
        mask_head=MaskRCNNHeads(32, (16,), 1),
        mask_predictor=MaskRCNNPredictor(16, 16, classes),
    )


if __name__ == "__main__":
    main()
