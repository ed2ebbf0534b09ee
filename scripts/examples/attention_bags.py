"""Train torchmil's attention model to tell whether a bag of images holds one of a given class.

python scripts/examples/attention_bags.py shards/mnist --positive 9
"""

import argparse

import torch
from torch import nn
from torchmil.models import ABMIL

import hfvision
from hfvision import transforms as T

SIZE = 28
CENTRED = [0.5], [0.5]


def main(argv: list[str] | None = None) -> float:
    """Returns the accuracy on bags of images that were not trained on."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards", help="a shard folder with labels, and the splits train and test")
    parser.add_argument("--positive", required=True, help="the name of the class to find")
    parser.add_argument("--bags", type=int, default=1000, help="for each split")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--num-workers", type=int, default=2)
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"

    def bags(split: str) -> hfvision.Stream:
        images = hfvision.stream(args.shards, split=split).map(T.Resize((SIZE, SIZE)))
        return hfvision.toy_bags(images, [args.positive], args.bags, bag_size=(4, 10))

    train, test = bags("train").shuffle(seed=0), bags("test")
    shape = train[0]["X"].shape
    encoder = nn.Sequential(nn.Flatten(start_dim=2), nn.Linear(shape[1:].numel(), 64), nn.ReLU())
    model = ABMIL(in_shape=tuple(shape), att_dim=32, feat_ext=encoder).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    loader = hfvision.Loader(train, args.batch_size, args.num_workers, device=device, normalize=CENTRED)
    for _ in range(args.epochs):
        for batch in loader:
            logits = model(batch["X"], batch["mask"])  # the mask keeps attention off the padding
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(logits, batch["Y"].float()).backward()
            optimizer.step()

    model.eval()
    right = 0
    with torch.no_grad():
        for batch in hfvision.Loader(test, args.batch_size, args.num_workers, device=device, normalize=CENTRED):
            right += ((model(batch["X"], batch["mask"]) > 0) == batch["Y"]).sum().item()
    print(f"test accuracy {right / len(test):.3f}")
    return right / len(test)


if __name__ == "__main__":
    main()
