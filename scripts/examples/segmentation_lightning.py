"""Train semantic segmentation with Lightning.

python scripts/examples/segmentation_lightning.py shards/voc --out runs/voc
"""

import argparse

import lightning
import torch
from torch import nn
from torch.nn import functional as F
from torchvision.ops import Conv2dNormActivation

import hfvision
from hfvision import transforms as T

NORMALIZE = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Segmenter(lightning.LightningModule):
    def __init__(self, classes: int, ignore_index: int) -> None:
        super().__init__()
        self.ignore_index = ignore_index
        # Small enough for a CPU. Put your own model here.
        layers = (Conv2dNormActivation(a, b, stride=2) for a, b in ((3, 16), (16, 32)))
        self.model = nn.Sequential(*layers, nn.Conv2d(32, classes, 1))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return F.interpolate(self.model(images), images.shape[-2:], mode="bilinear")

    def training_step(self, batch: hfvision.Batch) -> torch.Tensor:
        return F.cross_entropy(self(batch.images), batch.semantic.long(), ignore_index=self.ignore_index)

    def on_validation_epoch_start(self) -> None:
        self.counts = torch.zeros(2, dtype=torch.int64, device=self.device)

    def validation_step(self, batch: hfvision.Batch) -> None:
        # Samples that only keep the ranks in step do not count.
        counted = (batch.semantic != self.ignore_index) & batch.valid[:, None, None]
        right = self(batch.images).argmax(dim=1) == batch.semantic
        self.counts += torch.stack((right[counted].sum(), counted.sum()))

    def on_validation_epoch_end(self) -> None:
        right, counted = self.trainer.strategy.reduce(self.counts, reduce_op="sum")
        self.log("pixel_accuracy", right / counted, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


def main(argv: list[str] | None = None) -> float:
    """Returns the share of validation pixels that are right."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards", help="a shard folder with semantic masks, and the splits train and validation")
    parser.add_argument("--out", required=True, help="a folder for checkpoints")
    parser.add_argument("--resume", help="a checkpoint")
    parser.add_argument("--size", type=int, default=256)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--num-workers", type=int, default=2)
    args = parser.parse_args(argv)
    torch.manual_seed(0)

    augment = T.Compose([T.RandomResizedCrop(args.size, scale=(0.5, 1.0)), T.RandomHorizontalFlip()])
    train = hfvision.stream(args.shards, split="train").shuffle(seed=0).map(augment)
    validation = hfvision.stream(args.shards, split="validation").map(T.Resize((args.size, args.size)))
    loaders = [
        hfvision.Loader(stream, args.batch_size, args.num_workers, normalize=NORMALIZE)
        for stream in (train, validation)
    ]
    trainer = lightning.Trainer(max_epochs=args.epochs, default_root_dir=args.out, logger=False)
    trainer.fit(Segmenter(len(train.metainfo.classes), train.metainfo.ignore_index), *loaders, ckpt_path=args.resume)
    return trainer.callback_metrics["pixel_accuracy"].item()


if __name__ == "__main__":
    main()
