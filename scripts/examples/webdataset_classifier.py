"""Train a classifier from a stock WebDataset pipeline and a stock DataLoader.

python scripts/examples/webdataset_classifier.py shards/cifar10
"""

import argparse
from pathlib import Path

import torch
import webdataset
from torch import nn
from torch.utils.data import DataLoader
from torchvision.ops import Conv2dNormActivation

import hfvision
from hfvision import transforms as T


def main(argv: list[str] | None = None) -> float:
    """Returns the training accuracy of the last epoch."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards", type=Path, help="a folder of tar shards with labels")
    parser.add_argument("--size", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--num-workers", type=int, default=2, help="at most one for each shard is used")
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"

    urls = sorted(map(str, args.shards.glob("train-*.tar")))
    if not urls:
        parser.error(f"{args.shards} has no train-*.tar. Build it with --format tar.")
    augment = T.Compose([T.RandomResizedCrop(args.size, scale=(0.5, 1.0)), T.RandomHorizontalFlip()])
    # Shuffled before the stage, while the samples are still small.
    items = webdataset.WebDataset(urls, shardshuffle=100).shuffle(1000).compose(hfvision.webdataset_stage(augment))
    workers = min(args.num_workers, len(urls))
    loader = DataLoader(items, args.batch_size, num_workers=workers, collate_fn=hfvision.collate)

    classes = hfvision.stream(args.shards, split="train").metainfo.classes
    layers = (Conv2dNormActivation(a, b, stride=2) for a, b in ((3, 16), (16, 32), (32, 64)))
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, len(classes))).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    for epoch in range(args.epochs):
        right = seen = 0
        for batch in loader:
            batch = batch.to(device)
            logits = model(batch.images / 255)
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits, batch.labels).backward()
            optimizer.step()
            right += (logits.argmax(dim=1) == batch.labels).sum().item()
            seen += len(batch)
        print(f"epoch {epoch}: accuracy {right / seen:.3f}")
    return right / seen


if __name__ == "__main__":
    main()
