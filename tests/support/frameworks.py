"""Run by torchrun: trains a trivial model under each framework, unbroken and then from each checkpoint.

Each rank writes what its model was fed in each run, as JSON.
"""

import json
import os
import sys
import zlib
from collections import defaultdict
from pathlib import Path

import lightning
import torch
import transformers
from accelerate import Accelerator
from lightning.pytorch.callbacks import ModelCheckpoint

import hfvision
from tests.support.batches import AUGMENT

EPOCHS, BATCH_SIZE = 3, 2
PROCESSOR = transformers.ViTImageProcessor()


class Recorder(torch.nn.Module):
    def __init__(self, seen):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), seen

    def forward(self, pixel_values, labels):
        checksums = [zlib.crc32(image.numpy().tobytes()) for image in pixel_values]
        self.seen.append(list(zip(labels.tolist(), checksums, strict=True)))
        return {"loss": self.weight * pixel_values.mean(), "logits": labels[:, None].float()}


class Module(lightning.LightningModule):
    def __init__(self, seen):
        super().__init__()
        self.model = Recorder(seen)

    def training_step(self, batch):
        return self.model(**batch.to_transformers(PROCESSOR))["loss"]

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Trainer(hfvision.TrainerMixin, transformers.Trainer):
    pass


def under_lightning(stream, out, runs):
    def fit(name, callbacks=(), checkpoint=None, validates=False):
        loader, validation = (hfvision.Loader(stream, BATCH_SIZE) for _ in range(2))
        lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy="ddp",
            max_epochs=EPOCHS,
            val_check_interval=0.5,
            limit_val_batches=float(validates),
            callbacks=list(callbacks),
            logger=False,
            enable_checkpointing=bool(callbacks),
            enable_progress_bar=False,
            enable_model_summary=False,
            default_root_dir=out,
        ).fit(Module(runs[name]), loader, validation, ckpt_path=checkpoint)

    assert not torch.distributed.is_initialized()
    # Lightning restarts differently after each of these moments.
    for moment, when, steps in (
        ("step", {"every_n_train_steps": 1}, (1, 4, 7, 8)),
        ("epoch", {"save_on_train_epoch_end": True}, (4, 8)),
        ("validation", {"save_on_train_epoch_end": False}, (2, 4, 6, 8)),
    ):
        name, validates = f"lightning-{moment}", moment == "validation"
        fit(f"{name} 0", [ModelCheckpoint(out / name, "{step}", save_top_k=-1, **when)], None, validates)
        for step in steps:
            fit(f"{name} {step}", (), out / name / f"step={step}.ckpt", validates)


def under_accelerate(stream, out, runs):
    for start in (0, 1, 4, 7, 8):
        accelerator, model = Accelerator(cpu=True), Recorder(runs[f"accelerate {start}"])
        loader, optimizer = hfvision.Loader(stream, BATCH_SIZE, 1), torch.optim.SGD(model.parameters(), lr=0.1)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        accelerator.register_for_checkpointing(loader)
        if start:
            accelerator.load_state(out / f"accelerate-{start}")
        while loader.epoch < EPOCHS:
            for batch in loader:
                accelerator.backward(model(**batch.to_transformers(PROCESSOR))["loss"])
                optimizer.step()
                if not start:
                    accelerator.save_state(out / f"accelerate-{len(runs['accelerate 0'])}")
        accelerator.wait_for_everyone()


def under_trainer(stream, out, runs):
    done_in_an_epoch = len(hfvision.Loader(stream, BATCH_SIZE))
    # For each accumulation, the batches that are done at some of the optimiser's steps.
    for accumulation, done in ((1, {0: 0, 1: 1, 4: 4, 7: 7}), (3, {0: 0, 1: 3, 2: 4, 3: 7})):
        name = f"trainer-{accumulation}"
        for step, batches in done.items():
            if batches % done_in_an_epoch and not hasattr(transformers.Trainer, "get_resumed_dataloader"):
                continue  # before transformers 5.27
            arguments = transformers.TrainingArguments(
                out / name,
                use_cpu=True,
                ddp_backend="gloo",
                num_train_epochs=EPOCHS,
                per_device_train_batch_size=BATCH_SIZE,
                per_device_eval_batch_size=BATCH_SIZE,
                gradient_accumulation_steps=accumulation,
                save_strategy="no" if step else "steps",
                save_steps=1,
                report_to="none",
                disable_tqdm=True,
            )
            model = Recorder(runs[f"{name} {batches}"])
            trainer = Trainer(model, arguments, train_dataset=stream, processing_class=PROCESSOR)
            trainer.train(str(out / name / f"checkpoint-{step}") if step else None)
            trainer.accelerator.wait_for_everyone()

    def metrics(found):
        runs["evaluated"] += found.predictions[:, 0].tolist()
        return {}

    Trainer(Recorder([]), arguments, processing_class=PROCESSOR, compute_metrics=metrics).evaluate(stream)


if __name__ == "__main__":
    shards, out = map(Path, sys.argv[1:])
    stream, runs = hfvision.stream(shards).shuffle(seed=3).map(AUGMENT), defaultdict(list)
    for train in (under_lightning, under_accelerate, under_trainer):
        train(stream, out, runs)
        (out / f"{os.environ['RANK']}.json").write_text(json.dumps(runs))
    torch.distributed.destroy_process_group()
