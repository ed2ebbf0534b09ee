"""A YOLO dataset: its classes, its splits and the label file of each image."""

from functools import partial

from hfvision.errors import DataError, warn
from hfvision.formats.files import limits
from hfvision.formats.files.tree import FileTree
from hfvision.formats.matching.label_files import find_label_files
from hfvision.formats.matching.pairing import Pair, Pairs
from hfvision.formats.matching.splits import PathOption
from hfvision.formats.records.class_names import Classes, given_classes
from hfvision.formats.records.contents import Contents
from hfvision.formats.records.findings import purpose, warn_or_note
from hfvision.formats.records.images import ExifOrientation, Sample
from hfvision.formats.records.objects import detection_contents
from hfvision.formats.yolo.config import Config, darknet_splits, find_config
from hfvision.formats.yolo.labels import LabelType, make_parser
from hfvision.items.metainfo import with_classes


def read(
    files: FileTree,
    *,
    label_type: LabelType | None = None,
    ann_file: str | None = None,
    classes: Classes = None,
    image_dir: PathOption = None,
    ann_dir: PathOption = None,
    exif_orientation: ExifOrientation = "auto",
) -> Contents:
    config = find_config(files, ann_file)
    names = _classes(files, config, classes)
    pairs = find_label_files(files, image_dir, ann_dir)
    pairs.log_orphans()
    if pairs.orphans and not purpose():
        warn(pairs.orphan_message())
    splits = _splits(files, config, pairs, image_dir)
    _warn_if_mostly_unlabelled(splits)
    points, numbers = _keypoint_shape(config)
    if label_type == "pose" and not points:
        raise DataError("label_type='pose' needs kpt_shape in the dataset's YAML file. Add it.")
    label_files = [pair.annotation for found in splits.values() for pair in found if pair.annotation]
    parser = make_parser(label_files, label_type, len(names), points, numbers)
    facts = config.keypoint_facts(points) if config and parser.label_type == "pose" else {}
    metainfo = with_classes("rotated_detection" if label_type == "oriented" else "detection", names, (), **facts)
    samples = {
        split: [Sample(p.image, partial(parser.columns, p.annotation), annotation=p.annotation) for p in found]
        for split, found in splits.items()
    }
    return detection_contents(metainfo, samples, exif_orientation, parser.fields)


def _classes(files: FileTree, config: Config | None, classes: Classes) -> tuple[str, ...]:
    if config and classes is None and config.entries.get("names"):
        return config.classes()
    names = given_classes(files, classes, "classes.txt", "obj.names", "_darknet.labels")
    if not (names := names or (config.classes() if config else ())):
        raise DataError(
            f"{files.root} holds no YAML file with `names`, and no classes.txt. Add one, or give `classes`."
        )
    return names


def _splits(files: FileTree, config: Config | None, pairs: Pairs, image_dir: PathOption) -> dict[str, list[Pair]]:
    """From the YAML file, or else from Darknet's lists, or else from the folders."""
    if config and not image_dir and (listed := config.splits(files, pairs)):
        return listed
    splits = ({} if image_dir else darknet_splits(files, pairs)) or pairs.splits
    has_unnamed_images = any(split is None for split, _ in pairs.found)
    if config and has_unnamed_images and (lost := config.split_paths.keys() - splits.keys() - {"train"}):
        reason = "image_dir is given" if image_dir else "there are no images at its paths"
        message = (
            f"The splits of {config.file} are set aside, since {reason}, so train may hold its {min(lost)} images."
        )
        remedy = "Give image_dir a folder for each split." if image_dir else "Correct the paths."
        warn_or_note("unclear_split", config.file, f"{message} {remedy}")
    return splits


def _warn_if_mostly_unlabelled(splits: dict[str, list[Pair]]) -> None:
    """A few images without a label file are backgrounds, and a test split often has no labels."""
    for split, pairs in splits.items():
        bare = [pair.image for pair in pairs if not pair.annotation]
        if split != "test" and len(bare) > max(len(pairs) / 2, 1):
            message = (
                f"{len(bare)} of the {len(pairs)} images of {split} have no label file, such as {bare[0]}, so they "
                "count as showing no object. Add the files, empty for a background, or take the images out."
            )
            warn_or_note("no_annotation", bare[0], message)


def _keypoint_shape(config: Config | None) -> tuple[int, int]:
    if not config or not (shape := config.numbers("kpt_shape")):
        return 0, 0
    if len(shape) != 2 or not 1 <= shape[0] <= limits.KEYPOINTS or shape[1] not in (2, 3):
        raise DataError(
            f"{config.file}: kpt_shape is [1 to {limits.KEYPOINTS} keypoints, 2 or 3], not {shape}. Correct it."
        )
    return shape[0], shape[1]
