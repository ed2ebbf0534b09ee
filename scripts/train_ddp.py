"""Train a small detector on tiles with DDP. Run it again after a crash, with any number of ranks, and it goes on.

torchrun --nproc-per-node 2 scripts/train_ddp.py shards/coco --checkpoint run.pt
"""

import argparse
import json
import os
import zlib
from pathlib import Path

import torch
from torch import distributed, nn
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import Conv2dNormActivation

import hfvision
from hfvision import transforms as T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards", help="a shard folder with boxes, or its URL")
    parser.add_argument("--checkpoint", type=Path, required=True)
    parser.add_argument("--tile", type=int, default=256)
    parser.add_argument("--global-batch-size", type=int, default=16)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--save-every", type=int, default=100, help="steps")
    parser.add_argument("--num-workers", type=int, default=2)
    parser.add_argument("--record", type=Path, help="a file that gets each step's samples, as lines of JSON")
    arguments = parser.parse_args()

    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    batch_size, rest = divmod(arguments.global_batch_size, distributed.get_world_size())
    if rest:
        parser.error("--global-batch-size must be a multiple of the number of ranks")

    augment = T.Compose([T.RandomHorizontalFlip(), T.ColorJitter(0.3, 0.3, 0.3)])
    stream = hfvision.stream(arguments.shards, split="train").tile(arguments.tile, pad=True).shuffle(seed=0)
    loader = hfvision.Loader(stream.map(augment), batch_size, arguments.num_workers, device=device, drop_last=True)

    model = detector(len(stream.metainfo.classes), arguments.tile).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if arguments.checkpoint.exists():
        for name, state in torch.load(arguments.checkpoint, map_location=device).items():
            parts[name].load_state_dict(state)
    parallel = nn.parallel.DistributedDataParallel(model)

    while (epoch := loader.epoch) < arguments.epochs:
        for step, batch in enumerate(loader, loader.state_dict()["step"]):
            loss = sum(parallel(*batch.to_torchvision()).values())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if arguments.record:
                note(arguments.record, epoch, step, batch)
            if distributed.get_rank() == 0 and ((step + 1) % arguments.save_every == 0 or loader.epoch > epoch):
                unfinished = arguments.checkpoint.with_suffix(".part")
                torch.save({name: part.state_dict() for name, part in parts.items()}, unfinished)
                unfinished.replace(arguments.checkpoint)
                print(f"epoch {epoch} step {step}: loss {loss:.3f}, waiting {loader.stats['wait_share']:.0%}")
    distributed.destroy_process_group()


def detector(classes: int, size: int) -> nn.Module:
    """Small enough for a CPU. Put your own model here."""
    torch.manual_seed(0)
    backbone = nn.Sequential(*(Conv2dNormActivation(a, b, stride=2) for a, b in ((3, 16), (16, 32), (32, 64))))
    backbone.out_channels = 64
    return FCOS(backbone, classes + 1, min_size=size, anchor_generator=AnchorGenerator(((8,),), ((1.0,),)))


def note(log: Path, epoch: int, step: int, batch: hfvision.Batch) -> None:
    pixels = {
        key: zlib.crc32(image.cpu().numpy().tobytes()) for key, image in zip(batch.keys, batch.images, strict=True)
    }
    with log.open("a") as file:
        file.write(json.dumps({"epoch": epoch, "step": step, "samples": pixels}) + "\n")


if __name__ == "__main__":
    main()
