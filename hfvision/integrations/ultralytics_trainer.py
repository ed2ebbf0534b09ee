"""Runs Ultralytics' own trainer on streams. Ultralytics is under the AGPL, and only the caller imports it."""

from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import yaml

from hfvision import ops, recipes
from hfvision.data import rotated_boxes
from hfvision.data.targets import Objects
from hfvision.loader.loader import Loader
from hfvision.streams.stream import Stream, dataset_of, relabel_stream
from hfvision.transforms import Letterbox

if TYPE_CHECKING:
    from ultralytics import YOLO
    from ultralytics.utils.metrics import DetMetrics

_AUGMENTATION = ("mosaic", "mixup", "degrees", "translate", "scale", "shear", "fliplr", "flipud")
# Each option that only Ultralytics' loader knows, with the value at which it does nothing, and what to do instead.
_NOT_SERVED = {
    "perspective": (0, "Map T.RandomPerspective over the training stream."),
    "cutmix": (0, "Map T.CutMix over the training stream."),
    "bgr": (0, "Map a function that swaps the channels over the training stream."),
    "augmentations": (None, "Map them over the training stream."),
    "classes": (None, "Call select_classes on both streams."),
    "fraction": (1, "Take a part of the stream with hold_out."),
    "rect": (False, "The images are square."),
    "overlap_mask": (True, "Each image has one plane of masks."),
}
# Ultralytics wants a folder for each split. Where no stream takes its place, its error shows this name.
_NO_FOLDER = "trained on streams, so give data= the data.yaml from hfvision.export"


def train_ultralytics(model: "YOLO", train: Stream[Any], validation: Stream[Any], **options: Any) -> "DetMetrics":
    """Train a model with Ultralytics' own trainer, on streams in place of a `data.yaml`.

    The schedule, weight averaging, validation, plots, `resume` and several GPUs are Ultralytics'. Its options for
    augmentation, such as `mosaic`, `degrees` and `close_mosaic`, are given to `recipes.yolo`, which runs after any
    transforms that the stream has. An option that the recipe lacks is refused.

    Args:
        model: A `YOLO` model for detection, segmentation, poses or oriented boxes.
        train: The images or tiles to train on. They are shuffled with the option `seed`, unless they are already.
        validation: The images or tiles to validate on. Their classes are matched with those of `train` by name.
        **options: The arguments of `model.train`, such as `epochs`, `imgsz`, `batch` and `device`.

    Returns:
        What `model.train` returns: the metrics of the best weights, which `model` then has. Its `val` uses the streams
        too, unless it is given `data`.
    """
    if not isinstance(train, Stream) or not isinstance(validation, Stream) or not hasattr(model, "task_map"):
        raise TypeError("train_ultralytics takes a YOLO model, and then two streams from hfvision.stream.")
    if "data" in options:
        raise TypeError("train_ultralytics takes its data from the streams. Leave out data=.")
    if unknown := sorted(set(validation.metainfo.classes).difference(train.metainfo.classes)):
        raise ValueError(f"Only the validation stream has the class {unknown[0]!r}. Leave it out with select_classes.")
    for stream in (train, validation):
        _check_task(stream, model.task)
    streams = {"train": _for_model(train, train, model.task), "val": _for_model(validation, train, model.task)}
    # The streams belong to the class, because that is what Ultralytics sends to the process of each GPU.
    trainer = type("StreamTrainer", (_StreamTrainer, model.task_map[model.task]["trainer"]), {"streams": streams})
    metrics = model.train(trainer=trainer, data="hfvision streams", **options)
    vars(model)["val"] = partial(_validate, model, streams)
    return metrics


def _validate(model: "YOLO", streams: dict[str, Stream[Any]], validator: type | None = None, **options: Any) -> Any:
    """Run `model.val` with a validator that knows the streams."""
    base = validator or model.task_map[model.task]["validator"]
    return type(model).val(model, type("StreamValidator", (_StreamValidator, base), {"streams": streams}), **options)


def _for_model(stream: Stream[Any], train: Stream[Any], task: str) -> Stream[Any]:
    """Give a stream the labels of `train`, and drop its masks unless the task needs them."""
    unused = () if task == "segment" else ("masks",)
    drops_masks = bool(unused) and _first_objects(stream).shapes is not None
    if drops_masks or stream.metainfo.classes != train.metainfo.classes:
        return relabel_stream(stream, train.metainfo, unused)
    return stream


