"""Fine-tune DETR with transformers.Trainer.

python scripts/examples/detr_trainer.py shards/coco --out runs/detr
"""

import argparse

import transformers

import hfvision
from hfvision import transforms as T


class Trainer(hfvision.TrainerMixin, transformers.Trainer):
    pass


def main(argv: list[str] | None = None) -> list[float]:
    """Returns the mean loss of each epoch."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards", help="a shard folder with boxes")
    parser.add_argument("--out", required=True, help="a folder for checkpoints and the model")
    parser.add_argument("--model", default="facebook/detr-resnet-50")
    parser.add_argument("--resume", help="a checkpoint's folder")
    parser.add_argument("--size", type=int, default=640, help="of the long edge")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--num-workers", type=int, default=2)
    args = parser.parse_args(argv)
    transformers.set_seed(0)

    # The stream resizes. The processor only tells how to normalise.
    augment = T.Compose([T.Resize(None, max_size=args.size), T.RandomHorizontalFlip()])
    stream = hfvision.stream(args.shards, split="train").shuffle(seed=0).map(augment)
    model = transformers.AutoModelForObjectDetection.from_pretrained(
        args.model, id2label=dict(enumerate(stream.metainfo.classes)), ignore_mismatched_sizes=True
    )
    settings = transformers.TrainingArguments(
        args.out,
        num_train_epochs=args.epochs,
        per_device_train_batch_size=args.batch_size,
        learning_rate=args.lr,
        dataloader_num_workers=args.num_workers,
        logging_strategy="epoch",
        save_total_limit=1,
        report_to="none",
    )
    processor = transformers.AutoImageProcessor.from_pretrained(args.model)
    trainer = Trainer(model, settings, train_dataset=stream, processing_class=processor)
    trainer.train(args.resume)
    trainer.save_model()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    main()