def _first_objects(stream: Stream[Any]) -> Objects:
    return dataset_of(stream).raw_item(0, 0).target


def _check_task(stream: Stream[Any], task: str) -> None:
    if task not in ("detect", "segment", "pose", "obb"):
        raise ValueError(f"train_ultralytics trains models that find objects, and this one is for {task}.")
    if not len(stream):
        raise ValueError("train_ultralytics got a stream without samples.")
    if stream.metainfo.pixels != "rgb":
        raise ValueError('Ultralytics takes 8-bit RGB. Choose three bands, and map T.Rescale(dtype="uint8").')
    wanted = "rotated_detection" if task == "obb" else "detection"
    if stream.metainfo.task != wanted:
        raise ValueError(f"A model for {task} needs streams for {wanted}, not for {stream.metainfo.task}.")
    objects = _first_objects(stream)
    if (task == "segment" and objects.shapes is None) or (task == "pose" and objects.keypoints is None):
        lacking = "masks" if task == "segment" else "keypoints"
        raise ValueError(f"A model for {task} needs {lacking}, and the objects have none. Build the dataset with them.")


def _check_options(args: Any, allowed: tuple[str, ...] = ()) -> None:
    for name, (harmless, remedy) in _NOT_SERVED.items():
        value = getattr(args, name, harmless)
        if value != harmless and name not in allowed:
            raise ValueError(f"train_ultralytics does not take {name}={value!r}. {remedy}")


class _StreamTrainer:
    """What replaces the methods by which a trainer of Ultralytics reads its data."""

    streams: dict[str, Stream[Any]]

    def get_dataset(self: Any) -> dict[str, Any]:
        _check_options(self.args)
        metainfo = self.streams["train"].metainfo
        names = ["item"] if self.args.single_cls else metainfo.classes
        data: dict[str, Any] = {"names": dict(enumerate(names)), "nc": len(names), "channels": 3}
        if self.args.task == "pose":
            data["kpt_shape"] = [len(metainfo.keypoint_names), 3]
            data["kpt_names"] = {label: list(metainfo.keypoint_names) for label in range(len(names))}
        # The last validation reads the classes from a file.
        path = self.save_dir.resolve() / "streams.yaml"
        if path.parent.exists():
            path.with_name(_NO_FOLDER).mkdir(exist_ok=True)
            path.write_text(yaml.safe_dump(data | {"train": _NO_FOLDER, "val": _NO_FOLDER}), "utf-8")
        self.args.data = str(path)
        return data | {"train": "train", "val": "val", "path": path.parent}

    def build_dataset(self: Any, img_path: str, mode: str = "train", batch: int | None = None) -> "_Samples":
        return _Samples(self.streams[mode], self.args)

    def get_dataloader(self: Any, dataset_path: str, batch_size: int = 16, rank: int = 0, mode: str = "train") -> Any:
        is_shared = rank >= 0 and self.world_size > 1
        rank = torch.distributed.get_rank() if is_shared else 0
        world_size = self.world_size if is_shared else 1
        kind = _TrainingBatches if mode == "train" else _ValidationBatches
        return kind(self, self.build_dataset(dataset_path, mode), batch_size, rank, world_size)


class _StreamValidator:
    """What makes a validator of Ultralytics read the streams, unless it is given other data."""

    streams: dict[str, Stream[Any]]

    def get_dataloader(self: Any, dataset_path: Any, batch_size: int) -> Any:
        if Path(str(dataset_path)).name != _NO_FOLDER:
            return super().get_dataloader(dataset_path, batch_size)  # type: ignore[misc]
        _check_options(self.args, allowed=("rect",))  # which `val` turns on by itself
        self.args.imgsz = int(np.ceil(np.max(self.args.imgsz) / self.stride) * self.stride)
        return _ValidationBatches(self, _Samples(self.streams[self.args.split], self.args), batch_size, 0, 1)


class _Samples:
    """What the trainer asks of a dataset, apart from its samples."""

    def __init__(self, stream: Stream[Any], args: Any) -> None:
        if args.single_cls:
            stream = stream.map_classes(dict.fromkeys(stream.metainfo.classes, "item"))
        self.stream = stream.cache() if args.cache else stream

    def __len__(self) -> int:
        return len(self.stream)

    @cached_property
    def labels(self) -> list[dict[str, Any]]:
        """Each sample's key, its (N, 1) classes, and its (N, 4) centres and sides as shares of the image."""
        stage = dataset_of(self.stream).stage.unshuffled()
        labels = []
        for item in (stage.raw_item(position, 0) for position in range(stage.length)):
            is_single = item.target.iscrowd == 0
            boxes = rotated_boxes.upright_bounds(item.target.boxes[is_single]) / np.tile(item.size[::-1], 2)
            centred = ops.box_convert(boxes, "xyxy", "cxcywh")
            labels.append({"im_file": item.key, "cls": item.target.labels[is_single, None], "bboxes": centred})
        return labels

    @property
    def im_files(self) -> list[str]:
        return [label["im_file"] for label in self.labels]


class _Batches:
    """What the trainer asks of a DataLoader."""

    def __init__(self, trainer: Any, dataset: _Samples, stream: Stream[Any], batch_size: int, **options: Any) -> None:
        self.dataset = dataset
        self.batch_size = batch_size
        self.num_workers = trainer.args.workers
        self.drop_last = options.get("drop_last", False)
        self._trainer = trainer
        self._loader = Loader(stream, batch_size, self.num_workers, device=trainer.device, **options)

    def __len__(self) -> int:
        return len(self._loader)

    def _inputs(self, batch: Any) -> dict[str, Any]:
        inputs = batch.to_ultralytics(self._trainer.args.mask_ratio)
        return inputs if batch.images.is_cuda else inputs | {"img": inputs["img"].contiguous()}


class _Sampler(list[int]):
    def set_epoch(self, epoch: int) -> None:
        """Do nothing, since each pass asks the trainer for its epoch. With one GPU, the trainer does not call this."""


class _TrainingBatches(_Batches):
    def __init__(self, trainer: Any, dataset: _Samples, batch_size: int, rank: int, world_size: int) -> None:
        self._trainer = trainer
        stream = dataset.stream
        self._stream = stream if dataset_of(stream).stage.traits.is_shuffled else stream.shuffle(trainer.args.seed)
        options = {"rank": rank, "world_size": world_size, "drop_last": bool(trainer.args.compile)}
        super().__init__(trainer, dataset, self._augmented(), batch_size, **options)
        self.sampler = _Sampler(range(rank, len(stream), world_size))

    def _augmented(self, **changes: Any) -> Stream[Any]:
        args = self._trainer.args
        has_masks = args.task == "segment"
        options = {name: getattr(args, name) for name in _AUGMENTATION} | {"copy_paste": args.copy_paste * has_masks}
        options |= {"hsv": (args.hsv_h, args.hsv_s, args.hsv_v), "min_area_ratio": 0.01 if has_masks else 0.1}
        return self._stream.map(recipes.yolo(args.imgsz, **options | changes))

    def reset(self) -> None:
        """Stop mixing images. The trainer calls this in the epoch that `close_mosaic` chooses."""
        self._loader.stream = self._augmented(mosaic=0, mixup=0, copy_paste=0)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self._loader.set_epoch(getattr(self._trainer, "epoch", 0))
        yield from map(self._inputs, self._loader)


class _ValidationBatches(_Batches):
    def __init__(self, trainer: Any, dataset: _Samples, batch_size: int, rank: int, world_size: int) -> None:
        # The ranks get stretches of their own, as the validator would count a Loader's padding.
        self.sampler = np.array_split(np.arange(len(dataset)), world_size)[rank].tolist()
        stream = dataset.stream.select(self.sampler) if world_size > 1 else dataset.stream
        letterboxed = stream.map(Letterbox(trainer.args.imgsz, antialias=False))
        super().__init__(trainer, dataset, letterboxed, batch_size, world_size=1)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self._loader.set_epoch(0)
        for batch in self._loader:
            histories = batch._unpickled().histories
            shapes = [
                window.size if window else history.original_size
                for window, history in zip(batch.windows, histories, strict=True)
            ]
            yield self._inputs(batch) | {"ori_shape": shapes, "ratio_pad": [None] * len(batch)}
